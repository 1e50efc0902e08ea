//! RMSNorm and LayerNorm with their residual connection.

use anyhow::Result;

use super::dropout::DropoutMasks;
use super::memory::{Access, allocate_floats};
use super::parallel::{run_rows, run_tasks};
use super::rows::accumulate_rows;
use super::vector::{add_scaled, compute_dot, sum_terms, vectorize};
use crate::backend::operations::{Norm, NormGradient, NormKind};

/// Rows that share one partial sum of a weight gradient.
pub const GRADIENT_BLOCK_ROW_COUNT: usize = 32;

fn compute_inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    (compute_dot(row, row) / row.len() as f32 + epsilon).sqrt().recip()
}

fn subtract_mean(row: &mut [f32]) {
    let mean = vectorize!(sum_terms(row.iter().copied())) / row.len() as f32;
    vectorize!(row.iter_mut().for_each(|value| *value -= mean));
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

pub fn apply_norm(access: &Access, arguments: &Norm) -> Result<()> {
    let &Norm { output, sum_and_branch, dropout, residual, weight, bias, kind, epsilon } = arguments;
    let (bias, masks) = (bias.map(|bias| access.read_floats(bias)).transpose()?, DropoutMasks::read(access, dropout));
    let (weight, size) = (access.read_floats(weight)?, weight.column_count());
    let rows = access.write_floats(output)?.chunks_mut(size).zip(access.read::<f32>(residual).chunks(size));
    let mut sums_and_branches = match sum_and_branch {
        Some((sum, branch)) => Some(access.write(sum).chunks_mut(size).zip(access.read_floats(branch)?.chunks(size))),
        None => None,
    };
    let rows = rows.map(|row| (row, sums_and_branches.as_mut().and_then(Iterator::next)));
    run_rows(rows.enumerate(), size, |(index, ((output, residual), sum_and_branch))| {
        if let Some((sum, branch)) = sum_and_branch {
            output.copy_from_slice(branch);
            masks.inspect(|masks| masks.apply_to_row(output, index));
            add_scaled(output, residual, 1.0);
            sum.copy_from_slice(output);
        } else {
            output.copy_from_slice(residual);
        }
        if kind == NormKind::Layer {
            subtract_mean(output);
        }
        normalize_row(output, weight, epsilon);
        bias.inspect(|bias| add_scaled(output, bias, 1.0));
    });
    Ok(())
}

pub fn backpropagate_norm(access: &Access, arguments: &NormGradient) -> Result<()> {
    let &NormGradient { residual_gradient, gradient, weight_gradient, input, weight, kind, epsilon, .. } = arguments;
    let (masks, gradient) = (DropoutMasks::read(access, arguments.dropout), access.write_floats(gradient)?);
    if let Some(bias_gradient) = arguments.bias_gradient {
        accumulate_rows(access.write(bias_gradient), gradient);
    }
    let (weight, size) = (access.read_floats(weight)?, weight.column_count());
    let mut partial_sums = allocate_floats(input.row_count().div_ceil(GRADIENT_BLOCK_ROW_COUNT) * size)?;
    let block_size = GRADIENT_BLOCK_ROW_COUNT * size;
    let blocks = (gradient.chunks_mut(block_size))
        .zip(access.write::<f32>(residual_gradient).chunks_mut(block_size))
        .zip(access.read::<f32>(input).chunks(block_size));
    let blocks = blocks.zip(partial_sums.chunks_mut(size)).enumerate();
    run_tasks(blocks, |(block, (((gradients, residual_gradients), inputs), partial_sum))| {
        let mut centered = Vec::new();
        let rows = gradients.chunks_mut(size).zip(residual_gradients.chunks_mut(size)).zip(inputs.chunks(size));
        for (((gradient, residual_gradient), input), index) in rows.zip(block * GRADIENT_BLOCK_ROW_COUNT..) {
            match kind {
                NormKind::Rms => backpropagate_row(gradient, partial_sum, input, weight, epsilon),
                NormKind::Layer => {
                    input.clone_into(&mut centered);
                    subtract_mean(&mut centered);
                    backpropagate_row(gradient, partial_sum, &centered, weight, epsilon);
                    subtract_mean(gradient);
                }
            }
            add_scaled(residual_gradient, gradient, 1.0);
            gradient.copy_from_slice(residual_gradient);
            masks.inspect(|masks| masks.apply_to_row(gradient, index));
        }
    });
    accumulate_rows(access.write(weight_gradient), &partial_sums);
    Ok(())
}
