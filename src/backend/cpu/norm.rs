//! RMSNorm with its residual connection.

use anyhow::Result;

use super::memory::{Access, allocate_floats};
use super::parallel::{run_rows, run_tasks};
use super::rows::accumulate_rows;
use super::vector::{add_scaled, compute_dot, sum_terms, vectorize};
use crate::backend::operations::{RmsNorm, RmsNormGradient};

/// Rows that share one partial sum of a weight gradient.
pub const GRADIENT_BLOCK_ROW_COUNT: usize = 32;

fn compute_inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    (compute_dot(row, row) / row.len() as f32 + epsilon).sqrt().recip()
}

pub fn normalize_row(row: &mut [f32], weight: &[f32], epsilon: f32) {
    let inverse_rms = compute_inverse_rms(row, epsilon);
    vectorize!({
        for (value, weight) in row.iter_mut().zip(weight) {
            *value = *value * inverse_rms * weight;
        }
    });
}

/// Turns `gradient` from that of the norm's output into that of `input`, and adds to `weight_gradient`.
pub fn backpropagate_row(
    gradient: &mut [f32],
    weight_gradient: &mut [f32],
    input: &[f32],
    weight: &[f32],
    epsilon: f32,
) {
    let inverse_rms = compute_inverse_rms(input, epsilon);
    vectorize!({
        let terms = gradient.iter().zip(weight).zip(input).map(|((gradient, weight), input)| gradient * weight * input);
        let projection = sum_terms(terms) * inverse_rms / input.len() as f32;
        for (((gradient, weight_gradient), input), weight) in
            gradient.iter_mut().zip(weight_gradient).zip(input).zip(weight)
        {
            let normalized = input * inverse_rms;
            *weight_gradient += *gradient * normalized;
            *gradient = inverse_rms * (*gradient * weight - normalized * projection);
        }
    });
}

pub fn apply_rms_norm(access: &Access, arguments: &RmsNorm) -> Result<()> {
    let &RmsNorm { output, sum_and_branch, residual, weight, epsilon } = arguments;
    let (weight, size) = (access.read_floats(weight)?, weight.column_count());
    let rows = access.write_floats(output)?.chunks_mut(size).zip(access.read::<f32>(residual).chunks(size));
    let mut sums_and_branches = match sum_and_branch {
        Some((sum, branch)) => Some(access.write(sum).chunks_mut(size).zip(access.read_floats(branch)?.chunks(size))),
        None => None,
    };
    let rows = rows.map(|row| (row, sums_and_branches.as_mut().and_then(Iterator::next)));
    run_rows(rows, size, |((output, residual), sum_and_branch)| {
        output.copy_from_slice(residual);
        if let Some((sum, branch)) = sum_and_branch {
            add_scaled(output, branch, 1.0);
            sum.copy_from_slice(output);
        }
        normalize_row(output, weight, epsilon);
    });
    Ok(())
}

pub fn backpropagate_rms_norm(access: &Access, arguments: &RmsNormGradient) -> Result<()> {
    let &RmsNormGradient { residual_gradient, gradient, weight_gradient, input, weight, epsilon } = arguments;
    let (weight, size) = (access.read_floats(weight)?, weight.column_count());
    let mut partial_sums = allocate_floats(input.row_count().div_ceil(GRADIENT_BLOCK_ROW_COUNT) * size)?;
    let block_size = GRADIENT_BLOCK_ROW_COUNT * size;
    let blocks = (access.write_floats(gradient)?.chunks_mut(block_size))
        .zip(access.write::<f32>(residual_gradient).chunks_mut(block_size))
        .zip(access.read::<f32>(input).chunks(block_size));
    run_tasks(blocks.zip(partial_sums.chunks_mut(size)), |(((gradients, residual_gradients), inputs), partial_sum)| {
        let rows = gradients.chunks_mut(size).zip(residual_gradients.chunks_mut(size)).zip(inputs.chunks(size));
        for ((gradient, residual_gradient), input) in rows {
            backpropagate_row(gradient, partial_sum, input, weight, epsilon);
            add_scaled(residual_gradient, gradient, 1.0);
            gradient.copy_from_slice(residual_gradient);
        }
    });
    accumulate_rows(access.write(weight_gradient), &partial_sums);
    Ok(())
}
