//! The causal depthwise convolution, and RWKV's token shift. See `scan` for the conventions.

use super::scan::{check_backward_pass, check_parameter};
use super::{ScanSizes, Sequences};
use crate::backend::DType::F32;
use crate::backend::{DType, Tensor};

/// The inputs of `Convolution`, or their gradients.
#[derive(Clone, Copy)]
pub struct ConvolutionTensors<'a> {
    /// [token_count, channel_count].
    pub input: &'a Tensor,
    /// A parameter of [channel_count, kernel_size].
    pub weight: &'a Tensor,
    /// A parameter of [channel_count].
    pub bias: Option<&'a Tensor>,
}

/// `output[t] = bias + sum over j of weight[j] * input[t - kernel_size + 1 + j]` in each channel, then the optional SiLU.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    /// [token_count, channel_count]. The backward pass does not read it.
    pub output: &'a Tensor,
    pub state: Option<&'a Tensor>,
    pub inputs: ConvolutionTensors<'a>,
    pub has_silu: bool,
    pub sequences: &'a Sequences,
}

impl Convolution<'_> {
    pub fn get_kernel_size(&self) -> usize {
        self.inputs.weight.element_count() / self.output.column_count()
    }

    pub fn get_sizes(&self) -> ScanSizes {
        ScanSizes::Convolution { channel_count: self.output.column_count(), kernel_size: self.get_kernel_size() }
    }

    fn check_tensors(&self, output: &Tensor, tensors: ConvolutionTensors, parameter_dtype: DType) {
        let channel_count = self.output.column_count();
        for rows in [output, tensors.input] {
            rows.check_strided(self.output.dtype(), self.sequences.token_count(), channel_count);
        }
        check_parameter(tensors.weight, parameter_dtype, channel_count * self.get_kernel_size());
        assert_eq!(tensors.bias.is_some(), self.inputs.bias.is_some(), "the bias and its gradient do not match");
        tensors.bias.inspect(|bias| check_parameter(bias, parameter_dtype, channel_count));
    }

    pub(in crate::backend) fn check(&self) {
        self.check_tensors(self.output, self.inputs, self.output.dtype());
        self.get_sizes().check_state(self.state, self.sequences);
    }
}

pub struct ConvolutionGradient<'a> {
    pub gradients: ConvolutionTensors<'a>,
    pub scratch: &'a Tensor,
    pub output_gradient: &'a Tensor,
    pub forward: Convolution<'a>,
}

impl ConvolutionGradient<'_> {
    pub(in crate::backend) fn check(&self) {
        self.forward.check();
        self.forward.check_tensors(self.output_gradient, self.gradients, F32);
        check_backward_pass(self.scratch, self.forward.state);
    }
}

/// The inputs of `TokenShift`, or their gradients.
#[derive(Clone, Copy)]
pub struct TokenShiftTensors<'a> {
    /// [token_count, channel_count].
    pub input: &'a Tensor,
    /// A parameter of [mix_count, channel_count]: the `time_mix` of each projection that reads `input`.
    pub mixes: &'a Tensor,
}

/// For each row `mix` of `mixes`, a block of columns of the output is `mix * input[t] + (1 - mix) * input[t - 1]`.
#[derive(Clone, Copy)]
pub struct TokenShift<'a> {
    /// [token_count, mix_count * channel_count]. The backward pass does not read it.
    pub output: &'a Tensor,
    pub state: Option<&'a Tensor>,
    pub inputs: TokenShiftTensors<'a>,
    pub sequences: &'a Sequences,
}

impl TokenShift<'_> {
    pub fn get_mix_count(&self) -> usize {
        self.output.column_count() / self.inputs.input.column_count()
    }

    pub fn get_sizes(&self) -> ScanSizes {
        ScanSizes::TokenShift { channel_count: self.inputs.input.column_count(), mix_count: self.get_mix_count() }
    }

    fn check_tensors(&self, output: &Tensor, tensors: TokenShiftTensors, parameter_dtype: DType) {
        let (dtype, token_count) = (self.output.dtype(), self.sequences.token_count());
        let channel_count = self.inputs.input.column_count();
        output.check_strided(dtype, token_count, self.get_mix_count() * channel_count);
        tensors.input.check_strided(dtype, token_count, channel_count);
        check_parameter(tensors.mixes, parameter_dtype, output.column_count());
    }

    pub(in crate::backend) fn check(&self) {
        self.check_tensors(self.output, self.inputs, self.output.dtype());
        self.get_sizes().check_state(self.state, self.sequences);
    }
}

pub struct TokenShiftGradient<'a> {
    pub gradients: TokenShiftTensors<'a>,
    pub scratch: &'a Tensor,
    pub output_gradient: &'a Tensor,
    pub forward: TokenShift<'a>,
}

impl TokenShiftGradient<'_> {
    pub(in crate::backend) fn check(&self) {
        self.forward.check();
        self.forward.check_tensors(self.output_gradient, self.gradients, F32);
        check_backward_pass(self.scratch, self.forward.state);
    }
}
