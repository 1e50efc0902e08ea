//! The GRU, LSTM and xLSTM recurrences. See `scan` for the conventions.

use anyhow::Result;

use super::scan::check_parameter;
use super::{BiasGradient, Matmul, MatmulForm, ScanSizes, Sequences};
use crate::backend::DType::F32;
use crate::backend::{Device, Tensor};

/// Below, `a` is the input, and `b = weight h + bias` for the previous output `h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecurrenceKind {
    /// Gates r, z, n: `z = sigmoid(a_z + b_z)`; `h = (1 - z) tanh(a_n + sigmoid(a_r + b_r) b_n) + z h`.
    Gru,
    /// Gates i, f, g, o of `a + b`: `c = sigmoid(f) c + sigmoid(i) tanh(g)`; `h = sigmoid(o) tanh(c)`.
    Lstm,
    /// Gates i, f, z, o of `a + b`: `c = sigmoid(f) c + exp(i) tanh(z)`; `n = sigmoid(f) n + exp(i)`;
    /// `h = sigmoid(o) c / n`. Both sums are scaled by a running maximum.
    Xlstm,
}

impl RecurrenceKind {
    pub const fn gate_count(self) -> usize {
        if matches!(self, Self::Gru) { 3 } else { 4 }
    }

    /// The values that a unit's formula carries to the next token.
    pub const fn cell_size(self) -> usize {
        if matches!(self, Self::Xlstm) { 3 } else { 1 }
    }
}

/// A unit's gates read only the outputs of its own head. A GRU or LSTM layer is one head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrenceLayout {
    pub kind: RecurrenceKind,
    pub head_count: usize,
    pub head_dim: usize,
}

impl RecurrenceLayout {
    pub const fn hidden_size(self) -> usize {
        self.head_count * self.head_dim
    }

    pub const fn gate_size(self) -> usize {
        self.kind.gate_count() * self.hidden_size()
    }

    /// The columns of `Recurrence::activations`: four gate inputs (a GRU's last two are `a_n` and `b_n`), then the cell
    /// before the token.
    pub const fn activation_size(self) -> usize {
        (4 + self.kind.cell_size()) * self.hidden_size()
    }
}

/// One layer. The recurrent product reads the previous output before it is rounded.
#[derive(Clone, Copy)]
pub struct Recurrence<'a> {
    /// [token_count, hidden_size]. The backward pass reads it.
    pub output: &'a Tensor,
    /// Contiguous float32 [token_count, activation_size], which only the backward pass needs.
    pub activations: Option<&'a Tensor>,
    pub state: Option<&'a Tensor>,
    /// [token_count, gate_size]: the input projections with their biases, a block of `hidden_size` columns per gate.
    pub input: &'a Tensor,
    /// A parameter of [gate_count, head_count, head_dim (out), head_dim (in)].
    pub weight: &'a Tensor,
    /// A parameter of [gate_size].
    pub bias: Option<&'a Tensor>,
    pub layout: RecurrenceLayout,
    pub sequences: &'a Sequences,
}

impl Recurrence<'_> {
    pub fn get_sizes(&self) -> ScanSizes {
        ScanSizes::Recurrence(self.layout)
    }

    pub(in crate::backend) fn check(&self) {
        let (dtype, token_count, layout) = (self.output.dtype(), self.sequences.token_count(), self.layout);
        self.output.check_strided(dtype, token_count, layout.hidden_size());
        self.activations.inspect(|activations| activations.check(F32, token_count, layout.activation_size()));
        self.get_sizes().check_state(self.state, self.sequences);
        self.input.check_strided(dtype, token_count, layout.gate_size());
        check_parameter(self.weight, dtype, layout.gate_size() * layout.head_dim);
        self.bias.inspect(|bias| check_parameter(bias, dtype, layout.gate_size()));
    }
}

/// The sequential part of the backward pass. `accumulate_parameter_gradients` is the rest.
pub struct RecurrenceGradient<'a> {
    pub input_gradient: &'a Tensor,
    /// A contiguous scratch operand of [token_count, gate_size]. Receives the gradient of `weight h + bias`.
    pub product_gradient: &'a Tensor,
    /// A contiguous scratch operand of [token_count, hidden_size]. Receives each token's `h`.
    pub previous_output: &'a Tensor,
    pub output_gradient: &'a Tensor,
    /// Its `input` is not read.
    pub forward: Recurrence<'a>,
}

impl RecurrenceGradient<'_> {
    /// Call this after `Device::backpropagate_recurrence`.
    pub fn accumulate_parameter_gradients(
        &self,
        device: &Device,
        weight_gradient: &Tensor,
        bias_gradient: Option<&Tensor>,
    ) -> Result<()> {
        let layout @ RecurrenceLayout { head_count, head_dim, .. } = self.forward.layout;
        let get_range = |block: usize| block * head_dim..(block + 1) * head_dim;
        // With one head, all gates read the same columns, so they are one product.
        let block_size = if head_count == 1 { layout.gate_size() } else { head_dim };
        for block in 0..layout.gate_size() / block_size {
            let rows = block * block_size..(block + 1) * block_size;
            device.multiply_matrices(&Matmul {
                output: &weight_gradient.reshape(layout.gate_size(), head_dim).slice_rows(rows.clone()),
                left: &self.product_gradient.slice_columns(rows),
                right: &self.previous_output.slice_columns(get_range(block % head_count)),
                form: MatmulForm::WeightGradient,
                accumulate: true,
            })?;
        }
        bias_gradient.map_or(Ok(()), |gradient| {
            let bias_gradient = &gradient.reshape(1, layout.gate_size());
            device.accumulate_bias_gradient(&BiasGradient { bias_gradient, output_gradient: self.product_gradient })
        })
    }

    pub(in crate::backend) fn check(&self) {
        let Recurrence { output, activations, state, layout, .. } = self.forward;
        let (dtype, token_count) = (output.dtype(), output.row_count());
        self.forward.check();
        assert!(activations.is_some() && state.is_none(), "the backward pass takes activations and no state");
        self.input_gradient.check_strided(dtype, token_count, layout.gate_size());
        self.product_gradient.check(dtype, token_count, layout.gate_size());
        self.previous_output.check(dtype, token_count, layout.hidden_size());
        self.output_gradient.check_strided(dtype, token_count, layout.hidden_size());
    }
}
