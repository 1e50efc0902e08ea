//! The driver's context, its streams, and the GPU's limits.

use anyhow::{Context as _, Result, bail, ensure};
use cudarc::driver::result;
use cudarc::driver::sys::{self, CUdevice_attribute};

pub fn is_driver_present() -> bool {
    // SAFETY: loading NVIDIA's driver library has no precondition.
    unsafe { sys::is_culib_present() }
}

/// Formats a version that is given as 1000 * major + 10 * minor.
pub fn format_version(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// Initializes the driver, and returns the newest CUDA version that it supports and the number of GPUs.
pub fn initialize_driver() -> Result<(i32, usize)> {
    if !is_driver_present() {
        bail!(
            "no NVIDIA driver: libcuda.so and libcuda.so.1 are not on the library path; install it or use --device cpu"
        );
    }
    result::init().context("the NVIDIA driver found no usable GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")?;
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok((version, result::device::get_count()? as usize))
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// 10 * major + minor of the compute capability.
    pub architecture: i32,
    pub multiprocessor_count: usize,
    /// Per block, with the opt-in.
    pub max_shared_byte_count: usize,
    /// Bytes a second.
    pub memory_bandwidth: f64,
}

pub struct Context {
    device: sys::CUdevice,
    /// All work goes here, but for the copies of host buffers.
    pub stream: sys::CUstream,
    pub copy_stream: sys::CUstream,
    pub name: String,
    pub driver_version: i32,
    pub limits: Limits,
}

impl Context {
    /// Makes the primary context of GPU `index` current on this thread.
    pub fn open(index: usize) -> Result<Self> {
        use CUdevice_attribute::*;
        let (driver_version, gpu_count) = initialize_driver()?;
        ensure!(index < gpu_count, "the driver lists {gpu_count} GPU(s); choose a lower index");
        let device = result::device::get(index as i32)?;
        // SAFETY: `device` comes from the driver.
        let get_attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
        let memory_hertz = 1e3 * f64::from(get_attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?);
        let bus_byte_count = f64::from(get_attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?) / 8.0;
        let limits = Limits {
            architecture: 10 * get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessor_count: get_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            max_shared_byte_count: get_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            memory_bandwidth: 2.0 * memory_hertz * bus_byte_count,
        };
        // SAFETY: `device` comes from the driver, and the context stays retained until `drop`.
        unsafe { result::ctx::set_current(result::primary_ctx::retain(device)?) }?;
        let create_stream = || result::stream::create(result::stream::StreamKind::NonBlocking);
        let (stream, copy_stream) = (create_stream()?, create_stream()?);
        Ok(Self { device, stream, copy_stream, name: result::device::get_name(device)?, driver_version, limits })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        Ok(unsafe { result::stream::synchronize(self.stream) }?)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything that uses the stream holds the context, and so is gone. Errors have no receiver here.
        unsafe {
            let _ = result::stream::destroy(self.stream);
            let _ = result::stream::destroy(self.copy_stream);
            let _ = result::primary_ctx::release(self.device);
        }
    }
}
