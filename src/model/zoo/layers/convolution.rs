//! The causal depthwise convolution.

use anyhow::Result;

use crate::backend::Tensor;
use crate::backend::operations::{Convolution, ConvolutionGradient, ConvolutionTensors, ScanSizes};
use crate::model::initialization::Initialization;
use crate::model::zoo::builder::Builder;
use crate::model::zoo::pass::{Backward, Branch, Pass, StateId, TensorId, attach_backward};

#[derive(Clone, Copy)]
pub struct CausalConvolution {
    weight: TensorId,
    bias: Option<TensorId>,
    has_silu: bool,
    state: StateId,
}

impl CausalConvolution {
    /// Returns a convolution that SiLU follows. `kernel_key` holds its width.
    pub fn new(
        builder: &mut Builder,
        name: &str,
        channel_count: usize,
        kernel_key: &str,
        has_bias: bool,
    ) -> Result<Self> {
        let kernel_size = builder.read_factor(kernel_key)?;
        let rule = Initialization::Uniform { fan_in: kernel_size };
        Ok(Self {
            weight: builder.add_tensor(&format!("{name}.weight"), &[channel_count, 1, kernel_size], rule),
            bias: has_bias.then(|| builder.add_tensor(&format!("{name}.bias"), &[channel_count], rule)),
            has_silu: true,
            state: builder.add_state(ScanSizes::Convolution { channel_count, kernel_size }),
        })
    }

    pub fn remove_silu(self) -> Self {
        Self { has_silu: false, ..self }
    }

    fn create_arguments<'a>(self, pass: &'a Pass, output: &'a Tensor, input: &'a Tensor) -> Convolution<'a> {
        let (weight, bias) = (pass.get_tensor(self.weight), self.bias.map(|id| pass.get_tensor(id)));
        let inputs = ConvolutionTensors { input, weight, bias };
        Convolution { output, state: None, inputs, has_silu: self.has_silu, sequences: pass.get_sequences() }
    }

    pub fn convolve(self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let output = pass.allocate_like(input)?;
        let arguments = self.create_arguments(pass, &output, input);
        pass.run_with_state(self.state, |state| pass.device.apply_convolution(&Convolution { state, ..arguments }))?;
        Ok(output)
    }

    /// Overwrites `target` with the gradient of `input`.
    pub fn backpropagate_into(self, pass: &Pass, target: &Tensor, input: &Tensor, gradient: &Tensor) -> Result<()> {
        let (weight, bias) = (pass.get_gradient(self.weight), self.bias.map(|id| pass.get_gradient(id)));
        pass.device.backpropagate_convolution(&ConvolutionGradient {
            gradients: ConvolutionTensors { input: target, weight, bias },
            scratch: &pass.allocate_scan_scratch(self.state)?,
            output_gradient: gradient,
            forward: self.create_arguments(pass, gradient, input),
        })
    }

    pub fn backpropagate(self, pass: &Pass, input: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let target = pass.allocate_like(input)?;
        self.backpropagate_into(pass, &target, input, gradient).map(|()| target)
    }
}

impl Branch for CausalConvolution {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let layer = *self;
        attach_backward(layer.convolve(pass, &input)?, move |pass, gradient| {
            layer.backpropagate(pass, &input, &gradient)
        })
    }
}
