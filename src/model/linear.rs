//! A linear layer, dense or with one weight per expert.

use anyhow::Result;

use super::low_rank;
use crate::backend::decode::Linear;
use crate::backend::operations::{AddBias, BiasGradient, GroupedMatmul, Matmul, MatmulForm, Routing};
use crate::backend::{Device, Tensor};

/// With `routing`, the rows of `input` are its slots.
pub fn forward(device: &Device, layer: &Linear, input: &Tensor, routing: Option<&Routing>) -> Result<Tensor> {
    let output_size = layer.weight.row_count() / routing.map_or(1, Routing::expert_count);
    let output = device.allocate_activation(input.row_count(), output_size)?;
    multiply(device, &output, (input, &layer.weight), MatmulForm::Forward, routing)?;
    if let Some(bias) = &layer.bias {
        device.add_bias(&AddBias { rows: &output, bias })?;
    }
    layer.adapters.iter().flatten().try_for_each(|adapter| low_rank::forward(device, adapter, &output, input))?;
    Ok(output)
}

/// Accumulates into `gradients`, and returns the gradient of `input`, which reuses its memory.
pub fn backward(
    device: &Device,
    (layer, gradients): (&Linear, &Linear),
    input: Tensor,
    output_gradient: &Tensor,
    routing: Option<&Routing>,
) -> Result<Tensor> {
    backward_into(device, &input, (layer, gradients), &input, output_gradient, routing)?;
    Ok(input)
}

/// As `backward`, for an input that is still needed. `input_gradient` may be `input`.
pub fn backward_into(
    device: &Device,
    input_gradient: &Tensor,
    (layer, gradients): (&Linear, &Linear),
    input: &Tensor,
    output_gradient: &Tensor,
    routing: Option<&Routing>,
) -> Result<()> {
    if layer.adapters.is_none() {
        accumulate_gradients(device, gradients, input, output_gradient, routing)?;
    }
    let adapters = layer.adapters.iter().flatten();
    let rank_gradients =
        adapters.clone().map(|adapter| low_rank::accumulate_gradients(device, adapter, input, output_gradient));
    let rank_gradients = rank_gradients.collect::<Result<Vec<_>>>()?;
    multiply(device, input_gradient, (output_gradient, &layer.weight), MatmulForm::InputGradient, routing)?;
    adapters
        .zip(&rank_gradients)
        .try_for_each(|(adapter, gradient)| low_rank::add_input_gradient(device, adapter, input_gradient, gradient))
}

/// As `backward`, for a dense layer without adapters whose input has another use: adds to `input_gradient`, and returns it.
pub fn backward_onto(
    device: &Device,
    input_gradient: Tensor,
    (layer, gradients): (&Linear, &Linear),
    input: &Tensor,
    output_gradient: &Tensor,
) -> Result<Tensor> {
    accumulate_gradients(device, gradients, input, output_gradient, None)?;
    let (output, left, right) = (&input_gradient, output_gradient, &layer.weight);
    device.multiply_matrices(&Matmul { output, left, right, form: MatmulForm::InputGradient, accumulate: true })?;
    Ok(input_gradient)
}

fn accumulate_gradients(
    device: &Device,
    gradients: &Linear,
    input: &Tensor,
    output_gradient: &Tensor,
    routing: Option<&Routing>,
) -> Result<()> {
    multiply(device, &gradients.weight, (output_gradient, input), MatmulForm::WeightGradient, routing)?;
    let Some(bias_gradient) = &gradients.bias else { return Ok(()) };
    device.accumulate_bias_gradient(&BiasGradient { bias_gradient, output_gradient })
}

/// Overwrites `output`, except that a weight gradient is accumulated.
pub fn multiply(
    device: &Device,
    output: &Tensor,
    (left, right): (&Tensor, &Tensor),
    form: MatmulForm,
    routing: Option<&Routing>,
) -> Result<()> {
    let accumulate = form == MatmulForm::WeightGradient;
    match routing {
        Some(Routing { expert_offsets, .. }) => {
            device.multiply_grouped(&GroupedMatmul { output, left, right, form, expert_offsets })
        }
        None => device.multiply_matrices(&Matmul { output, left, right, form, accumulate }),
    }
}
