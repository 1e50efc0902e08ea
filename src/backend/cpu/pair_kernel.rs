//! Products of bfloat16 operands with AVX-512's `vdpbf16ps`, which multiplies two terms of a sum in each lane.
//!
//! Two such terms are packed into the bits of one float32. The tile kernel then blocks a product of half the depth.

use bytemuck::Pod;
use half::bf16;
use pulp::Arch;

use super::matrix::{Matrix, Operand, split_range};
use super::tile_kernel::{BLOCK_DEPTH, Product, TileInputs, TileSums};
use crate::backend::operations::MatmulForm;

impl Product<'_, '_> {
    /// As `run`, with the processor's bfloat16 instructions if it has them and the operands are bfloat16.
    pub fn run_natively(self, arch: Arch) {
        #[cfg(target_arch = "x86_64")]
        if matches!((arch, self.left, self.right), (Arch::V4(_), Operand::Bf16(_), Operand::Bf16(_)))
            && is_x86_feature_detected!("avx512bf16")
        {
            // SAFETY: V4 includes AVX-512F and BW, and BF16 has just been detected.
            return unsafe { x86::multiply(self) };
        }
        self.run(arch);
    }

    /// Both operands are bfloat16. `multiply_tile` gets pairs, with the earlier term in the low bits.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    #[inline(always)]
    pub fn multiply_pairs<V: Pod, const VECTOR_COUNT: usize>(
        self,
        multiply_tile: impl Fn(TileInputs, &[f32]) -> TileSums<V, VECTOR_COUNT>,
    ) {
        let Self { output, left: Operand::Bf16(left), right: Operand::Bf16(right), form, accumulate } = self else {
            panic!("pairs need bfloat16 operands");
        };
        let (mut left_pairs, mut right_pairs) = (Vec::new(), Vec::new());
        for depths in split_range(form.get_sizes(left.shape(), right.shape()).2, 2 * BLOCK_DEPTH) {
            let left = match form {
                MatmulForm::WeightGradient => pair_rows(&mut left_pairs, left.slice_rows(depths.clone())),
                _ => pair_columns(&mut left_pairs, left.slice_columns(depths.clone())),
            };
            let right = match form {
                MatmulForm::Forward => pair_columns(&mut right_pairs, right.slice_columns(depths.clone())),
                _ => pair_rows(&mut right_pairs, right.slice_rows(depths.clone())),
            };
            let accumulate = accumulate || depths.start > 0;
            Product { output, left, right, form, accumulate }.multiply_blocks(&multiply_tile);
        }
    }
}

#[inline(always)]
fn create_pair(first: bf16, second: bf16) -> f32 {
    f32::from_bits(u32::from(first.to_bits()) | u32::from(second.to_bits()) << 16)
}

#[inline(always)]
fn pair_columns<'a>(pairs: &'a mut Vec<f32>, matrix: Matrix<bf16>) -> Operand<'a> {
    pairs.clear();
    let (row_count, column_count) = matrix.shape();
    for row in 0..row_count {
        let (chunks, remainder) = matrix.row(row).as_chunks();
        pairs.extend(chunks.iter().map(|&[first, second]| create_pair(first, second)));
        pairs.extend(remainder.first().map(|&first| create_pair(first, bf16::ZERO)));
    }
    Operand::F32(Matrix::new(pairs, column_count.div_ceil(2)))
}

#[inline(always)]
fn pair_rows<'a>(pairs: &'a mut Vec<f32>, matrix: Matrix<bf16>) -> Operand<'a> {
    pairs.clear();
    let (row_count, column_count) = matrix.shape();
    for row in (0..row_count).step_by(2) {
        let firsts = matrix.row(row).iter();
        match row + 1 < row_count {
            true => pairs.extend(firsts.zip(matrix.row(row + 1)).map(|(&first, &second)| create_pair(first, second))),
            false => pairs.extend(firsts.map(|&first| create_pair(first, bf16::ZERO))),
        }
    }
    Operand::F32(Matrix::new(pairs, column_count))
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps, _mm512_set1_ps};
    use std::mem::transmute;

    use pulp::{cast, f32x16};

    use super::super::tile_kernel::{Product, TileInputs, TileSums, sum_outer_products};

    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub fn multiply(product: Product) {
        product.multiply_pairs(|inputs, panel| multiply_tile(inputs, panel));
    }

    /// Not inlined, for the reason given at the float32 tile.
    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    fn multiply_tile(inputs: TileInputs, panel: &[f32]) -> TileSums<f32x16, 4> {
        sum_outer_products(inputs, panel, |input, weights, sums| {
            // SAFETY: both types have 64 bytes, and every bit pattern is valid.
            let [input, weights] =
                unsafe { transmute::<[__m512; 2], [__m512bh; 2]>([_mm512_set1_ps(input), cast(weights)]) };
            cast(_mm512_dpbf16_ps(cast(sums), input, weights))
        })
    }
}
