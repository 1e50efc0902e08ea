//! Copies of a block of an operand, in the order in which the tile kernel reads it.

use bytemuck::Pod;

use super::matrix::{Matrix, Operand};
use super::vector::Element;

/// Rows are far apart, so the hardware prefetcher does not reach the next one.
const PREFETCH_ROW_COUNT: usize = 8;

/// Stores each `PanelRow` of columns of `block` as one contiguous panel. `PanelRow` consists of floats.
#[inline(always)]
pub fn copy_panels<T: Element, PanelRow: Pod>(panels: &mut [f32], block: Matrix<T>) {
    let ((depth, column_count), width) = (block.shape(), size_of::<PanelRow>() / size_of::<f32>());
    let panels = bytemuck::cast_slice_mut::<_, PanelRow>(panels);
    for row in 0..depth {
        let chunks = block.row(row).chunks_exact(width);
        if !chunks.remainder().is_empty() {
            panels[column_count / width * depth + row] = widen_chunk(chunks.remainder());
        }
        for (panel, chunk) in chunks.enumerate() {
            block.prefetch(row + PREFETCH_ROW_COUNT, panel * width, width);
            panels[panel * depth + row] = widen_chunk(chunk);
        }
    }
}

/// A local value cannot alias `chunk`, so the copy vectorizes.
#[inline(always)]
fn widen_chunk<T: Element, PanelRow: Pod>(chunk: &[T]) -> PanelRow {
    let mut values = [PanelRow::zeroed()];
    for (target, value) in bytemuck::cast_slice_mut::<_, f32>(&mut values).iter_mut().zip(chunk) {
        *target = value.widen();
    }
    values[0]
}

pub fn transpose_operand(target: &mut [f32], row_stride: usize, source: Operand) {
    match source {
        Operand::F32(source) => transpose(target, row_stride, source),
        Operand::Bf16(source) => transpose(target, row_stride, source),
    }
}

fn transpose<T: Element>(target: &mut [f32], row_stride: usize, source: Matrix<T>) {
    /// Rows that are read together, so that each cache line of `target` is filled at once.
    const GROUP_SIZE: usize = 16;
    let (row_count, column_count) = source.shape();
    let (grouped_row_count, block_count) = (row_count / 4 * 4, column_count / 4);
    for first_row in (0..grouped_row_count).step_by(GROUP_SIZE) {
        for first_block in (0..block_count).step_by(4) {
            for row in (first_row..grouped_row_count.min(first_row + GROUP_SIZE)).step_by(4) {
                let get_row = |offset| source.row(row + offset).as_chunks::<4>().0;
                // Written out, since `array::map` is not always inlined.
                let [first, second, third, fourth] = [get_row(0), get_row(1), get_row(2), get_row(3)];
                (0..4).for_each(|offset| source.prefetch(row + GROUP_SIZE + offset, 4 * first_block, 1));
                for block in first_block..block_count.min(first_block + 4) {
                    let load = |row: &[[T; 4]]| widen_chunk(&row[block]);
                    let columns = transpose_block([load(first), load(second), load(third), load(fourth)]);
                    for (offset, values) in columns.iter().enumerate() {
                        target[(4 * block + offset) * row_stride + row..][..4].copy_from_slice(values);
                    }
                }
            }
        }
    }
    for row in 0..row_count {
        let first_column = if row < grouped_row_count { 4 * block_count } else { 0 };
        for column in first_column..column_count {
            target[column * row_stride + row] = source.row(row)[column].widen();
        }
    }
}

#[inline(always)]
fn transpose_block(rows: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    #[cfg(target_arch = "x86_64")]
    {
        let [mut first, mut second, mut third, mut fourth] = bytemuck::cast(rows);
        // SAFETY: every x86-64 processor has SSE.
        unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut first, &mut second, &mut third, &mut fourth) };
        bytemuck::cast([first, second, third, fourth])
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::array::from_fn(|column| rows.map(|row| row[column]))
}
