//! Timings of whole training steps and of single kernels, on random weights at real shapes.

pub mod kernels;
pub mod measurement;
pub mod opd;
pub mod rlcd;
pub mod supervised;
pub mod workloads;

use crate::backend::Device;

/// Whether the device is the PTX interpreter in `tests/emulator`, whose times say nothing about a GPU.
pub fn is_emulated(device: &Device) -> bool {
    device.backend().get_info().name.contains("retort emulator")
}
