//! Routing and the products of a mixture of experts.

use super::MatmulForm;
use crate::backend::DType::{F32, U32};
use crate::backend::Tensor;

/// Each token's experts. A slot is a row of the expert inputs, which are sorted by expert and then by token.
pub struct Routing {
    /// Float32 [token_count, expert_count].
    pub probabilities: Tensor,
    /// [token_count, top_k], by descending probability; the lower id is first on a tie.
    pub expert_ids: Tensor,
    /// Float32 [token_count, top_k].
    pub weights: Tensor,
    /// [token_count, top_k].
    pub slots: Tensor,
    /// [expert_count + 1, 1]: each expert's first slot, then the number of slots.
    pub expert_offsets: Tensor,
    /// Whether each token's weights are divided by their sum.
    pub is_normalized: bool,
}

impl Routing {
    pub fn token_count(&self) -> usize {
        self.probabilities.row_count()
    }

    pub fn expert_count(&self) -> usize {
        self.probabilities.column_count()
    }

    pub fn top_k(&self) -> usize {
        self.expert_ids.column_count()
    }

    fn check(&self) {
        assert!(self.top_k() <= self.expert_count(), "top_k exceeds expert_count");
        self.probabilities.check(F32, self.token_count(), self.expert_count());
        self.expert_ids.check(U32, self.token_count(), self.top_k());
        self.weights.check(F32, self.token_count(), self.top_k());
        self.slots.check(U32, self.token_count(), self.top_k());
        self.expert_offsets.check(U32, self.expert_count() + 1, 1);
    }

    fn check_rows(&self, token_rows: &Tensor, slot_rows: &Tensor) {
        self.check();
        token_rows.check(slot_rows.dtype(), self.token_count(), slot_rows.column_count());
        slot_rows.check(token_rows.dtype(), self.slots.element_count(), token_rows.column_count());
    }
}

/// Fills `routing`, whose `probabilities` hold the router's logits on entry.
pub struct RouteTokens<'a> {
    pub routing: &'a Routing,
    /// Float32 [1, 2 * expert_count]: the fraction of tokens that each expert gets, then its mean probability.
    pub statistics: Option<&'a Tensor>,
}

impl RouteTokens<'_> {
    pub(in crate::backend) fn check(&self) {
        self.routing.check();
        self.statistics.inspect(|statistics| statistics.check(F32, 1, 2 * self.routing.expert_count()));
    }
}

/// Copies each token's row to its slots, times the routing weight if `is_weighted`.
pub struct DispatchTokens<'a> {
    pub slot_rows: &'a Tensor,
    pub token_rows: &'a Tensor,
    pub routing: &'a Routing,
    pub is_weighted: bool,
}

impl DispatchTokens<'_> {
    pub(in crate::backend) fn check(&self) {
        self.routing.check_rows(self.token_rows, self.slot_rows);
    }
}

/// Sums the rows of each token's slots, times the routing weights if `is_weighted`.
pub struct CombineExperts<'a> {
    pub token_rows: &'a Tensor,
    pub slot_rows: &'a Tensor,
    pub routing: &'a Routing,
    pub is_weighted: bool,
}

impl CombineExperts<'_> {
    pub(in crate::backend) fn check(&self) {
        self.routing.check_rows(self.token_rows, self.slot_rows);
    }
}

/// One `Matmul` per expert, over its slots. Weights and their gradient are stacked as [expert_count * out, in].
/// The `WeightGradient` form accumulates into float32; the others overwrite an operand.
pub struct GroupedMatmul<'a> {
    pub output: &'a Tensor,
    pub left: &'a Tensor,
    pub right: &'a Tensor,
    pub form: MatmulForm,
    pub expert_offsets: &'a Tensor,
}

impl GroupedMatmul<'_> {
    pub fn expert_count(&self) -> usize {
        self.expert_offsets.row_count() - 1
    }

    pub(in crate::backend) fn check(&self) {
        let (dtype, slot_count, left_size) = (self.left.dtype(), self.left.row_count(), self.left.column_count());
        let (expert_count, output_size) = (self.expert_count(), self.output.column_count());
        self.expert_offsets.check(U32, expert_count + 1, 1);
        self.left.check(dtype, slot_count, left_size);
        match self.form {
            MatmulForm::Forward => self.right.check(dtype, expert_count * output_size, left_size),
            MatmulForm::InputGradient => self.right.check(dtype, expert_count * left_size, output_size),
            MatmulForm::WeightGradient => self.right.check(dtype, slot_count, output_size),
        }
        match self.form {
            MatmulForm::WeightGradient => self.output.check(F32, expert_count * left_size, output_size),
            _ => self.output.check(dtype, slot_count, output_size),
        }
    }
}

/// The load-balancing loss from fractions f and mean probabilities P, all float32:
/// `scale * sum_l sum_e f[l,e] P[l,e]`, or `scale * sum_e mean_l(f[l,e]) mean_l(P[l,e])` if `is_pooled`.
pub struct RouterLoss<'a> {
    /// [1, 1].
    pub loss: &'a Tensor,
    /// [layer_count, expert_count]: the derivative of the loss by P.
    pub probability_gradients: &'a Tensor,
    /// [layer_count, 2 * expert_count], a row from each `RouteTokens`.
    pub statistics: &'a Tensor,
    pub scale: f32,
    pub is_pooled: bool,
}

impl RouterLoss<'_> {
    pub(in crate::backend) fn check(&self) {
        let (layer_count, expert_count) = (self.statistics.row_count(), self.probability_gradients.column_count());
        self.loss.check(F32, 1, 1);
        self.probability_gradients.check(F32, layer_count, expert_count);
        self.statistics.check(F32, layer_count, 2 * expert_count);
    }
}

/// The gradient of the router's logits, through the routing weights and through the load-balancing loss.
pub struct RouterGradient<'a> {
    /// An operand of [token_count, expert_count].
    pub logit_gradient: &'a Tensor,
    /// The gradient of the weighted `CombineExperts`' output, and that operation's `slot_rows`.
    pub output_gradient: &'a Tensor,
    pub expert_outputs: &'a Tensor,
    /// This layer's row of `RouterLoss::probability_gradients`; each token gets 1 / token_count of it.
    pub probability_gradient: &'a Tensor,
    pub routing: &'a Routing,
}

impl RouterGradient<'_> {
    pub(in crate::backend) fn check(&self) {
        let routing = self.routing;
        routing.check_rows(self.output_gradient, self.expert_outputs);
        self.logit_gradient.check(self.output_gradient.dtype(), routing.token_count(), routing.expert_count());
        self.probability_gradient.check(F32, 1, routing.expert_count());
    }
}
