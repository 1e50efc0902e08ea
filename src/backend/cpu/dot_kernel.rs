//! `input * weight^T` for few input rows, where the time goes to reading the weights once.
//!
//! Each output is summed in the same order whatever the tile, so a row does not depend on the rest of its batch.

use pulp::{Arch, Simd, WithSimd};

use super::matrix::{Matrix, MatrixMut, Operand, prefetch};
use super::vector::Element;

/// Weight rows in a tile. They lie far apart, so that the hardware prefetcher follows this many long streams.
const STREAM_COUNT: usize = 4;
/// Keeps memory busy while further tiles of input rows reuse the current weights.
const PREFETCH_BYTE_COUNT: usize = 4096;

/// Overwrites `output`, on the calling thread.
pub fn multiply_rows(arch: Arch, output: MatrixMut, input: Matrix, weight: Operand) {
    assert_eq!(input.shape().1, weight.shape().1, "inner sizes differ");
    assert_eq!(output.shape(), (input.shape().0, weight.shape().0), "wrong output shape");
    match weight {
        Operand::F32(weight) => arch.dispatch(Product { output, input, weight }),
        Operand::Bf16(weight) => arch.dispatch(Product { output, input, weight }),
    }
}

struct Product<'a, T> {
    output: MatrixMut<'a>,
    input: Matrix<'a>,
    weight: Matrix<'a, T>,
}

impl<T: Element> WithSimd for Product<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (row_count, column_count) = self.output.shape();
        let stream_length = column_count.div_ceil(STREAM_COUNT);
        for index in 0..stream_length {
            // Past the end, the last column is computed again.
            let columns = std::array::from_fn(|stream| (stream * stream_length + index).min(column_count - 1));
            let mut row = 0;
            while row < row_count {
                row += match row_count - row {
                    1 => self.multiply_tile::<S, 1>(simd, row, columns),
                    4.. if S::REGISTER_COUNT >= 32 => self.multiply_tile::<S, 4>(simd, row, columns),
                    2 | 4 => self.multiply_tile::<S, 2>(simd, row, columns),
                    _ => self.multiply_tile::<S, 3>(simd, row, columns),
                };
            }
        }
    }
}

impl<T: Element> Product<'_, T> {
    /// Returns `ROW_COUNT`.
    #[inline(always)]
    fn multiply_tile<S: Simd, const ROW_COUNT: usize>(
        &mut self,
        simd: S,
        first_row: usize,
        columns: [usize; STREAM_COUNT],
    ) -> usize {
        let depth = self.input.shape().1;
        let vector_count = depth / S::F32_LANES;
        let offset = vector_count * S::F32_LANES;
        // Equal lengths, which let the compiler drop the bounds checks of the loop.
        let (mut inputs, mut weights) = ([&[][..]; ROW_COUNT], [&[][..]; STREAM_COUNT]);
        for (row, input) in inputs.iter_mut().enumerate() {
            *input = &S::as_simd_f32s(self.input.row(first_row + row)).0[..vector_count];
        }
        for (weight, column) in weights.iter_mut().zip(columns) {
            *weight = &self.weight.row(column)[..offset];
        }
        let mut sums = [[simd.splat_f32s(0.0); STREAM_COUNT]; ROW_COUNT];
        let [first, second, third, fourth] = weights.map(|weight| weight.chunks_exact(S::F32_LANES));
        for (index, (((first, second), third), fourth)) in
            (0..vector_count).zip(first.zip(second).zip(third).zip(fourth))
        {
            for (stream, weights) in [first, second, third, fourth].into_iter().enumerate() {
                prefetch(weights.as_ptr().wrapping_byte_add(PREFETCH_BYTE_COUNT));
                let weight = load_vector::<S, T>(weights);
                for row in 0..ROW_COUNT {
                    sums[row][stream] = simd.mul_add_e_f32s(inputs[row][index], weight, sums[row][stream]);
                }
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            let output = self.output.row(first_row + row);
            for (column, sum) in columns.into_iter().zip(sums) {
                output[column] = simd.reduce_sum_f32s(sum);
            }
        }
        if offset < depth {
            self.add_remainder(first_row..first_row + ROW_COUNT, columns, offset);
        }
        ROW_COUNT
    }

    /// Adds the terms from `offset` on, which do not fill a vector.
    #[inline(never)]
    fn add_remainder(&mut self, rows: std::ops::Range<usize>, columns: [usize; STREAM_COUNT], offset: usize) {
        for row in rows {
            for column in columns.chunk_by(usize::eq).map(|repeats| repeats[0]) {
                let terms = self.input.row(row)[offset..].iter().zip(&self.weight.row(column)[offset..]);
                self.output.row(row)[column] += terms.map(|(input, weight)| input * weight.widen()).sum::<f32>();
            }
        }
    }
}

#[inline(always)]
fn load_vector<S: Simd, T: Element>(values: &[T]) -> S::f32s {
    let values = &values[..S::F32_LANES];
    if size_of::<T>() == size_of::<f32>() {
        return bytemuck::pod_read_unaligned(bytemuck::cast_slice(values));
    }
    let mut vector = [bytemuck::Zeroable::zeroed()];
    for (lane, value) in bytemuck::cast_slice_mut::<S::f32s, f32>(&mut vector).iter_mut().zip(values) {
        *lane = value.widen();
    }
    vector[0]
}
