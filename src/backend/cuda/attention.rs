//! Flash attention: the forward pass of attention.cu and the backward pass of attention_gradient.cu.

use anyhow::{Result, ensure};

use super::launch::{Grid, define_params};
use super::rows::{PACKET_BYTE_COUNT, WARP_SIZE};
use super::{CudaBackend, get_suffix};
use crate::backend::DType;
use crate::backend::operations::{Attention, AttentionGradient};

/// The streamed rows of a section of blocks: about what half of an H100's L2 retains.
const SECTION_BYTE_COUNT: usize = 16 << 20;
/// Wide tiles need this many blocks for each multiprocessor, because blocks differ in length.
const MIN_WIDE_BLOCK_COUNT: usize = 2;

define_params! {
    struct AttentionParams: 88 {
        output: u64,
        log_sum_exp: u64,
        qkv: u64,
        sequence_offsets: u64,
        qkv_gradient: u64,
        row_dots: u64,
        output_gradient: u64,
        token_count: i32,
        sequence_count: i32,
        head_count: i32,
        kv_head_count: i32,
        tile_count: i32,
        section_size: i32,
        scale: f32,
        padding: i32,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kernel {
    Forward,
    QueryGradient,
    KeyValueGradient,
}

/// Mirrors `AttentionTiles`.
struct Tiles {
    is_wide: bool,
    thread_count: usize,
    resident_row_count: usize,
    shared_byte_count: usize,
}

impl Tiles {
    fn new(kernel: Kernel, dtype: DType, head_dim: usize, is_wide: bool) -> Self {
        let (is_float, is_backward) = (dtype == DType::F32, kernel != Kernel::Forward);
        let warp_count = if is_float && head_dim > 64 { 2 } else { 4 };
        let resident_row_count = warp_count * if is_wide { 32 } else { 16 };
        let is_short_of_registers = if is_backward { is_wide || head_dim > 64 } else { is_wide && head_dim > 96 };
        let step_row_count = match is_float {
            true if head_dim > 96 => 8,
            true => 16,
            false if is_short_of_registers => 32,
            false => 64,
        };
        // One resident tile or two, and two stages of two streamed tiles and of two floats for each streamed row.
        let row_count = (1 + usize::from(is_backward)) * resident_row_count + 4 * step_row_count;
        let float_count = if kernel == Kernel::KeyValueGradient { 4 * step_row_count } else { 0 };
        let shared_byte_count = row_count * (head_dim * dtype.get_size() + PACKET_BYTE_COUNT) + 4 * float_count;
        Self { is_wide, thread_count: warp_count * WARP_SIZE, resident_row_count, shared_byte_count }
    }

    /// `head_count` is the number of heads that have blocks of their own.
    fn select(backend: &CudaBackend, kernel: Kernel, attention: &Attention, head_count: usize) -> Self {
        let (dtype, head_dim) = (attention.qkv.dtype(), attention.heads.head_dim);
        // Beyond these sizes the sums of a wide tile exceed the registers.
        let wide_head_dims = if kernel == Kernel::Forward { 64..=128 } else { 64..=64 };
        let wide = Self::new(kernel, dtype, head_dim, true);
        let block_count = head_count * attention.qkv.row_count() / wide.resident_row_count;
        let is_wide = dtype == DType::Bf16
            && wide_head_dims.contains(&head_dim)
            && wide.shared_byte_count <= backend.limits.max_shared_byte_count
            && block_count >= MIN_WIDE_BLOCK_COUNT * backend.limits.multiprocessor_count;
        Self::new(kernel, dtype, head_dim, is_wide)
    }
}

impl AttentionParams {
    fn new(&Attention { output, log_sum_exp, qkv, heads, sequences, .. }: &Attention) -> Result<Self> {
        Ok(Self {
            output: output.address(),
            log_sum_exp: log_sum_exp.address(),
            qkv: qkv.address(),
            sequence_offsets: sequences.offsets.address(),
            token_count: sequences.token_count().try_into()?,
            sequence_count: sequences.sequence_count().try_into()?,
            head_count: heads.head_count.try_into()?,
            kv_head_count: heads.kv_head_count.try_into()?,
            scale: (heads.head_dim as f32).sqrt().recip(),
            ..Default::default()
        })
    }
}

pub fn apply(backend: &CudaBackend, attention: &Attention) -> Result<()> {
    launch_kernel(backend, Kernel::Forward, attention, AttentionParams::new(attention)?)
}

pub fn backpropagate(backend: &CudaBackend, arguments: &AttentionGradient) -> Result<()> {
    let params = AttentionParams {
        qkv_gradient: arguments.qkv_gradient.address(),
        row_dots: arguments.row_dots.address(),
        output_gradient: arguments.output_gradient.address(),
        ..AttentionParams::new(&arguments.forward)?
    };
    launch_kernel(backend, Kernel::QueryGradient, &arguments.forward, params)?;
    launch_kernel(backend, Kernel::KeyValueGradient, &arguments.forward, params)
}

fn launch_kernel(backend: &CudaBackend, kernel: Kernel, attention: &Attention, params: AttentionParams) -> Result<()> {
    let &Attention { qkv, heads, sequences, .. } = attention;
    let head_dim = heads.head_dim;
    ensure!([32, 64, 96, 128].contains(&head_dim), "no attention kernel has head_dim {head_dim}");
    let (module, name, head_count) = match kernel {
        Kernel::Forward => ("attention", "apply_attention", heads.head_count),
        Kernel::QueryGradient => ("attention_gradient", "backpropagate_queries", heads.head_count),
        Kernel::KeyValueGradient => ("attention_gradient", "backpropagate_keys_and_values", heads.kv_head_count),
    };
    let tiles = Tiles::select(backend, kernel, attention, head_count);
    let pair_count = sequences.sequence_count() * head_count;
    let tile_count = sequences.get_max_length().div_ceil(tiles.resident_row_count);
    // Blocks of queries stream keys and values, and blocks of keys stream queries and their gradients.
    let streamed_head_count = heads.head_count + heads.kv_head_count - head_count;
    let streamed_byte_count = 2 * streamed_head_count * head_dim * qkv.dtype().get_size() * qkv.row_count();
    let section_size = pair_count.div_ceil(streamed_byte_count.div_ceil(SECTION_BYTE_COUNT));
    let params =
        AttentionParams { tile_count: tile_count.try_into()?, section_size: section_size.try_into()?, ..params };
    let name = format!("{name}_{}{head_dim}_{}", if tiles.is_wide { "wide_" } else { "" }, get_suffix(qkv));
    let grid = Grid::new([pair_count * tile_count, 1, 1], tiles.thread_count);
    backend.launcher.launch(module, &name, grid.with_shared_bytes(tiles.shared_byte_count), &params)
}
