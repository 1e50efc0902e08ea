//! A matrix product on one thread, blocked for the caches: a packed block of `right` stays in L2, a few rows of
//! `left` in L1, and a tile of sums in registers.
//!
//! Each output is summed in the same order wherever it lies, so results do not depend on how a product is split.

use std::cell::RefCell;

use pulp::{Arch, Simd, WithSimd};

use super::matrix::{Matrix, MatrixMut, Operand, prefetch, split_range};
use super::vector::Element;
use crate::backend::operations::MatmulForm;

pub const TILE_ROW_COUNT: usize = 6;
/// A multiple of the width of a tile in every instruction set.
pub const MAX_TILE_COLUMN_COUNT: usize = 64;
/// With `BLOCK_DEPTH`, 192 KiB.
const BLOCK_COLUMN_COUNT: usize = 192;
const BLOCK_DEPTH: usize = 256;
const CACHE_LINE_LENGTH: usize = 16;

thread_local! {
    /// The packed `left` and `right`.
    static BUFFERS: RefCell<[Vec<f32>; 2]> = RefCell::default();
}

/// Stores the product of `left` and `right` in `output`, or adds it.
pub struct Product<'a, 'b> {
    pub output: &'a mut MatrixMut<'b>,
    pub left: Operand<'a>,
    pub right: Operand<'a>,
    pub form: MatmulForm,
    pub accumulate: bool,
}

impl Product<'_, '_> {
    pub fn run(self, arch: Arch) {
        arch.dispatch(self);
    }

    #[inline(always)]
    fn multiply_blocks<S: Simd, const VECTOR_COUNT: usize>(self, simd: S, buffers: &mut [Vec<f32>; 2]) {
        let (Self { output, left, right, form, accumulate }, [left_buffer, right_buffer]) = (self, buffers);
        let (row_count, column_count, depth) = form.get_sizes(left.shape(), right.shape());
        assert_eq!(output.shape(), (row_count, column_count), "wrong output shape of a {form:?} product");
        let width = VECTOR_COUNT * S::F32_LANES;
        for depths in split_range(depth, BLOCK_DEPTH) {
            let left = match form {
                MatmulForm::WeightGradient => {
                    // The padding keeps the rows in different sets of L1.
                    let row_stride = depths.len() + CACHE_LINE_LENGTH;
                    let packed = get_aligned(left_buffer, row_count * row_stride);
                    transpose_operand(packed, row_stride, left.slice_rows(depths.clone()));
                    Matrix::new_strided(packed, depths.len(), row_stride)
                }
                _ => left.slice_columns(depths.clone()).widen(left_buffer),
            };
            for columns in split_range(column_count, BLOCK_COLUMN_COUNT) {
                let panel_size = depths.len() * width;
                let panels = get_aligned(right_buffer, columns.len().div_ceil(width) * panel_size);
                match (form, right) {
                    (MatmulForm::Forward, _) => {
                        let block = right.slice_rows(columns.clone()).slice_columns(depths.clone());
                        for (panel, rows) in panels.chunks_mut(panel_size).zip(split_range(columns.len(), width)) {
                            transpose_operand(panel, width, block.slice_rows(rows));
                        }
                    }
                    (_, Operand::F32(right)) => {
                        copy_panels(panels, width, right.slice_rows(depths.clone()).slice_columns(columns.clone()));
                    }
                    (_, Operand::Bf16(right)) => {
                        copy_panels(panels, width, right.slice_rows(depths.clone()).slice_columns(columns.clone()));
                    }
                }
                for rows in split_range(row_count, TILE_ROW_COUNT) {
                    // Past the end, the last row is computed again.
                    let get_row = |row: usize| left.row((rows.start + row).min(row_count - 1));
                    let inputs = std::array::from_fn(get_row);
                    for (index, (panel, column)) in
                        panels.chunks(panel_size).zip(columns.clone().step_by(width)).enumerate()
                    {
                        for row in rows.clone() {
                            prefetch_values(&output.row(row)[column..column_count.min(column + width)]);
                        }
                        for row in (index..TILE_ROW_COUNT).step_by(BLOCK_COLUMN_COUNT / width) {
                            prefetch_values(get_row(TILE_ROW_COUNT + row));
                        }
                        let sums = multiply_tile::<S, VECTOR_COUNT>(simd, inputs, bytemuck::cast_slice(panel));
                        for (row, sums) in rows.clone().zip(&sums) {
                            let (target, sums) = (&mut output.row(row)[column..], bytemuck::cast_slice(sums));
                            let accumulate = accumulate || depths.start > 0;
                            // With a constant length, the loop is unrolled.
                            match target.get_mut(..width) {
                                Some(target) => store_sums(target, sums, accumulate),
                                None => store_sums(target, sums, accumulate),
                            }
                        }
                    }
                }
            }
        }
    }
}

