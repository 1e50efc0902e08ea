//! A norm over each head of a row. Inputs, outputs and their gradients are operands, and may be strided.

use crate::backend::DType::F32;
use crate::backend::Tensor;

/// What the forward and backward passes of a norm over each `head_dim` consecutive columns share.
#[derive(Clone, Copy)]
pub struct HeadNormInputs<'a> {
    pub input: &'a Tensor,
    /// With a weight, `weight * x / sqrt(mean(x^2) + epsilon)`. It is [1, head_dim], or has a column for each of
    /// `input`. Without one, `x / sqrt(sum(x^2) + epsilon)`.
    pub weight: Option<&'a Tensor>,
    pub head_dim: usize,
    pub epsilon: f32,
}

impl HeadNormInputs<'_> {
    /// Returns the factor and the epsilon that make either norm an RMS norm.
    pub fn get_rms_form(&self) -> (f32, f32) {
        let size = self.head_dim as f32;
        if self.weight.is_some() { (1.0, self.epsilon) } else { (size.sqrt().recip(), self.epsilon / size) }
    }

    fn check(&self, tensors: &[&Tensor]) {
        let (dtype, row_count, size) = (self.input.dtype(), self.input.row_count(), self.input.column_count());
        assert!(size.is_multiple_of(self.head_dim), "head_dim {} does not divide {size} columns", self.head_dim);
        tensors.iter().for_each(|tensor| tensor.check_strided(dtype, row_count, size));
        if let Some(weight) = self.weight {
            weight.check(dtype, 1, if weight.column_count() == size { size } else { self.head_dim });
        }
    }
}

/// `output` is apart from the input.
pub struct HeadNorm<'a> {
    pub output: &'a Tensor,
    pub inputs: HeadNormInputs<'a>,
}

impl HeadNorm<'_> {
    pub(in crate::backend) fn check(&self) {
        self.inputs.check(&[self.output]);
    }
}

/// The backward pass of `HeadNorm`.
pub struct HeadNormGradient<'a> {
    /// Holds the gradient of the output, and receives that of the input.
    pub gradient: &'a Tensor,
    /// Float32, accumulated. Present exactly if the weight is.
    pub weight_gradient: Option<&'a Tensor>,
    pub inputs: HeadNormInputs<'a>,
}

impl HeadNormGradient<'_> {
    pub(in crate::backend) fn check(&self) {
        self.inputs.check(&[self.gradient]);
        assert_eq!(self.weight_gradient.is_some(), self.inputs.weight.is_some(), "weight_gradient without a weight");
        if let Some((gradient, weight)) = self.weight_gradient.zip(self.inputs.weight) {
            gradient.check(F32, 1, weight.column_count());
        }
    }
}
