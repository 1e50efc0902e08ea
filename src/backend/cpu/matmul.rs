//! Dense and grouped matrix products, split into tiles of the output.

use anyhow::Result;

use super::dot_kernel::multiply_rows;
use super::matrix::{Matrix, MatrixMut, Operand, split_range};
use super::memory::Access;
use super::parallel::run_tasks;
use super::vector::get_arch;
use crate::backend::operations::{GroupedMatmul, Matmul, MatmulForm};

/// Up to this many rows, `gemm` spends more time packing the weights than multiplying.
const MAX_STREAMED_ROW_COUNT: usize = 32;
/// Weights per task of `multiply_streamed`.
const STREAMED_TASK_SIZE: usize = 1 << 16;
/// Bounds the float32 copies of bfloat16 operands.
const DEPTH_BLOCK_SIZE: usize = 4096;

pub fn multiply_matrices(access: &Access, arguments: &Matmul) -> Result<()> {
    let &Matmul { output, left, right, form, accumulate } = arguments;
    multiply(access.write_matrix(output)?, access.read_operand(left), access.read_operand(right), form, accumulate);
    Ok(())
}

pub fn multiply_grouped(access: &Access, arguments: &GroupedMatmul) -> Result<()> {
    let &GroupedMatmul { output, left, right, form, expert_offsets } = arguments;
    let (mut output, left, right) =
        (access.write_matrix(output)?, access.read_operand(left), access.read_operand(right));
    for (expert, &[start, end]) in access.read::<u32>(expert_offsets).array_windows().enumerate() {
        let slots = start as usize..end as usize;
        let is_weight_gradient = form == MatmulForm::WeightGradient;
        let (output, right_rows) = if is_weight_gradient {
            (output.take_rows(left.shape().1), slots.clone())
        } else {
            let size = right.shape().0 / arguments.expert_count();
            (output.take_rows(slots.len()), expert * size..(expert + 1) * size)
        };
        if !slots.is_empty() {
            multiply(output, left.slice_rows(slots), right.slice_rows(right_rows), form, is_weight_gradient);
        }
    }
    Ok(())
}

/// `output = input * weight^T`, reading each weight from memory once.
pub fn multiply_streamed(output: MatrixMut, input: Matrix, weight: Operand) {
    let task_column_count = STREAMED_TASK_SIZE.div_ceil(input.shape().1).next_multiple_of(16);
    run_tasks(output.split_columns(task_column_count), |(columns, output)| {
        multiply_rows(get_arch(), output, input, weight.slice_rows(columns));
    });
}

fn multiply(output: MatrixMut, left: Operand, right: Operand, form: MatmulForm, accumulate: bool) {
    let (m, n, k) = form.get_sizes(left.shape(), right.shape());
    if form == MatmulForm::Forward && !accumulate && m <= MAX_STREAMED_ROW_COUNT {
        return multiply_streamed(output, left.widen(&mut Vec::new()), right);
    }
    // Each tile packs `right` again, so tiles are tall; narrow ones give the threads enough tasks. The weight
    // gradient packs `left` too, and so needs square tiles.
    let (max_row_count, max_column_count) =
        if form == MatmulForm::WeightGradient { (512, 512) } else { (1024, (n / 8).clamp(128, 384)) };
    let (tile_row_count, tile_column_count) =
        (choose_tile_size(m, max_row_count), choose_tile_size(n, max_column_count));
    let mut tiles = Vec::new();
    for (rows, block) in output.split_rows(tile_row_count) {
        tiles.extend(block.split_columns(tile_column_count).map(|(columns, tile)| (rows.clone(), columns, tile)));
    }
    run_tasks(tiles.into_iter(), |(rows, columns, mut tile)| {
        let (mut left_buffer, mut right_buffer) = (Vec::new(), Vec::new());
        for depths in split_range(k, DEPTH_BLOCK_SIZE) {
            let left = match form {
                MatmulForm::WeightGradient => left.slice_rows(depths.clone()).slice_columns(rows.clone()),
                _ => left.slice_rows(rows.clone()).slice_columns(depths.clone()),
            };
            let right = match form {
                MatmulForm::Forward => right.slice_rows(columns.clone()).slice_columns(depths.clone()),
                _ => right.slice_rows(depths.clone()).slice_columns(columns.clone()),
            };
            let (left, right) = (left.widen(&mut left_buffer), right.widen(&mut right_buffer));
            tile.store_product(left, right, form, accumulate || depths.start > 0);
        }
    });
}

/// Splits `length` into nearly equal tiles: one, or an even number.
fn choose_tile_size(length: usize, max_size: usize) -> usize {
    match length.div_ceil(max_size) {
        1 => length,
        tile_count => length.div_ceil(tile_count.next_multiple_of(2)).next_multiple_of(64),
    }
}
