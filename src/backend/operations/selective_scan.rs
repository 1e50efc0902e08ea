//! Mamba's selective scan. See `scan` for the conventions.

use super::scan::{check_backward_pass, check_parameter};
use super::{ScanSizes, Sequences};
use crate::backend::DType::F32;
use crate::backend::{DType, Tensor};

/// The inputs of `SelectiveScan`, or their gradients.
#[derive(Clone, Copy)]
pub struct SelectiveScanTensors<'a> {
    /// Mamba's C: [token_count, state_size].
    pub queries: &'a Tensor,
    /// Mamba's B: [token_count, state_size].
    pub keys: &'a Tensor,
    /// Mamba's u: [token_count, channel_count].
    pub values: &'a Tensor,
    /// The output of `dt_proj` without its bias: [token_count, channel_count].
    pub time_steps: &'a Tensor,
    /// A parameter of [channel_count].
    pub time_step_bias: &'a Tensor,
    /// `A_log`: a parameter of [channel_count, state_size].
    pub log_rates: &'a Tensor,
    /// `D`: a parameter of [channel_count].
    pub skip: &'a Tensor,
}

/// In each channel, with `step = softplus(time_step + time_step_bias)`:
/// `s[n] = exp(-step * exp(log_rates[n])) * s[n] + step * value * keys[n]`, then `output = s . queries + skip * value`.
#[derive(Clone, Copy)]
pub struct SelectiveScan<'a> {
    /// [token_count, channel_count]. The backward pass does not read it.
    pub output: &'a Tensor,
    pub state: Option<&'a Tensor>,
    pub inputs: SelectiveScanTensors<'a>,
    pub sequences: &'a Sequences,
}

impl SelectiveScan<'_> {
    pub fn get_sizes(&self) -> ScanSizes {
        ScanSizes::Selective { channel_count: self.output.column_count(), state_size: self.inputs.keys.column_count() }
    }

    fn check_tensors(&self, output: &Tensor, tensors: SelectiveScanTensors, parameter_dtype: DType) {
        let (dtype, token_count) = (self.output.dtype(), self.sequences.token_count());
        let (state_size, channel_count) = self.get_sizes().get_state_shape();
        for rows in [output, tensors.values, tensors.time_steps] {
            rows.check_strided(dtype, token_count, channel_count);
        }
        tensors.queries.check_strided(dtype, token_count, state_size);
        tensors.keys.check_strided(dtype, token_count, state_size);
        check_parameter(tensors.time_step_bias, parameter_dtype, channel_count);
        check_parameter(tensors.log_rates, parameter_dtype, channel_count * state_size);
        check_parameter(tensors.skip, parameter_dtype, channel_count);
    }

    pub(in crate::backend) fn check(&self) {
        self.check_tensors(self.output, self.inputs, self.output.dtype());
        self.get_sizes().check_state(self.state, self.sequences);
    }
}

pub struct SelectiveScanGradient<'a> {
    pub gradients: SelectiveScanTensors<'a>,
    pub scratch: &'a Tensor,
    pub output_gradient: &'a Tensor,
    pub forward: SelectiveScan<'a>,
}

impl SelectiveScanGradient<'_> {
    pub(in crate::backend) fn check(&self) {
        self.forward.check();
        self.forward.check_tensors(self.output_gradient, self.gradients, F32);
        check_backward_pass(self.scratch, self.forward.state);
    }
}
