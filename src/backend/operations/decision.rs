//! The objectives of RLCD.
//!
//! For a distribution q and a target t over K options, with cumulative sums Q and T, the reward is
//! `R(q, t) = sum t ln q + 0.5 (t . q) / |q| - sum (Q - T)^2 / (max(K, 2) - 1)`. Only an ordinal item has the last term.

use super::Sequences;
use crate::backend::DType::{F32, U32};
use crate::backend::Tensor;
use crate::random::RandomKey;

/// Separates an item's noise from its dropout masks.
pub const NOISE_SITE: u32 = u32::MAX;
/// The floor on `ln q` in a sampled reward.
pub const MIN_LOG_PROBABILITY: f32 = -9.21;
/// The floor on the standard deviation of an item's rewards.
pub const MIN_REWARD_DEVIATION: f32 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Objective {
    /// `loss = -R(softmax(z), t)`, with its exact gradient; `reward = -loss`.
    Proper,
    /// With noise e_g ~ N(0, sigma^2 I) for g below G = `group_size`: `r_g = R(softmax(z + e_g), t)`,
    /// `A_g = (r_g - mean r) / std r` with the divisor G - 1, and the gradient is `-sum_g A_g e_g / (G sigma^2)` less
    /// its mean over the options; `loss = z . gradient` and `reward = mean r`.
    ///
    /// Options 4n to 4n + 3 of sample g use `key.generate_words([n, g, NOISE_SITE, 0])`. Each word becomes
    /// `u = ((word >> 9) + 0.5) / 2^23`, and each pair (u0, u1) gives two options:
    /// `sigma sqrt(-2 ln u0)` times `cos(2 pi u1)`, then times `sin(2 pi u1)`.
    Sampled { group_size: u32, sigma: f32 },
}

#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct DecisionItem {
    pub key: RandomKey,
    /// 0 or 1.
    pub is_ordinal: u32,
    pub padding: u32,
}

/// Each item's loss, reward and logit gradient.
pub struct DecisionLoss<'a> {
    /// Float32 rows of (loss, reward), one for each item, without `gradient_scale`.
    pub results: &'a Tensor,
    /// An operand, as a column: the gradient of each item's loss times `gradient_scale`.
    pub logit_gradient: &'a Tensor,
    /// Float32 columns with a row for each option. An item's targets add up to 1.
    pub logits: &'a Tensor,
    pub targets: &'a Tensor,
    /// A `DecisionItem` for each item.
    pub items: &'a Tensor,
    /// The options of each item, at least one.
    pub options: &'a Sequences,
    pub objective: Objective,
    pub gradient_scale: f32,
}

impl DecisionLoss<'_> {
    pub(in crate::backend) fn check(&self) {
        let (item_count, option_count) = (self.options.sequence_count(), self.options.token_count());
        self.results.check(F32, item_count, 2);
        self.logit_gradient.check(self.logit_gradient.dtype(), option_count, 1);
        self.logits.check(F32, option_count, 1);
        self.targets.check(F32, option_count, 1);
        self.items.check(U32, item_count, size_of::<DecisionItem>() / 4);
        if let Objective::Sampled { group_size, sigma } = self.objective {
            assert!(
                group_size >= 2 && sigma > 0.0,
                "group_size {group_size} is below 2, or sigma {sigma} is not above 0"
            );
        }
    }
}
