//! Linear attention: a scan whose state is a matrix for each head. See `scan` for the conventions.

use super::scan::{check_backward_pass, check_parameter};
use super::{ScanSizes, Sequences};
use crate::backend::DType::F32;
use crate::backend::{DType, Tensor};

/// How `MatrixScan` gets its `decay` and its `update`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MatrixScanRule {
    /// RetNet: `decay = 1 - 2^(-5 - head)`, `update = value`.
    Retention,
    /// GLA: `decay = sigmoid(decay_logits)^(1/16)` for each key channel, `update = value`.
    Gated,
    /// DeltaNet: `decay = 1`, `update = sigmoid(update_logits) * (value - S^T key)`.
    Delta,
    /// Gated DeltaNet: with `step = softplus(decay_logits + time_step_bias)`, `decay = exp(-step * exp(log_rates))`.
    /// The update is that of `Delta`, on the decayed state.
    GatedDelta,
    /// Mamba2: the decay of `GatedDelta`, with `step` clamped to the limit; `update = step * value`. The output is not
    /// scaled, and `skip * value` is added to it. Queries are its C, and keys its B.
    StateSpace { time_step_limit: (f32, f32) },
}

impl MatrixScanRule {
    pub const fn is_delta(self) -> bool {
        matches!(self, Self::Delta | Self::GatedDelta)
    }

    pub const fn has_time_step(self) -> bool {
        matches!(self, Self::GatedDelta | Self::StateSpace { .. })
    }

    pub const fn has_skip(self) -> bool {
        matches!(self, Self::StateSpace { .. })
    }

    pub const fn get_time_step_limit(self) -> (f32, f32) {
        match self {
            Self::StateSpace { time_step_limit } => time_step_limit,
            _ => (0.0, f32::INFINITY),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatrixScanLayout {
    pub rule: MatrixScanRule,
    /// Of values. Each has a state of [key_dim, value_dim].
    pub head_count: usize,
    /// Of queries and keys. Consecutive value heads share one.
    pub key_head_count: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl MatrixScanLayout {
    pub const fn key_size(self) -> usize {
        self.key_head_count * self.key_dim
    }

    pub const fn value_size(self) -> usize {
        self.head_count * self.value_dim
    }

    /// Value heads per key head.
    pub const fn group_size(self) -> usize {
        self.head_count / self.key_head_count
    }

    /// Columns of `decay_logits` per value head.
    pub const fn decay_dim(self) -> usize {
        match self.rule {
            MatrixScanRule::Gated => self.key_dim,
            rule => rule.has_time_step() as usize,
        }
    }

    pub fn get_output_scale(self) -> f32 {
        if self.rule.has_skip() { 1.0 } else { (self.key_dim as f32).sqrt().recip() }
    }
}

/// The inputs of `MatrixScan`, or their gradients. An option is present exactly if the rule uses it.
#[derive(Clone, Copy)]
pub struct MatrixScanTensors<'a> {
    /// [token_count, key_size].
    pub queries: &'a Tensor,
    /// [token_count, key_size].
    pub keys: &'a Tensor,
    /// [token_count, value_size].
    pub values: &'a Tensor,
    /// [token_count, head_count * decay_dim]: GLA's `g_proj`, Qwen3.5's `in_proj_a`, or Mamba2's raw time step.
    pub decay_logits: Option<&'a Tensor>,
    /// [token_count, head_count]: beta before its sigmoid.
    pub update_logits: Option<&'a Tensor>,
    /// `dt_bias`: a parameter of [head_count].
    pub time_step_bias: Option<&'a Tensor>,
    /// `A_log`: a parameter of [head_count].
    pub log_rates: Option<&'a Tensor>,
    /// `D`: a parameter of [head_count].
    pub skip: Option<&'a Tensor>,
}

/// For each token and head: `S = diag(decay) S`; `S += key update^T`; `output = S^T query / sqrt(key_dim)`.
#[derive(Clone, Copy)]
pub struct MatrixScan<'a> {
    /// [token_count, value_size]. The backward pass does not read it.
    pub output: &'a Tensor,
    pub state: Option<&'a Tensor>,
    pub inputs: MatrixScanTensors<'a>,
    pub layout: MatrixScanLayout,
    pub sequences: &'a Sequences,
}

impl MatrixScan<'_> {
    pub fn get_sizes(&self) -> ScanSizes {
        ScanSizes::Matrix(self.layout)
    }

    fn check_tensors(&self, output: &Tensor, tensors: MatrixScanTensors, parameter_dtype: DType) {
        let layout @ MatrixScanLayout { rule, head_count, .. } = self.layout;
        let inputs = [
            (Some(output), layout.value_size()),
            (Some(tensors.queries), layout.key_size()),
            (Some(tensors.keys), layout.key_size()),
            (Some(tensors.values), layout.value_size()),
            (tensors.decay_logits, head_count * layout.decay_dim()),
            (tensors.update_logits, head_count * usize::from(rule.is_delta())),
        ];
        for (rows, column_count) in inputs {
            assert_eq!(rows.is_some(), column_count > 0, "the inputs do not match {rule:?}");
            rows.inspect(|rows| rows.check_strided(self.output.dtype(), self.sequences.token_count(), column_count));
        }
        let is_used = [rule.has_time_step(), rule.has_time_step(), rule.has_skip()];
        for (parameter, is_used) in [tensors.time_step_bias, tensors.log_rates, tensors.skip].into_iter().zip(is_used) {
            assert_eq!(parameter.is_some(), is_used, "the parameters do not match {rule:?}");
            parameter.inspect(|parameter| check_parameter(parameter, parameter_dtype, head_count));
        }
    }

    pub(in crate::backend) fn check(&self) {
        assert!(self.layout.head_count.is_multiple_of(self.layout.key_head_count), "uneven groups: {:?}", self.layout);
        self.check_tensors(self.output, self.inputs, self.output.dtype());
        self.get_sizes().check_state(self.state, self.sequences);
    }
}

/// Recomputes no chunk: it scans forwards for the products with `S`, and backwards for those with its gradient `G`.
///
/// With `P` the decayed state before a token's update, `G` the gradient from later tokens, and `r` the gradient of
/// `value - P^T key` (0 without the delta rule), the gradient of `ln decay` is the sum over this and later tokens of
/// `query * (P output_gradient) - key * (G update + P r)`. Each term holds a decay, so that the sum's rounding error
/// shrinks with the gradient itself when the decay is strong.
pub struct MatrixScanGradient<'a> {
    pub gradients: MatrixScanTensors<'a>,
    pub scratch: &'a Tensor,
    pub output_gradient: &'a Tensor,
    pub forward: MatrixScan<'a>,
}

impl MatrixScanGradient<'_> {
    /// Tokens after which that sum restarts from its exact value, the row sums of `G * S` for a stored `S`, so that its
    /// error does not grow with the length.
    pub const CHECKPOINT_INTERVAL: usize = 32;

    pub(in crate::backend) fn check(&self) {
        self.forward.check();
        self.forward.check_tensors(self.output_gradient, self.gradients, F32);
        check_backward_pass(self.scratch, self.forward.state);
    }
}
