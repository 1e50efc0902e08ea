//! RWKV-4's per-channel scan. See `scan` for the conventions.

use super::scan::{check_backward_pass, check_parameter};
use super::{ScanSizes, Sequences};
use crate::backend::DType::F32;
use crate::backend::{DType, Tensor};

/// The inputs of `ChannelScan`, or their gradients.
#[derive(Clone, Copy)]
pub struct ChannelScanTensors<'a> {
    /// [token_count, channel_count].
    pub keys: &'a Tensor,
    /// [token_count, channel_count].
    pub values: &'a Tensor,
    /// `time_decay`: a parameter of [channel_count].
    pub log_rates: &'a Tensor,
    /// `time_first`: a parameter of [channel_count].
    pub bonus: &'a Tensor,
}

/// In each channel, `output[t]` is the mean of `values[j]`, weighted by `exp(keys[j] - (t - 1 - j) * exp(log_rate))` for
/// j < t and by `exp(keys[t] + bonus)` for j = t. No finite key overflows.
#[derive(Clone, Copy)]
pub struct ChannelScan<'a> {
    /// [token_count, channel_count]. The backward pass does not read it.
    pub output: &'a Tensor,
    pub state: Option<&'a Tensor>,
    pub inputs: ChannelScanTensors<'a>,
    pub sequences: &'a Sequences,
}

impl ChannelScan<'_> {
    pub fn get_sizes(&self) -> ScanSizes {
        ScanSizes::Channel { channel_count: self.output.column_count() }
    }

    fn check_tensors(&self, output: &Tensor, tensors: ChannelScanTensors, parameter_dtype: DType) {
        let channel_count = self.output.column_count();
        for rows in [output, tensors.keys, tensors.values] {
            rows.check_strided(self.output.dtype(), self.sequences.token_count(), channel_count);
        }
        check_parameter(tensors.log_rates, parameter_dtype, channel_count);
        check_parameter(tensors.bonus, parameter_dtype, channel_count);
    }

    pub(in crate::backend) fn check(&self) {
        self.check_tensors(self.output, self.inputs, self.output.dtype());
        self.get_sizes().check_state(self.state, self.sequences);
    }
}

pub struct ChannelScanGradient<'a> {
    pub gradients: ChannelScanTensors<'a>,
    pub scratch: &'a Tensor,
    pub output_gradient: &'a Tensor,
    pub forward: ChannelScan<'a>,
}

impl ChannelScanGradient<'_> {
    pub(in crate::backend) fn check(&self) {
        self.forward.check();
        self.forward.check_tensors(self.output_gradient, self.gradients, F32);
        check_backward_pass(self.scratch, self.forward.state);
    }
}
