//! The emulated GPU: its limits, and the settings that `scripts/emulate` passes in the environment.

use std::env;
use std::path::PathBuf;
use std::sync::LazyLock;

use crate::error::{Result, bail};

pub const MAX_THREADS_PER_BLOCK: u32 = 1024;
pub const MAX_BLOCK_SHAPE: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID_SHAPE: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// Shared memory per block without `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
pub const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

pub static DEVICE: LazyLock<Device> = LazyLock::new(Device::from_environment);

pub struct Device {
    /// The compute capability times ten.
    pub architecture: u32,
    pub driver_version: u32,
    pub memory_bytes: u64,
    pub opt_in_shared_bytes: u32,
    pub report_path: Option<PathBuf>,
    pub gpu_count: i32,
    /// The index of the collective that never ends, and gives the communicator an asynchronous error.
    pub network_failure_index: Option<u64>,
    sm_count: u32,
    memory_clock_khz: u32,
    memory_bus_bits: u32,
}

fn read_setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be an integer, got {text:?}")))
}

impl Device {
    fn from_environment() -> Self {
        let architecture = read_setting("RETORT_EMULATOR_SM").unwrap_or(90) as u32;
        let [sm_count, opt_in_shared_kib, memory_gib, memory_clock_mhz, memory_bus_bits]: [u32; 5] = match architecture
        {
            75 => [40, 64, 15, 5001, 256],    // T4
            80 => [108, 163, 40, 1215, 5120], // A100
            86 => [82, 99, 24, 9751, 384],    // RTX 3090
            90 => [132, 227, 80, 2619, 5120], // H100 SXM
            120 => [170, 99, 32, 14001, 512], // RTX 5090
            _ => panic!("RETORT_EMULATOR_SM must be 75, 80, 86, 90 or 120, got {architecture}"),
        };
        Self {
            architecture,
            driver_version: read_setting("RETORT_EMULATOR_DRIVER_VERSION").unwrap_or(13000) as u32,
            memory_bytes: read_setting("RETORT_EMULATOR_MEMORY").unwrap_or(u64::from(memory_gib) << 30),
            opt_in_shared_bytes: opt_in_shared_kib << 10,
            report_path: env::var_os("RETORT_EMULATOR_REPORT").map(PathBuf::from),
            gpu_count: read_setting("RETORT_EMULATOR_GPU_COUNT").unwrap_or(1) as i32,
            network_failure_index: read_setting("RETORT_EMULATOR_NETWORK_FAILURE"),
            sm_count,
            memory_clock_khz: memory_clock_mhz * 1000,
            memory_bus_bits,
        }
    }

    /// The value of a `CUdevice_attribute`.
    pub fn get_attribute(&self, attribute: u32) -> Result<u32> {
        Ok(match attribute {
            16 => self.sm_count,
            36 => self.memory_clock_khz,
            37 => self.memory_bus_bits,
            75 => self.architecture / 10,
            76 => self.architecture % 10,
            97 => self.opt_in_shared_bytes,
            115 => 0, // CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
            _ => bail!(NotSupported, "device attribute {attribute} is not emulated"),
        })
    }
}
