//! Finding cuBLAS, and dense matrix products through it.

use std::rc::Rc;

use anyhow::{Context as _, Result, bail, ensure};
use cudarc::cublas::{result, sys};

use super::context::Context;
use super::libraries::{format_directories, list_library_directories};
use crate::backend::operations::{Matmul, MatmulForm};
use crate::backend::{DType, Tensor};

/// What cuBLAS's documentation recommends for Hopper.
pub const WORKSPACE_BYTE_COUNT: usize = 32 << 20;

fn load_library(driver_version: i32) -> Result<()> {
    // SAFETY: loading NVIDIA's library has no precondition.
    if unsafe { sys::is_culib_present() } {
        return Ok(());
    }
    let directories = list_library_directories(driver_version);
    for major in [13, 12].into_iter().filter(|major| *major <= driver_version / 1000) {
        for directory in &directories {
            // SAFETY: as above. The library stays loaded, so that cudarc finds it by its name.
            if let Ok(library) = unsafe { libloading::Library::new(directory.join(format!("libcublas.so.{major}"))) } {
                std::mem::forget(library);
                return Ok(());
            }
        }
    }
    bail!(
        "libcublas.so.13 and libcublas.so.12 are neither on the library path nor in {}; scripts/run installs cuBLAS",
        format_directories(&directories)
    )
}

pub struct Blas {
    handle: sys::cublasHandle_t,
    /// 10000 * major + 100 * minor + patch.
    pub version: i32,
    _context: Rc<Context>,
}

impl Blas {
    /// `workspace` is the address of `WORKSPACE_BYTE_COUNT` bytes that live as long as the context.
    pub fn new(context: Rc<Context>, workspace: u64) -> Result<Self> {
        load_library(context.driver_version)?;
        let handle = result::create_handle().context("cuBLAS cannot start; it may be newer than the driver")?;
        let mut version = 0;
        // SAFETY: the handle is new, and the stream and the workspace outlive it. Setting the stream resets the
        // workspace, so that comes first.
        unsafe {
            sys::cublasGetVersion_v2(handle, &mut version).result()?;
            ensure!(
                version >= 120_000,
                "cuBLAS {} is older than 12; scripts/run installs a newer one",
                version / 10000
            );
            result::set_stream(handle, context.stream.cast())?;
            sys::cublasSetWorkspace_v2(handle, workspace as _, WORKSPACE_BYTE_COUNT).result()?;
            let mode = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
            sys::cublasSetMathMode(handle, mode).result()?;
        }
        Ok(Self { handle, version, _context: context })
    }

    /// cuBLAS is column-major, so it computes the transposed product, with the operands exchanged.
    pub fn multiply(&self, arguments: &Matmul) -> Result<()> {
        use sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        let &Matmul { output, left, right, form, accumulate } = arguments;
        let (m, n, k) = arguments.get_sizes();
        let get_type = |tensor: &Tensor| match tensor.dtype() {
            DType::Bf16 => sys::cudaDataType::CUDA_R_16BF,
            _ => sys::cudaDataType::CUDA_R_32F,
        };
        let (alpha, beta) = (1f32, f32::from(accumulate));
        // SAFETY: `Matmul::check` has matched the sizes and strides to the tensors.
        unsafe {
            result::gemm_ex(
                self.handle,
                if form == MatmulForm::Forward { CUBLAS_OP_T } else { CUBLAS_OP_N },
                if form == MatmulForm::WeightGradient { CUBLAS_OP_T } else { CUBLAS_OP_N },
                n.try_into()?,
                m.try_into()?,
                k.try_into()?,
                (&raw const alpha).cast(),
                right.address() as _,
                get_type(right),
                right.row_stride().try_into()?,
                left.address() as _,
                get_type(left),
                left.row_stride().try_into()?,
                (&raw const beta).cast(),
                output.address() as _,
                get_type(output),
                output.row_stride().try_into()?,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )?;
        }
        Ok(())
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: this is the only handle.
        let _ = unsafe { result::destroy_handle(self.handle) };
    }
}
