//! QK-norm and the rotary embedding.

use anyhow::Result;

use super::matrix::Matrix;
use super::memory::{Access, allocate_floats};
use super::norm::{GRADIENT_BLOCK_ROW_COUNT, backpropagate_row, normalize_row};
use super::parallel::{run_rows, run_tasks};
use super::rows::accumulate_rows;
use super::vector::vectorize;
use crate::backend::operations::{HeadLayout, Rope, RopeGradient, RopeInputs};

/// `RopeInputs` as slices.
pub struct Rotation<'a> {
    pub heads: HeadLayout,
    pub table: Matrix<'a>,
    pub norm_weights: Option<&'a [f32]>,
    pub epsilon: f32,
}

impl<'a> Rotation<'a> {
    fn read(access: &'a Access, inputs: &RopeInputs) -> Result<Self> {
        let norm_weights = inputs.norm_weights.map(|weights| access.read_floats(weights)).transpose()?;
        Ok(Self {
            heads: inputs.heads,
            table: access.read_matrix(inputs.table)?,
            norm_weights,
            epsilon: inputs.epsilon,
        })
    }

    /// Normalizes and rotates the queries and keys of one row of `qkv`.
    pub fn apply_to_row(&self, row: &mut [f32], position: u32) {
        for (head_index, head) in row[..self.heads.qk_size()].chunks_mut(self.heads.head_dim).enumerate() {
            if let Some(weights) = self.norm_weights {
                normalize_row(head, &weights[self.get_weight_range(head_index)], self.epsilon);
            }
            self.rotate_head(head, position, 1.0);
        }
    }

    fn get_weight_range(&self, head_index: usize) -> std::ops::Range<usize> {
        let start = if head_index < self.heads.head_count { 0 } else { self.heads.head_dim };
        start..start + self.heads.head_dim
    }

    /// A `direction` of -1 applies the transpose.
    fn rotate_head(&self, head: &mut [f32], position: u32, direction: f32) {
        let (angles, _) = self.table.row(position as usize).as_chunks();
        let (first_half, second_half) = head.split_at_mut(angles.len());
        vectorize!({
            for ((first, second), [cos, sin]) in first_half.iter_mut().zip(second_half).zip(angles) {
                let sin = sin * direction;
                (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
            }
        });
    }
}

pub fn apply_rope(access: &Access, arguments: &Rope) -> Result<()> {
    let (rotation, heads) = (Rotation::read(access, &arguments.inputs)?, arguments.inputs.heads);
    let raw_qk = arguments.raw_qk.map(|raw_qk| access.write_floats(raw_qk)).transpose()?;
    let mut raw_rows = raw_qk.unwrap_or_default().chunks_mut(heads.qk_size());
    let positions = access.read::<u32>(&arguments.inputs.sequences.positions);
    let rows = access.write_floats(arguments.qkv)?.chunks_mut(heads.qkv_size()).zip(positions);
    run_rows(rows.map(|row| (row, raw_rows.next())), heads.qkv_size(), |((row, &position), raw_row)| {
        if let Some(raw_row) = raw_row {
            raw_row.copy_from_slice(&row[..heads.qk_size()]);
        }
        rotation.apply_to_row(row, position);
    });
    Ok(())
}

pub fn backpropagate_rope(access: &Access, arguments: &RopeGradient) -> Result<()> {
    let (rotation, heads) = (Rotation::read(access, &arguments.inputs)?, arguments.inputs.heads);
    let raw_qk = arguments.raw_qk.map(|raw_qk| access.read_matrix(raw_qk)).transpose()?;
    let positions = access.read::<u32>(&arguments.inputs.sequences.positions);
    let mut partial_sums = allocate_floats(positions.len().div_ceil(GRADIENT_BLOCK_ROW_COUNT) * 2 * heads.head_dim)?;
    let blocks = access.write_matrix(arguments.qkv_gradient)?.split_rows(GRADIENT_BLOCK_ROW_COUNT);
    run_tasks(blocks.zip(partial_sums.chunks_mut(2 * heads.head_dim)), |((tokens, mut block), partial_sum)| {
        for (row, token) in tokens.enumerate() {
            for (head_index, gradient) in block.row(row)[..heads.qk_size()].chunks_mut(heads.head_dim).enumerate() {
                rotation.rotate_head(gradient, positions[token], -1.0);
                if let Some((weights, raw_qk)) = rotation.norm_weights.zip(raw_qk) {
                    let input = &raw_qk.row(token)[head_index * heads.head_dim..][..heads.head_dim];
                    let range = rotation.get_weight_range(head_index);
                    backpropagate_row(
                        gradient,
                        &mut partial_sum[range.clone()],
                        input,
                        &weights[range],
                        rotation.epsilon,
                    );
                }
            }
        }
    });
    if let Some(gradients) = arguments.norm_weight_gradients {
        accumulate_rows(access.write(gradients), &partial_sums);
    }
    Ok(())
}
