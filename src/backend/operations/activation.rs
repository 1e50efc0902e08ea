//! The activations of MLPs. GELU is the erf form.

use super::Dropout;
use crate::backend::Tensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateKind {
    Silu,
    Gelu,
}

/// `output = kind(gate) * up`, where a row of `gate_up` holds the gates and then the up projections.
pub struct GatedActivation<'a> {
    pub output: &'a Tensor,
    pub gate_up: &'a Tensor,
    pub kind: GateKind,
}

impl GatedActivation<'_> {
    pub(in crate::backend) fn check(&self) {
        self.output.check(self.gate_up.dtype(), self.gate_up.row_count(), self.output.column_count());
        self.gate_up.check(self.output.dtype(), self.output.row_count(), 2 * self.output.column_count());
    }
}

/// The backward pass of `GatedActivation`: overwrites `gate_up` with its gradient.
pub struct GatedActivationGradient<'a> {
    pub gate_up: &'a Tensor,
    pub output_gradient: &'a Tensor,
    pub kind: GateKind,
}

impl GatedActivationGradient<'_> {
    pub(in crate::backend) fn check(&self) {
        GatedActivation { output: self.output_gradient, gate_up: self.gate_up, kind: self.kind }.check();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActivationKind {
    /// For dropout alone.
    Identity,
    Relu,
    Gelu,
}

/// What the forward and backward passes of `dropout(kind(input + bias))` share. Both tensors are operands.
#[derive(Clone, Copy)]
pub struct ActivationInputs<'a> {
    pub input: &'a Tensor,
    pub bias: &'a Tensor,
    pub kind: ActivationKind,
    pub dropout: Option<Dropout<'a>>,
}

impl ActivationInputs<'_> {
    fn check(&self, rows: &Tensor) {
        let (dtype, row_count, size) = (self.bias.dtype(), self.input.row_count(), self.input.column_count());
        self.input.check(dtype, row_count, size);
        self.bias.check(dtype, 1, size);
        self.dropout.inspect(|dropout| dropout.check(row_count));
        rows.check(dtype, row_count, size);
    }
}

pub struct Activation<'a> {
    pub output: &'a Tensor,
    pub inputs: ActivationInputs<'a>,
}

impl Activation<'_> {
    pub(in crate::backend) fn check(&self) {
        self.inputs.check(self.output);
    }
}

/// The backward pass of `Activation`. ReLU has the derivative 0 at 0.
pub struct ActivationGradient<'a> {
    /// Holds the gradient of the output, and receives that of `input`.
    pub gradient: &'a Tensor,
    pub inputs: ActivationInputs<'a>,
}

impl ActivationGradient<'_> {
    pub(in crate::backend) fn check(&self) {
        self.inputs.check(self.gradient);
    }
}
