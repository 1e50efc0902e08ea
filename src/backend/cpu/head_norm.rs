//! The RMS or L2 norm of each head of a row.

use anyhow::Result;

use super::memory::{Access, allocate_floats};
use super::norm::{GRADIENT_BLOCK_ROW_COUNT, backpropagate_row, normalize_row};
use super::parallel::{run_rows, run_tasks};
use super::rows::accumulate_rows;
use crate::backend::operations::{HeadNorm, HeadNormGradient, HeadNormInputs};

/// Returns the weight and the epsilon of the equivalent RMS norm.
fn read_weight(access: &Access, inputs: HeadNormInputs) -> Result<(Vec<f32>, f32)> {
    let (scale, epsilon) = inputs.get_rms_form();
    let weight = inputs.weight.map(|weight| access.read_floats(weight)).transpose()?;
    Ok((weight.map_or_else(|| vec![scale; inputs.head_dim], <[f32]>::to_vec), epsilon))
}

pub fn apply_head_norm(access: &Access, &HeadNorm { output, inputs }: &HeadNorm) -> Result<()> {
    let (input, (weight, epsilon)) = (access.read_matrix(inputs.input)?, read_weight(access, inputs)?);
    run_rows(access.write_matrix(output)?.into_rows().enumerate(), output.column_count(), |(index, row)| {
        row.copy_from_slice(input.row(index));
        for (head, weight) in row.chunks_mut(inputs.head_dim).zip(weight.chunks(inputs.head_dim).cycle()) {
            normalize_row(head, weight, epsilon);
        }
    });
    Ok(())
}

pub fn backpropagate_head_norm(access: &Access, arguments: &HeadNormGradient) -> Result<()> {
    let &HeadNormGradient { gradient, weight_gradient, inputs: inputs @ HeadNormInputs { head_dim, .. } } = arguments;
    let (input, (weight, epsilon)) = (access.read_matrix(inputs.input)?, read_weight(access, inputs)?);
    let blocks = access.write_matrix(gradient)?.split_rows(GRADIENT_BLOCK_ROW_COUNT);
    let mut partial_sums = allocate_floats(blocks.len() * weight.len())?;
    run_tasks(blocks.zip(partial_sums.chunks_mut(weight.len())), |((rows, block), partial_sum)| {
        for (index, row) in rows.zip(block.into_rows()) {
            for (head, (gradient, input)) in row.chunks_mut(head_dim).zip(input.row(index).chunks(head_dim)).enumerate()
            {
                let start = head * head_dim % weight.len();
                let columns = start..start + head_dim;
                backpropagate_row(gradient, &mut partial_sum[columns.clone()], input, &weight[columns], epsilon);
            }
        }
    });
    weight_gradient.inspect(|gradient| accumulate_rows(access.write(gradient), &partial_sums));
    Ok(())
}
