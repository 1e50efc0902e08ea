//! SwiGLU and its gradient.

use anyhow::Result;

use super::launch::define_params;
use super::rows::create_segment_grid;
use super::{CudaBackend, get_suffix};
use crate::backend::Tensor;
use crate::backend::operations::{GatedActivation, GatedActivationGradient};

/// Packets that a lane has in flight from each input.
const PACKET_COUNT: usize = 2;

define_params! {
    struct SwigluParams: 24 { product: u64, gate_up: u64, row_count: i32, column_count: i32 }
}

pub fn apply(backend: &CudaBackend, arguments: &GatedActivation) -> Result<()> {
    launch_kernel(backend, "apply_swiglu", arguments.output, arguments.gate_up)
}

pub fn backpropagate(backend: &CudaBackend, arguments: &GatedActivationGradient) -> Result<()> {
    launch_kernel(backend, "backpropagate_swiglu", arguments.output_gradient, arguments.gate_up)
}

fn launch_kernel(backend: &CudaBackend, name: &str, product: &Tensor, gate_up: &Tensor) -> Result<()> {
    let params = SwigluParams {
        product: product.address(),
        gate_up: gate_up.address(),
        row_count: product.row_count().try_into()?,
        column_count: product.column_count().try_into()?,
    };
    let grid = create_segment_grid(product, PACKET_COUNT)?;
    backend.launcher.launch("activation", &format!("{name}_{}", get_suffix(product)), grid, &params)
}
