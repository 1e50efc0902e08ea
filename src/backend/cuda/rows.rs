//! Gather, scatter-add and bias, and the grids and sums over rows that other families use too.

use anyhow::{Result, ensure};

use super::launch::{Grid, define_params};
use super::{CudaBackend, WORKSPACE_BYTE_COUNT, get_suffix};
use crate::backend::Tensor;
use crate::backend::operations::{AddBias, BiasGradient, GatherRows, ScatterAddRows};

pub(super) const WARP_SIZE: usize = 32;
/// Bytes that a lane moves with one instruction.
pub(super) const PACKET_BYTE_COUNT: usize = 16;
/// `kSegmentThreadCount`.
const SEGMENT_THREAD_COUNT: usize = 128;
/// The default `RowSegment::kPacketCount`.
pub(super) const SEGMENT_PACKET_COUNT: usize = 4;

/// Mirrors `RowSumTiles`.
struct RowSumTiles;

impl RowSumTiles {
    const THREAD_COUNT: usize = 512;
    const ROW_BYTE_COUNT: usize = 8 * PACKET_BYTE_COUNT;
    /// The rows that a block has in flight.
    const ROW_COUNT: usize = 256;
    const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
}

define_params! {
    /// `GatherParams` and `ScatterAddParams`.
    struct IndexedRowsParams: 32 { output: u64, input: u64, indices: u64, row_count: i32, column_count: i32 }
}

define_params! {
    struct AddBiasParams: 24 { rows: u64, bias: u64, row_count: i32, column_count: i32 }
}

define_params! {
    struct SumRowsParams: 32 { sums: u64, rows: u64, row_count: i32, column_count: i32, is_accumulated: i32, padding: i32 }
}

/// Returns the number of packets in a row, or an error unless every row consists of whole, aligned packets.
pub(super) fn count_row_packets(rows: &Tensor) -> Result<usize> {
    ensure!(
        rows.column_count().is_multiple_of(8) && rows.address().is_multiple_of(PACKET_BYTE_COUNT as u64),
        "the CUDA kernels need aligned rows whose length is a multiple of 8, got {rows:?}"
    );
    Ok(rows.column_count() * rows.dtype().get_size() / PACKET_BYTE_COUNT)
}

pub(super) fn create_warp_grid(warp_count: usize) -> Grid {
    Grid::new([warp_count.div_ceil(SEGMENT_THREAD_COUNT / WARP_SIZE), 1, 1], SEGMENT_THREAD_COUNT)
}

/// Returns a grid with a warp for each `RowSegment` of `rows`, at `packet_count` packets a lane.
pub(super) fn create_segment_grid(rows: &Tensor, packet_count: usize) -> Result<Grid> {
    Ok(create_warp_grid(rows.row_count() * count_row_packets(rows)?.div_ceil(packet_count * WARP_SIZE)))
}

impl IndexedRowsParams {
    fn new(output: &Tensor, input: &Tensor, indices: &Tensor) -> Result<Self> {
        Ok(Self {
            output: output.address(),
            input: input.address(),
            indices: indices.address(),
            row_count: indices.row_count().try_into()?,
            column_count: input.column_count().try_into()?,
        })
    }
}

pub fn gather(backend: &CudaBackend, &GatherRows { output, input, indices }: &GatherRows) -> Result<()> {
    let name = format!("gather_rows_{}_to_{}", get_suffix(input), get_suffix(output));
    let grid = create_segment_grid(output, SEGMENT_PACKET_COUNT)?;
    backend.launcher.launch("rows", &name, grid, &IndexedRowsParams::new(output, input, indices)?)
}

pub fn scatter_add(backend: &CudaBackend, &ScatterAddRows { output, input, pairs }: &ScatterAddRows) -> Result<()> {
    let params = IndexedRowsParams::new(output, input, pairs)?;
    backend.launcher.launch("rows", "scatter_add_rows", create_segment_grid(input, 1)?, &params)
}

pub fn add_bias(backend: &CudaBackend, &AddBias { rows, bias }: &AddBias) -> Result<()> {
    let params = AddBiasParams {
        rows: rows.address(),
        bias: bias.address(),
        row_count: rows.row_count().try_into()?,
        column_count: rows.column_count().try_into()?,
    };
    let grid = create_segment_grid(rows, SEGMENT_PACKET_COUNT)?;
    backend.launcher.launch("rows", &format!("add_bias_{}", get_suffix(rows)), grid, &params)
}

pub fn accumulate_bias_gradient(backend: &CudaBackend, arguments: &BiasGradient) -> Result<()> {
    let &BiasGradient { bias_gradient, output_gradient: rows } = arguments;
    let column_block_count = (count_row_packets(rows)? * PACKET_BYTE_COUNT).div_ceil(RowSumTiles::ROW_BYTE_COUNT);
    let block_count = RowSumTiles::BLOCKS_PER_MULTIPROCESSOR * backend.limits.multiprocessor_count;
    let share_count = (block_count / column_block_count).clamp(1, rows.row_count().div_ceil(RowSumTiles::ROW_COUNT));
    let params = SumRowsParams {
        sums: get_partial_sums(backend, bias_gradient, share_count)?,
        rows: rows.address(),
        row_count: rows.row_count().try_into()?,
        column_count: rows.column_count().try_into()?,
        ..Default::default()
    };
    let grid = Grid::new([column_block_count, share_count, 1], RowSumTiles::THREAD_COUNT);
    backend.launcher.launch("rows", &format!("sum_rows_{}", get_suffix(rows)), grid, &params)?;
    accumulate_partial_sums(backend, bias_gradient, share_count)
}

/// Returns the address of `partial_count` float32 tensors of the size of `total`, in the workspace.
pub(super) fn get_partial_sums(backend: &CudaBackend, total: &Tensor, partial_count: usize) -> Result<u64> {
    ensure!(
        partial_count * total.byte_count() <= WORKSPACE_BYTE_COUNT,
        "{partial_count} partial sums of {total:?} exceed the workspace of {WORKSPACE_BYTE_COUNT} bytes"
    );
    Ok(backend.workspace)
}

/// Adds the tensors of `get_partial_sums` to `total`, in a fixed order.
pub(super) fn accumulate_partial_sums(backend: &CudaBackend, total: &Tensor, partial_count: usize) -> Result<()> {
    let params = SumRowsParams {
        sums: total.address(),
        rows: backend.workspace,
        row_count: partial_count.try_into()?,
        column_count: total.element_count().try_into()?,
        is_accumulated: 1,
        padding: 0,
    };
    let grid = Grid::new([total.byte_count().div_ceil(RowSumTiles::ROW_BYTE_COUNT), 1, 1], RowSumTiles::THREAD_COUNT);
    backend.launcher.launch("rows", "sum_rows_f32", grid, &params)
}
