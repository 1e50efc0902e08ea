//! A gated convolutional model, without attention or MLPs.

use super::prelude::*;

pub static CONV: Definition =
    Definition::new("agron_conv", r#"{"kernel_size": 4, "conv_expand": 2, "conv_dropout": 0.0}"#, |builder, _| {
        builder.add_branch("norm", "conv.", GatedConvolution::new)
    });

#[derive(Clone, Copy)]
struct GatedConvolution {
    size: usize,
    expansion: LinearId,
    convolution: CausalConvolution,
    dropout: DropoutSite,
    output: LinearId,
}

/// A convolution of width 1.
fn add_pointwise(builder: &mut Builder, name: &str, output_size: usize, input_size: usize) -> LinearId {
    let weights = vec![(format!("{name}.weight"), vec![output_size, input_size, 1])];
    builder.add_raw_linear(weights, vec![format!("{name}.bias")], [Initialization::Uniform { fan_in: input_size }; 2])
}

impl GatedConvolution {
    fn new(builder: &mut Builder) -> Result<Self> {
        let hidden_size = builder.config.hidden_size;
        let size = builder.read_factor("conv_expand")? * hidden_size;
        Ok(Self {
            size,
            expansion: add_pointwise(builder, "pointwise_in", 2 * size, hidden_size),
            convolution: CausalConvolution::new(builder, "depthwise", size, "kernel_size", true)?,
            dropout: builder.add_dropout("conv_dropout")?,
            output: add_pointwise(builder, "pointwise_out", hidden_size, size),
        })
    }
}

impl Branch for GatedConvolution {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let Self { size, expansion, convolution, dropout, output } = *self;
        let [values, gate] = split_columns(&pass.project(expansion, &input)?, [size; 2]);
        let (product, gate) = pass.apply_map(Sigmoid, gate, Some(convolution.convolve(pass, &values)?))?;
        let product = pass.apply_dropout(dropout, product)?;
        attach_backward(pass.project(output, &product)?, move |pass, gradient| {
            let gradient = pass.apply_dropout(dropout, pass.backpropagate_projection(output, product, &gradient)?)?;
            let expanded_gradient = pass.allocate_rows(2 * size)?;
            let [value_gradient, gate_gradient] = &split_columns(&expanded_gradient, [size; 2]);
            gate.backpropagate_into(pass, gate_gradient, &gradient)?;
            convolution.backpropagate_into(pass, value_gradient, &values, &gradient)?;
            pass.backpropagate_projection(expansion, input, &expanded_gradient)
        })
    }
}
