//! The choices that only timings on a GPU can settle. `retort bench --tune` overrides them for `scripts/gpu-check`.

use std::num::NonZero;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tuning {
    pub uses_dependent_launch: bool,
    /// A decode kernel prefetches the weights of the launch this far ahead: the next is already loading its own.
    pub prefetch_distance: u8,
    /// A quarter of an H100's L2; 0 is off.
    pub max_prefetch_bytes: u32,
    /// Blocks that share the keys of a row in decoding.
    pub max_split_count: u8,
    /// A larger batch decodes with the kernels whose blocks have several tiles of rows.
    pub max_narrow_row_count: u16,
    /// The streamed rows of a section of attention blocks: about what half of an H100's L2 retains.
    pub attention_section_bytes: NonZero<u32>,
    /// Wide attention tiles need this many blocks for each multiprocessor, because blocks differ in length.
    pub min_wide_attention_block_count: u16,
    /// The same for the large tiles of a grouped product.
    pub min_large_gemm_block_count: u16,
    /// Divergence blocks on a multiprocessor, even if their rows then exceed the shared memory.
    pub min_divergence_block_count: u8,
    /// Blocks of short rows are filled up to this size. Each block writes a partial sum.
    pub norm_gradient_thread_count: u16,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            uses_dependent_launch: true,
            prefetch_distance: 2,
            max_prefetch_bytes: 12 << 20,
            max_split_count: 4,
            max_narrow_row_count: 16,
            attention_section_bytes: const { NonZero::new(16 << 20).unwrap() },
            min_wide_attention_block_count: 2,
            min_large_gemm_block_count: 1,
            min_divergence_block_count: 1,
            norm_gradient_thread_count: 256,
        }
    }
}