impl WithSimd for Product<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // Not in a closure, which would be compiled for the baseline instruction set.
        let mut buffers = BUFFERS.take();
        match S::REGISTER_COUNT >= 32 {
            true => self.multiply_blocks::<S, 4>(simd, &mut buffers),
            false => self.multiply_blocks::<S, 2>(simd, &mut buffers),
        }
        BUFFERS.set(buffers);
    }
}

/// Inlined, the sums could alias the inputs, and the loop would store them on every iteration: a third of the speed.
#[inline(never)]
fn multiply_tile<S: Simd, const VECTOR_COUNT: usize>(
    simd: S,
    inputs: [&[f32]; TILE_ROW_COUNT],
    panel: &[S::f32s],
) -> [[S::f32s; VECTOR_COUNT]; TILE_ROW_COUNT] {
    Simd::vectorize(
        simd,
        #[inline(always)]
        || {
            let panel = panel.as_chunks::<VECTOR_COUNT>().0;
            assert!(inputs.iter().all(|input| input.len() == panel.len()));
            let mut sums = [[simd.splat_f32s(0.0); VECTOR_COUNT]; TILE_ROW_COUNT];
            for (index, weights) in panel.iter().enumerate() {
                for row in 0..TILE_ROW_COUNT {
                    let input = simd.splat_f32s(inputs[row][index]);
                    for vector in 0..VECTOR_COUNT {
                        sums[row][vector] = simd.mul_add_e_f32s(input, weights[vector], sums[row][vector]);
                    }
                }
            }
            sums
        },
    )
}

#[inline(always)]
fn prefetch_values(values: &[f32]) {
    for line in values.chunks(CACHE_LINE_LENGTH) {
        prefetch(line.as_ptr());
    }
}

#[inline(always)]
fn store_sums(target: &mut [f32], sums: &[f32], accumulate: bool) {
    for (target, sum) in target.iter_mut().zip(sums) {
        *target = if accumulate { *target + sum } else { *sum };
    }
}

/// Returns `length` elements that start a cache line. Stale ones reach only sums that are discarded.
fn get_aligned(buffer: &mut Vec<f32>, length: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(length + CACHE_LINE_LENGTH), 0.0);
    let offset = buffer.as_ptr().align_offset(4 * CACHE_LINE_LENGTH).min(CACHE_LINE_LENGTH);
    &mut buffer[offset..][..length]
}

/// Stores each `width` columns of `block` as one contiguous panel.
#[inline(always)]
fn copy_panels<T: Element>(panels: &mut [f32], width: usize, block: Matrix<T>) {
    let depth = block.shape().0;
    for row in 0..depth {
        let copy_chunk = |target: &mut [f32], chunk: &[T]| {
            target.iter_mut().zip(chunk).for_each(|(target, value)| *target = value.widen())
        };
        let chunks = block.row(row).chunks_exact(width);
        let (remainder, chunk_count) = (chunks.remainder(), chunks.len());
        for (panel, chunk) in chunks.enumerate() {
            copy_chunk(&mut panels[(panel * depth + row) * width..][..width], chunk);
        }
        if !remainder.is_empty() {
            copy_chunk(&mut panels[(chunk_count * depth + row) * width..], remainder);
        }
    }
}

fn transpose_operand(target: &mut [f32], row_stride: usize, source: Operand) {
    match source {
        Operand::F32(source) => transpose(target, row_stride, source),
        Operand::Bf16(source) => transpose(target, row_stride, source),
    }
}

/// Reads several rows at once, so that each store fills most of a cache line.
fn transpose<T: Element>(target: &mut [f32], row_stride: usize, source: Matrix<T>) {
    const GROUP_SIZE: usize = 8;
    let (row_count, column_count) = source.shape();
    let grouped_count = row_count / GROUP_SIZE * GROUP_SIZE;
    for first_row in (0..grouped_count).step_by(GROUP_SIZE) {
        let rows: [&[T]; GROUP_SIZE] = std::array::from_fn(|row| source.row(first_row + row));
        for (column, target) in (0..column_count).zip(target.chunks_mut(row_stride)) {
            target[first_row..][..GROUP_SIZE].copy_from_slice(&rows.map(|row| row[column].widen()));
        }
    }
    for row in grouped_count..row_count {
        for (target, value) in target.chunks_mut(row_stride).zip(source.row(row)) {
            target[row] = value.widen();
        }
    }
}
