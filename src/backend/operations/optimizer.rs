//! Gradient clipping and the parameter update.

use crate::backend::DType::{F32, U32};
use crate::backend::Tensor;

/// The sum of the squares of a float32 row, into a [1, 1] tensor.
pub struct SquaredNorm<'a> {
    pub output: &'a Tensor,
    pub input: &'a Tensor,
}

impl SquaredNorm<'_> {
    pub(in crate::backend) fn check(&self) {
        self.output.check(F32, 1, 1);
        self.input.check(F32, 1, self.input.column_count());
    }
}

#[derive(Clone, Copy, Debug)]
pub enum UpdateRule {
    /// PyTorch's AdamW. The state is the first and the second moment.
    AdamW { beta1: f64, beta2: f64, epsilon: f32 },
    /// PyTorch's SGD. The state is the momentum buffer, which is absent if `momentum` is 0.
    Sgd { momentum: f32, dampening: f32, nesterov: bool },
}

impl UpdateRule {
    /// The number of float32 buffers that the rule keeps per parameter.
    pub fn get_state_count(self) -> usize {
        match self {
            Self::AdamW { .. } => 2,
            Self::Sgd { momentum, .. } => usize::from(momentum != 0.0),
        }
    }
}

/// Clips the gradient, updates the parameters and zeroes the gradient, in one pass over rows of a length that is
/// a multiple of 8. If `squared_norm` is not finite, only the gradient is zeroed.
pub struct UpdateParameters<'a> {
    pub parameters: &'a Tensor,
    /// Receives the parameters in bfloat16.
    pub operand_copy: Option<&'a Tensor>,
    pub state: &'a [Tensor],
    pub gradient: &'a Tensor,
    /// Of the whole model's gradient, which is scaled by min(1, max_norm / (norm + 1e-6)).
    pub squared_norm: &'a Tensor,
    /// Infinite for no clipping.
    pub max_norm: f32,
    pub rule: UpdateRule,
    pub learning_rate: f32,
    pub weight_decay: f32,
    /// From 1.
    pub step: u32,
    pub used_rows: Option<UsedRows<'a>>,
}

impl UpdateParameters<'_> {
    pub(in crate::backend) fn check(&self) {
        let length = self.parameters.column_count().next_multiple_of(8);
        assert_eq!(self.state.len(), self.rule.get_state_count(), "wrong number of state buffers");
        for tensor in self.state.iter().chain([self.parameters, self.gradient]) {
            tensor.check(F32, 1, length);
        }
        self.operand_copy.inspect(|copy| copy.check(crate::backend::DType::Bf16, 1, length));
        self.squared_norm.check(F32, 1, 1);
        self.used_rows.inspect(|rows| rows.bits.check(U32, 1, length.div_ceil(rows.row_size).div_ceil(32)));
    }
}

/// Marks the rows of an embedding table that have ever had a gradient. The gradient and the state of every other row
/// are zero, so AdamW need not touch them: it only decays that row.
#[derive(Clone, Copy)]
pub struct UsedRows<'a> {
    /// One row of words; table row r is bit r % 32 of word r / 32. It covers any padding after the table too.
    pub bits: &'a Tensor,
    pub row_size: usize,
}
