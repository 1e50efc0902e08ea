//! Tiling and launching `kernels/decode_projection.cu`.

use anyhow::Result;

use super::decode::PrefetchRange;
use super::launch::{Grid, Launch, define_params};
use super::{CudaBackend, get_suffix};
use crate::backend::{DType, Tensor};

pub const THREAD_COUNT: usize = 256;
/// Rows of the batch in one tile.
const TILE_ROW_COUNT: usize = 8;
/// The part of a row that four lanes load at once.
const CHUNK_BYTE_COUNT: usize = 64;
/// The dynamic shared memory in which a block merges attention splits; it must leave room for a second block.
pub const MAX_MERGE_BYTE_COUNT: usize = 40 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Epilogue {
    Store,
    Gated,
    Residual,
    Sample,
}

define_params! {
    struct ProjectionParams: 176 {
        pub weights: u64,
        pub bias: u64,
        pub input: u64,
        pub output: u64,
        pub squares: u64,
        pub residual: u64,
        pub next_norm_weight: u64,
        pub split_log_sums: u64,
        pub expert_ids: u64,
        pub expert_weights: u64,
        pub rows: u64,
        pub token_flags: u64,
        pub samples: u64,
        pub prefetch: PrefetchRange,
        pub epilogue: u32,
        pub row_count: u32,
        pub input_size: u32,
        pub unit_count: u32,
        pub block_weight_count: u32,
        pub square_count: u32,
        pub split_count: u32,
        pub head_dim: u32,
        pub top_k: u32,
        pub epsilon: f32,
        pub temperature: f32,
        pub is_greedy: u32,
    }
}

/// A projection whose tiling is chosen, so that its block count is known.
pub struct Projection {
    pub params: ProjectionParams,
    pub grid: Grid,
    name: String,
}

/// Returns the shared memory that a block needs to merge attention splits of `input_size` operands.
pub fn get_merge_byte_count(row_count: usize, input_size: usize, dtype: DType) -> usize {
    row_count.min(TILE_ROW_COUNT) * (input_size * dtype.get_size() + CHUNK_BYTE_COUNT)
}

impl CudaBackend {
    /// Completes `params` with the sizes of `weight`, which stacks `expert_count` matrices if that is given.
    pub(super) fn plan_projection(
        &self,
        mut params: ProjectionParams,
        epilogue: Epilogue,
        weight: &Tensor,
        expert_count: Option<usize>,
    ) -> Projection {
        let (row_count, input_size) = (params.row_count as usize, weight.column_count());
        let weight_count = weight.row_count() / expert_count.unwrap_or(1);
        let is_bf16 = weight.dtype() == DType::Bf16;
        let is_wide = is_bf16
            && row_count > self.tuning.max_narrow_row_count.into()
            && expert_count.is_none()
            && params.split_count < 2;
        let tile_count = if is_wide { 4 } else { 1 };
        let row_block_count = row_count.div_ceil(TILE_ROW_COUNT * tile_count);
        // One block for each SM, if its registers hold that many weight rows.
        let ideal_count = (weight_count * row_block_count).div_ceil(self.limits.multiprocessor_count).max(4);
        let is_long = input_size * weight.dtype().get_size() > 4 * CHUNK_BYTE_COUNT * THREAD_COUNT / 32;
        // The compiled shapes: groups of 8 weight rows per block, and chunks per warp and pass.
        let (input, group_count, chunk_count) = match () {
            () if expert_count.is_some() => ("experts", 2, 4),
            () if params.split_count > 1 => ("splits", 1, 8),
            () if is_wide && is_long => ("plain", 2, 10),
            () if is_long && ideal_count <= 16 => ("plain", 1, 12),
            () if is_bf16 && !is_wide && ideal_count <= 16 => ("plain", 2, 4),
            () => ("plain", 4, 4),
        };
        // Even, so that a gate row and its up row are in one block.
        let block_weight_count = ideal_count.next_multiple_of(2).min(8 * group_count);
        let is_gated = epilogue == Epilogue::Gated;
        let block_counts = [
            weight_count.div_ceil(block_weight_count),
            row_block_count,
            expert_count.filter(|_| is_gated).unwrap_or(1),
        ];
        let mut grid = Grid::new(block_counts, THREAD_COUNT);
        if params.split_count > 1 {
            grid = grid.with_shared_bytes(get_merge_byte_count(row_count, input_size, weight.dtype()));
        }
        params.weights = weight.address();
        params.epilogue = epilogue as u32;
        params.input_size = input_size as u32;
        params.unit_count = (weight_count >> u32::from(is_gated)) as u32;
        params.block_weight_count = block_weight_count as u32;
        if epilogue == Epilogue::Residual {
            params.square_count = block_counts[0] as u32;
        }
        let name = format!("project_{input}_{group_count}x{chunk_count}x{tile_count}_{}", get_suffix(weight));
        Projection { params, grid, name }
    }

    pub(super) fn prepare_projection(&self, projection: &Projection) -> Result<Launch> {
        self.launcher.prepare("decode_projection", &projection.name, projection.grid, &projection.params)
    }
}
