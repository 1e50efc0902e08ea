//! Dense and grouped matrix products, split into tiles of the output.

use anyhow::Result;
use half::bf16;

use super::dot_kernel::multiply_rows;
use super::matrix::{Matrix, MatrixMut, Operand};
use super::memory::Access;
use super::parallel::run_tasks;
use super::tile_kernel::{MAX_TILE_COLUMN_COUNT, Product, TILE_ROW_COUNT};
use super::vector::{Element, get_arch};
use crate::backend::DType;
use crate::backend::operations::{GroupedMatmul, Matmul, MatmulForm};

/// Up to this many rows, packing the weights takes longer than multiplying them.
const MAX_STREAMED_ROW_COUNT: usize = 32;
/// Weights per task of `multiply_streamed`.
const STREAMED_TASK_SIZE: usize = 1 << 16;
/// Rows and columns of a task's output, which should stay in L3.
const MAX_TASK_LENGTH: usize = 1024;
/// Multiplications that make a task worth scheduling.
const MIN_TASK_SIZE: usize = 1 << 21;

pub fn multiply_matrices(access: &Access, arguments: &Matmul) -> Result<()> {
    let &Matmul { output, left, right, form, accumulate } = arguments;
    let (left, right) = (access.read_operand(left), access.read_operand(right));
    // Logits are too large for a float32 copy beside the planned memory, so each task widens its own block.
    match output.dtype() {
        DType::Bf16 => multiply(access.write_elements::<bf16>(output), left, right, form, accumulate),
        _ => multiply(access.write_elements::<f32>(output), left, right, form, accumulate),
    }
    Ok(())
}

pub fn multiply_grouped(access: &Access, arguments: &GroupedMatmul) -> Result<()> {
    match arguments.output.dtype() {
        DType::Bf16 => multiply_experts::<bf16>(access, arguments),
        _ => multiply_experts::<f32>(access, arguments),
    }
    Ok(())
}

/// `T` is the output's dtype.
fn multiply_experts<T: Element>(access: &Access, arguments: &GroupedMatmul) {
    let &GroupedMatmul { output, left, right, form, expert_offsets } = arguments;
    let (mut output, left, right) =
        (access.write_elements::<T>(output), access.read_operand(left), access.read_operand(right));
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
}

/// `output = input * weight^T`, reading each weight from memory once.
pub fn multiply_streamed<T: Element>(output: MatrixMut<T>, input: Matrix, weight: Operand) {
    let task_column_count = STREAMED_TASK_SIZE.div_ceil(input.shape().1).next_multiple_of(16);
    run_tasks(output.split_columns(task_column_count), |(columns, output)| {
        output.update_floats(|output| multiply_rows(get_arch(), output, input, weight.slice_rows(columns)));
    });
}

fn multiply<T: Element>(output: MatrixMut<T>, left: Operand, right: Operand, form: MatmulForm, accumulate: bool) {
    let (m, n, k) = form.get_sizes(left.shape(), right.shape());
    if form == MatmulForm::Forward && !accumulate && m <= MAX_STREAMED_ROW_COUNT {
        return multiply_streamed(output, left.widen(&mut Vec::new()), right);
    }
    let (task_row_count, task_column_count) = choose_task_shape((m, n, k), form);
    let mut tasks = Vec::new();
    for (rows, block) in output.split_rows(task_row_count) {
        tasks.extend(block.split_columns(task_column_count).map(|(columns, block)| (rows.clone(), columns, block)));
    }
    run_tasks(tasks.into_iter(), |(rows, columns, output)| {
        let left = if form == MatmulForm::WeightGradient { left.slice_columns(rows) } else { left.slice_rows(rows) };
        let right = if form == MatmulForm::Forward { right.slice_rows(columns) } else { right.slice_columns(columns) };
        output.update_floats(|mut output| {
            Product { output: &mut output, left, right, form, accumulate }.run_natively(get_arch())
        });
    });
}

/// Returns nearly equal tasks that keep every thread busy to the end. The result does not depend on them.
fn choose_task_shape((m, n, k): (usize, usize, usize), form: MatmulForm) -> (usize, usize) {
    let thread_count = rayon::current_num_threads();
    // Each task packs `right` again, so tasks are tall. The weight gradient packs `left` too.
    let aspect_ratio = if form == MatmulForm::WeightGradient { 1 } else { 4 };
    let (mut row_part_count, mut column_part_count) = (m.div_ceil(MAX_TASK_LENGTH), n.div_ceil(MAX_TASK_LENGTH));
    loop {
        let row_count = m.div_ceil(row_part_count).next_multiple_of(TILE_ROW_COUNT);
        let column_count = n.div_ceil(column_part_count).next_multiple_of(MAX_TILE_COLUMN_COUNT);
        let task_count = m.div_ceil(row_count) * n.div_ceil(column_count);
        let is_balanced =
            task_count >= 8 * thread_count || (task_count >= 2 * thread_count && task_count % thread_count == 0);
        let is_smallest = (row_count, column_count) == (TILE_ROW_COUNT, MAX_TILE_COLUMN_COUNT);
        if is_balanced || is_smallest || row_count * column_count * k <= MIN_TASK_SIZE {
            return (row_count, column_count);
        }
        match column_count == MAX_TILE_COLUMN_COUNT || row_count > aspect_ratio * column_count {
            true => row_part_count += 1,
            false => column_part_count += 1,
        }
    }
}
