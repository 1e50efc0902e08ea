//! A matrix product on one thread, blocked for the caches: a packed block of `right` stays in L2, a few rows of
//! `left` in L1, and a tile of sums in registers.
//!
//! Each output is summed in the same order wherever it lies, so results do not depend on how a product is split.

use std::cell::RefCell;

use bytemuck::Pod;
use pulp::{Arch, Simd, WithSimd};

use super::matrix::{Matrix, MatrixMut, Operand, split_range};
use super::packing::{copy_panels, transpose_operand};
use crate::backend::operations::MatmulForm;

pub const TILE_ROW_COUNT: usize = 6;
/// A multiple of the width of a tile in every instruction set.
pub const MAX_TILE_COLUMN_COUNT: usize = 64;
/// With `BLOCK_DEPTH`, 192 KiB.
const BLOCK_COLUMN_COUNT: usize = 192;
pub const BLOCK_DEPTH: usize = 256;
/// The loop's own instructions take issue slots, which are scarce while another thread shares the core.
const UNROLL_COUNT: usize = 4;
const CACHE_LINE_LENGTH: usize = 16;

/// A row of `left` for each row of a tile.
pub type TileInputs<'a> = [&'a [f32]; TILE_ROW_COUNT];
pub type TileSums<V, const VECTOR_COUNT: usize> = [[V; VECTOR_COUNT]; TILE_ROW_COUNT];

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
    pub fn multiply_blocks<V: Pod, const VECTOR_COUNT: usize>(
        self,
        multiply_tile: impl Fn(TileInputs, &[f32]) -> TileSums<V, VECTOR_COUNT>,
    ) {
        // Not in a closure, which would be compiled for the baseline instruction set.
        let mut buffers = BUFFERS.take();
        let (Self { output, left, right, form, accumulate }, [left_buffer, right_buffer]) = (self, &mut buffers);
        let (row_count, column_count, depth) = form.get_sizes(left.shape(), right.shape());
        assert_eq!(output.shape(), (row_count, column_count), "wrong output shape of a {form:?} product");
        let width = VECTOR_COUNT * size_of::<V>() / size_of::<f32>();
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
                        copy_panels::<_, [V; VECTOR_COUNT]>(
                            panels,
                            right.slice_rows(depths.clone()).slice_columns(columns.clone()),
                        );
                    }
                    (_, Operand::Bf16(right)) => {
                        copy_panels::<_, [V; VECTOR_COUNT]>(
                            panels,
                            right.slice_rows(depths.clone()).slice_columns(columns.clone()),
                        );
                    }
                }
                for rows in split_range(row_count, TILE_ROW_COUNT) {
                    // Past the end, the last row is computed again.
                    let get_row = |row: usize| left.row((rows.start + row).min(row_count - 1));
                    let inputs = std::array::from_fn(get_row);
                    for (index, (panel, column)) in
                        panels.chunks(panel_size).zip(columns.clone().step_by(width)).enumerate()
                    {
                        // The tile's outputs, and a share of the next tile's inputs.
                        for row in 0..TILE_ROW_COUNT {
                            output.prefetch(rows.start + row, column, width);
                            let share = BLOCK_DEPTH.div_ceil(BLOCK_COLUMN_COUNT / width);
                            left.prefetch(rows.end + row, index * share, share);
                        }
                        let sums = multiply_tile(inputs, panel);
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
        BUFFERS.set(buffers);
    }
}

impl WithSimd for Product<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        match S::REGISTER_COUNT >= 32 {
            true => self.multiply_blocks(|inputs, panel| multiply_tile::<S, 4>(simd, inputs, panel)),
            false => self.multiply_blocks(|inputs, panel| multiply_tile::<S, 2>(simd, inputs, panel)),
        }
    }
}

/// Inlined, the sums could alias the inputs, and the loop would store them on every iteration: a third of the speed.
#[inline(never)]
fn multiply_tile<S: Simd, const VECTOR_COUNT: usize>(
    simd: S,
    inputs: TileInputs,
    panel: &[f32],
) -> TileSums<S::f32s, VECTOR_COUNT> {
    Simd::vectorize(
        simd,
        #[inline(always)]
        || {
            sum_outer_products(
                inputs,
                panel,
                #[inline(always)]
                |input, weights, sums| simd.mul_add_e_f32s(simd.splat_f32s(input), weights, sums),
            )
        },
    )
}

/// `multiply_add` takes an input, a vector of `panel` and a vector of sums.
#[inline(always)]
pub fn sum_outer_products<V: Pod, const VECTOR_COUNT: usize>(
    inputs: TileInputs,
    panel: &[f32],
    multiply_add: impl Fn(f32, V, V) -> V,
) -> TileSums<V, VECTOR_COUNT> {
    let (groups, remainder) = bytemuck::cast_slice::<_, [V; VECTOR_COUNT]>(panel).as_chunks::<UNROLL_COUNT>();
    // Equal lengths, which let the compiler drop the bounds checks of the loop.
    let mut input_groups = [&[][..]; TILE_ROW_COUNT];
    for (input_groups, input) in input_groups.iter_mut().zip(inputs) {
        *input_groups = &input.as_chunks::<UNROLL_COUNT>().0[..groups.len()];
    }
    let mut sums = bytemuck::Zeroable::zeroed();
    for (index, group) in (0..groups.len()).zip(groups) {
        for (offset, &weights) in group.iter().enumerate() {
            add_outer_product(&mut sums, |row| input_groups[row][index][offset], weights, &multiply_add);
        }
    }
    for (&weights, index) in remainder.iter().zip(groups.len() * UNROLL_COUNT..) {
        add_outer_product(&mut sums, |row| inputs[row][index], weights, &multiply_add);
    }
    sums
}

#[inline(always)]
fn add_outer_product<V: Pod, const VECTOR_COUNT: usize>(
    sums: &mut TileSums<V, VECTOR_COUNT>,
    get_input: impl Fn(usize) -> f32,
    weights: [V; VECTOR_COUNT],
    multiply_add: &impl Fn(f32, V, V) -> V,
) {
    for (row, sums) in sums.iter_mut().enumerate() {
        let input = get_input(row);
        for (sum, weight) in sums.iter_mut().zip(weights) {
            *sum = multiply_add(input, weight, *sum);
        }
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
