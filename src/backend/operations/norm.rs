//! RMSNorm and LayerNorm, fused with the residual connection.

use super::Dropout;
use crate::backend::DType::F32;
use crate::backend::Tensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// Has no bias and no dropout.
    Rms,
    /// Subtracts the row's mean first.
    Layer,
}

/// `output = weight * x / sqrt(mean(x^2) + epsilon) + bias`, where `x` is `residual` plus the optional branch.
pub struct Norm<'a> {
    pub output: &'a Tensor,
    /// The float32 tensor that receives `x`, and the operand that is added to `residual`.
    pub sum_and_branch: Option<(&'a Tensor, &'a Tensor)>,
    /// Applied to the branch, in float32.
    pub dropout: Option<Dropout<'a>>,
    pub residual: &'a Tensor,
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub kind: NormKind,
    pub epsilon: f32,
}

impl Norm<'_> {
    pub(in crate::backend) fn check(&self) {
        let (dtype, row_count, hidden_size) =
            (self.weight.dtype(), self.output.row_count(), self.output.column_count());
        self.output.check(dtype, row_count, hidden_size);
        self.residual.check(F32, row_count, hidden_size);
        self.weight.check(dtype, 1, hidden_size);
        self.bias.inspect(|bias| bias.check(dtype, 1, hidden_size));
        self.dropout.inspect(|dropout| dropout.check(row_count));
        assert!(self.dropout.is_none() || self.sum_and_branch.is_some(), "dropout needs a branch");
        assert!(self.kind == NormKind::Layer || (self.bias.is_none() && self.dropout.is_none()));
        if let Some((sum, branch)) = self.sum_and_branch {
            sum.check(F32, row_count, hidden_size);
            branch.check(dtype, row_count, hidden_size);
        }
    }
}

/// The backward pass of `Norm`, fused with the residual connection around it.
pub struct NormGradient<'a> {
    /// Float32; the gradient of `input` is added to it.
    pub residual_gradient: &'a Tensor,
    /// An operand. Holds the gradient of the norm's output, and receives that of the branch: the new
    /// `residual_gradient` after `dropout`.
    pub gradient: &'a Tensor,
    pub weight_gradient: &'a Tensor,
    pub bias_gradient: Option<&'a Tensor>,
    pub dropout: Option<Dropout<'a>>,
    /// The `x` of the forward pass.
    pub input: &'a Tensor,
    pub weight: &'a Tensor,
    pub kind: NormKind,
    pub epsilon: f32,
}

impl NormGradient<'_> {
    pub(in crate::backend) fn check(&self) {
        let (dtype, row_count, hidden_size) = (self.weight.dtype(), self.input.row_count(), self.input.column_count());
        self.residual_gradient.check(F32, row_count, hidden_size);
        self.gradient.check(dtype, row_count, hidden_size);
        self.weight_gradient.check(F32, 1, hidden_size);
        self.bias_gradient.inspect(|gradient| gradient.check(F32, 1, hidden_size));
        self.dropout.inspect(|dropout| dropout.check(row_count));
        assert!(self.kind == NormKind::Layer || (self.bias_gradient.is_none() && self.dropout.is_none()));
        self.input.check(F32, row_count, hidden_size);
        self.weight.check(dtype, 1, hidden_size);
    }
}
