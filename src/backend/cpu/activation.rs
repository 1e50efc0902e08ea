//! The activations of MLPs.

use anyhow::Result;

use super::dropout::DropoutMasks;
use super::functions::{Function, Gelu, Identity, Relu, Silu};
use super::memory::Access;
use super::parallel::run_rows;
use super::vector::vectorize;
use crate::backend::operations::{
    Activation, ActivationGradient, ActivationInputs, ActivationKind, GateKind, GatedActivation,
    GatedActivationGradient,
};

/// `output` has rows of `size` elements, and `gate_up` of twice as many.
pub fn activate_rows(output: &mut [f32], gate_up: &[f32], size: usize, kind: GateKind) {
    fn activate<F: Function>(output: &mut [f32], gates: &[f32], ups: &[f32]) {
        vectorize!({
            for ((output, &gate), up) in output.iter_mut().zip(gates).zip(ups) {
                *output = F::evaluate(gate).0 * up;
            }
        });
    }
    run_rows(output.chunks_mut(size).zip(gate_up.chunks(2 * size)), size, |(output, gate_up)| {
        let (gates, ups) = gate_up.split_at(size);
        match kind {
            GateKind::Silu => activate::<Silu>(output, gates, ups),
            GateKind::Gelu => activate::<Gelu>(output, gates, ups),
        }
    });
}

pub fn apply_gate(access: &Access, arguments: &GatedActivation) -> Result<()> {
    let &GatedActivation { output, gate_up, kind } = arguments;
    activate_rows(access.write_floats(output)?, access.read_floats(gate_up)?, output.column_count(), kind);
    Ok(())
}

pub fn backpropagate_gate(access: &Access, arguments: &GatedActivationGradient) -> Result<()> {
    fn backpropagate<F: Function>(gates: &mut [f32], ups: &mut [f32], gradients: &[f32]) {
        vectorize!({
            for ((gate, up), gradient) in gates.iter_mut().zip(ups).zip(gradients) {
                let (value, derivative) = F::evaluate(*gate);
                (*gate, *up) = (gradient * *up * derivative, gradient * value);
            }
        });
    }
    let (size, kind) = (arguments.output_gradient.column_count(), arguments.kind);
    let gradients = access.read_floats(arguments.output_gradient)?.chunks(size);
    let rows = access.write_floats(arguments.gate_up)?.chunks_mut(2 * size).zip(gradients);
    run_rows(rows, size, |(gate_up, gradients)| {
        let (gates, ups) = gate_up.split_at_mut(size);
        match kind {
            GateKind::Silu => backpropagate::<Silu>(gates, ups, gradients),
            GateKind::Gelu => backpropagate::<Gelu>(gates, ups, gradients),
        }
    });
    Ok(())
}

pub fn apply_activation(access: &Access, arguments: &Activation) -> Result<()> {
    run_activation::<false>(access, access.write_floats(arguments.output)?, arguments.inputs)
}

pub fn backpropagate_activation(access: &Access, arguments: &ActivationGradient) -> Result<()> {
    run_activation::<true>(access, access.write_floats(arguments.gradient)?, arguments.inputs)
}

/// Stores the activation in `rows`, or multiplies them by its derivative.
fn run_activation<const IS_BACKWARD: bool>(access: &Access, rows: &mut [f32], inputs: ActivationInputs) -> Result<()> {
    fn run_row<F: Function, const IS_BACKWARD: bool>(row: &mut [f32], input: &[f32], bias: &[f32]) {
        vectorize!({
            for ((element, input), bias) in row.iter_mut().zip(input).zip(bias) {
                let (value, derivative) = F::evaluate(input + bias);
                *element = if IS_BACKWARD { *element * derivative } else { value };
            }
        });
    }
    let (bias, masks, kind) =
        (access.read_floats(inputs.bias)?, DropoutMasks::read(access, inputs.dropout), inputs.kind);
    let rows = rows.chunks_mut(bias.len()).zip(access.read_floats(inputs.input)?.chunks(bias.len()));
    run_rows(rows.enumerate(), bias.len(), |(index, (row, input))| {
        match kind {
            ActivationKind::Identity => run_row::<Identity, IS_BACKWARD>(row, input, bias),
            ActivationKind::Relu => run_row::<Relu, IS_BACKWARD>(row, input, bias),
            ActivationKind::Gelu => run_row::<Gelu, IS_BACKWARD>(row, input, bias),
        }
        masks.inspect(|masks| masks.apply_to_row(row, index));
    });
    Ok(())
}
