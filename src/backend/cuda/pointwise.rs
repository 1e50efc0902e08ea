//! An activation times an optional factor, and its gradient.

use anyhow::Result;

use super::launch::define_params;
use super::rows::{WARP_SIZE, create_warp_grid};
use super::strided::StridedRows;
use super::{CudaBackend, get_suffix};
use crate::backend::Tensor;
use crate::backend::operations::{Pointwise, PointwiseGradient, PointwiseInputs};

/// `kPointwiseElementCount`.
const ELEMENT_COUNT: usize = 8;

define_params! {
    struct PointwiseParams: 80 {
        output: StridedRows,
        gradient: StridedRows,
        input: StridedRows,
        factor: StridedRows,
        row_count: i32,
        column_count: i32,
        kind: i32,
        padding: i32,
    }
}

pub fn apply(backend: &CudaBackend, &Pointwise { output, inputs }: &Pointwise) -> Result<()> {
    launch_kernel(backend, output, None, inputs)
}

pub fn backpropagate(backend: &CudaBackend, arguments: &PointwiseGradient) -> Result<()> {
    launch_kernel(backend, arguments.input_gradient, Some(arguments.gradient), arguments.inputs)
}

fn launch_kernel(
    backend: &CudaBackend,
    output: &Tensor,
    gradient: Option<&Tensor>,
    inputs: PointwiseInputs,
) -> Result<()> {
    let params = PointwiseParams {
        output: output.into(),
        gradient: gradient.map(Into::into).unwrap_or_default(),
        input: inputs.input.into(),
        factor: inputs.factor.map(Into::into).unwrap_or_default(),
        row_count: output.row_count().try_into()?,
        column_count: output.column_count().try_into()?,
        kind: inputs.kind as i32,
        padding: 0,
    };
    let grid = create_warp_grid(output.row_count() * output.column_count().div_ceil(ELEMENT_COUNT * WARP_SIZE));
    backend.launcher.launch("pointwise", &format!("run_pointwise_{}", get_suffix(output)), grid, &params)
}
