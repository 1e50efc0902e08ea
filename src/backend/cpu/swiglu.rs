//! The gated activation of the MLP.

use anyhow::Result;

use super::memory::Access;
use super::parallel::run_rows;
use super::vector::{compute_exp, vectorize};
use crate::backend::operations::{Swiglu, SwigluGradient};

#[inline(always)]
fn compute_sigmoid(x: f32) -> f32 {
    (1.0 + compute_exp(-x)).recip()
}

/// `output` has rows of `size` elements, and `gate_up` of twice as many.
pub fn activate_rows(output: &mut [f32], gate_up: &[f32], size: usize) {
    run_rows(output.chunks_mut(size).zip(gate_up.chunks(2 * size)), size, |(output, gate_up)| {
        let (gates, ups) = gate_up.split_at(size);
        vectorize!({
            for ((output, &gate), up) in output.iter_mut().zip(gates).zip(ups) {
                *output = gate * compute_sigmoid(gate) * up;
            }
        });
    });
}

pub fn apply_swiglu(access: &Access, arguments: &Swiglu) -> Result<()> {
    let &Swiglu { output, gate_up } = arguments;
    activate_rows(access.write_floats(output)?, access.read_floats(gate_up)?, output.column_count());
    Ok(())
}

pub fn backpropagate_swiglu(access: &Access, arguments: &SwigluGradient) -> Result<()> {
    let size = arguments.output_gradient.column_count();
    let gradients = access.read_floats(arguments.output_gradient)?.chunks(size);
    let rows = access.write_floats(arguments.gate_up)?.chunks_mut(2 * size).zip(gradients);
    run_rows(rows, size, |(gate_up, gradients)| {
        let (gates, ups) = gate_up.split_at_mut(size);
        vectorize!({
            for ((gate, up), gradient) in gates.iter_mut().zip(ups).zip(gradients) {
                let sigmoid = compute_sigmoid(*gate);
                let silu = *gate * sigmoid;
                (*gate, *up) = (gradient * *up * (sigmoid + silu * (1.0 - sigmoid)), gradient * silu);
            }
        });
    });
    Ok(())
}
