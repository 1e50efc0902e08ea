//! The losses of next-token training and of preference training.

use crate::backend::DType::{F32, U32};
use crate::backend::Tensor;
use crate::random::RandomKey;

/// The factor on each term of `CrossEntropy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct CrossEntropyWeights {
    /// On the negative log-probabilities of the first and of the last column of `targets`.
    pub targets: [f32; 2],
    /// On the mean negative log-probability of the vocabulary, which is label smoothing.
    pub uniform: f32,
    /// On the square of the log-sum-exp.
    pub z_loss: f32,
}

impl CrossEntropyWeights {
    pub const PLAIN: Self = Self { targets: [1.0, 0.0], uniform: 0.0, z_loss: 0.0 };
}

/// The weighted cross-entropy of each row of logits.
pub struct CrossEntropy<'a> {
    /// Float32, one column.
    pub losses: &'a Tensor,
    /// Padded as `Divergence::student_logits`.
    pub logits: &'a Tensor,
    /// One or two token ids a row, each below the vocabulary size.
    pub targets: &'a Tensor,
    pub weights: CrossEntropyWeights,
    /// If present, `logits` is overwritten with its gradient times this factor.
    pub gradient_scale: Option<f32>,
    /// A further factor on each row's gradient.
    pub row_scales: Option<&'a Tensor>,
}

impl CrossEntropy<'_> {
    pub(in crate::backend) fn check(&self) {
        let row_count = self.logits.row_count();
        self.losses.check(F32, row_count, 1);
        self.targets.check(U32, row_count, self.targets.column_count().clamp(1, 2));
        self.row_scales.inspect(|scales| scales.check(F32, row_count, 1));
        check_logit_padding(self.logits);
    }
}

/// Draws a token from the softmax of each row, with the noise that decoding adds to its token number `first_index + row`.
pub struct SampleTargets<'a> {
    pub targets: &'a Tensor,
    pub logits: &'a Tensor,
    pub key: RandomKey,
    pub first_index: u32,
}

impl SampleTargets<'_> {
    pub(in crate::backend) fn check(&self) {
        self.targets.check(U32, self.logits.row_count(), 1);
        check_logit_padding(self.logits);
    }
}

pub(super) fn check_logit_padding(logits: &Tensor) {
    assert_eq!(logits.row_stride(), logits.column_count().next_multiple_of(8), "logit rows are not padded");
}

/// The loss rows of a chosen sequence, and those of the rejected one that follow them.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct PreferencePair {
    pub chosen_start: u32,
    pub rejected_start: u32,
    pub end: u32,
    /// The reference model's log-ratio.
    pub reference: f32,
}

/// Each pair's log-ratio, log p(chosen) - log p(rejected), and the derivative of its loss,
/// -log sigmoid(beta (log-ratio - reference)).
pub struct PreferenceLoss<'a> {
    /// Float32, one row a pair.
    pub log_ratios: &'a Tensor,
    /// Each token's negative log-probability. It is overwritten with the derivative by that value.
    pub token_losses: &'a Tensor,
    /// A `PreferencePair` a row. Their rows of `token_losses` are disjoint, and other rows are left as they are.
    pub pairs: &'a Tensor,
    pub beta: f32,
}

impl PreferenceLoss<'_> {
    pub(in crate::backend) fn check(&self) {
        self.log_ratios.check(F32, self.pairs.row_count(), 1);
        self.token_losses.check(F32, self.token_losses.row_count(), 1);
        self.pairs.check(U32, self.log_ratios.row_count(), size_of::<PreferencePair>() / 4);
    }
}
