//! Elementwise maps, and Gaussian noise.

use anyhow::Result;

use super::CudaBackend;
use super::launch::{Grid, define_params};
use crate::backend::operations::{AddNoise, MapCoefficients, MapElements};
use crate::backend::{DType, Tensor};
use crate::random::RandomKey;

/// Mirrors `ElementwiseTiles`.
const THREAD_COUNT: usize = 256;
const TILE_LENGTH: usize = 4 * THREAD_COUNT;

define_params! {
    struct MatrixView: 24 { address: u64, row_stride: u64, column_stride: i32, is_bf16: i32 }
}

define_params! {
    struct MapParams: 112 {
        output: MatrixView,
        factors: [MatrixView; 2],
        column_count: u64,
        coefficients: MapCoefficients,
        row_tile_count: u32,
        padding: i32,
    }
}

define_params! {
    struct NoiseParams: 32 { values: u64, length: u64, key: RandomKey, sigma: f32, padding: i32 }
}

fn create_view(tensor: &Tensor) -> MatrixView {
    MatrixView {
        address: tensor.address(),
        row_stride: if tensor.row_count() > 1 { tensor.row_stride() as u64 } else { 0 },
        column_stride: (tensor.column_count() > 1).into(),
        is_bf16: (tensor.dtype() == DType::Bf16).into(),
    }
}

pub fn map_elements(backend: &CudaBackend, &MapElements { output, factors, coefficients }: &MapElements) -> Result<()> {
    let row_tile_count = output.column_count().div_ceil(TILE_LENGTH);
    let params = MapParams {
        output: create_view(output),
        factors: factors.map(|factor| factor.map_or_default(create_view)),
        column_count: output.column_count() as u64,
        coefficients,
        row_tile_count: row_tile_count.try_into()?,
        padding: 0,
    };
    let grid = Grid::new([output.row_count() * row_tile_count, 1, 1], THREAD_COUNT);
    backend.launcher.launch("elementwise", "map_elements", grid, &params)
}

pub fn add_noise(backend: &CudaBackend, &AddNoise { values, key, sigma }: &AddNoise) -> Result<()> {
    let params = NoiseParams { values: values.address(), length: values.column_count() as u64, key, sigma, padding: 0 };
    let grid = Grid::new([values.column_count().div_ceil(TILE_LENGTH), 1, 1], THREAD_COUNT);
    backend.launcher.launch("elementwise", "add_noise", grid, &params)
}
