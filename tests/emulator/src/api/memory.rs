//! Allocation, copies and fills.

use std::slice;

use super::{Output, call};
use crate::device::DEVICE;
use crate::driver::{Driver, Handle, Location, Operation};
use crate::error::{Result, error};
use crate::memory::Buffer;

/// CUDA documents that uploads up to this size return at once; a larger one from pageable memory may synchronize.
const MAX_STAGED_BYTES: usize = 64 << 10;

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free_bytes: Output<u64>, total_bytes: Output<u64>) -> u32 {
    call("cuMemGetInfo", |driver| {
        free_bytes.write(DEVICE.memory_bytes - driver.memory.live_bytes);
        total_bytes.write(DEVICE.memory_bytes);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Output<u64>, byte_count: u64) -> u32 {
    call("cuMemAlloc", |driver| {
        driver.forbid_any_capture()?;
        address.write(driver.memory.allocate(byte_count)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> u32 {
    call("cuMemFree", |driver| {
        driver.forbid_any_capture()?;
        driver.synchronize_all_streams()?;
        driver.memory.free(address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(pointer: Output<*mut u8>, byte_count: usize, _flags: u32) -> u32 {
    call("cuMemHostAlloc", |driver| {
        driver.forbid_any_capture()?;
        let buffer = Buffer::new(byte_count)?;
        pointer.write(buffer.pointer);
        driver.pinned_buffers.push(buffer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(pointer: *mut u8) -> u32 {
    call("cuMemFreeHost", |driver| {
        driver.forbid_any_capture()?;
        driver.synchronize_all_streams()?;
        let index = driver.pinned_buffers.iter().position(|buffer| buffer.pointer == pointer);
        let index = index.ok_or_else(|| error!(InvalidValue, "{pointer:?} is not a pinned allocation"))?;
        driver.pinned_buffers.swap_remove(index);
        Ok(())
    })
}

/// Whether the host range is in pinned memory. It must not extend past the pinned allocation that it starts in.
fn is_pinned(driver: &Driver, pointer: *const u8, byte_count: usize) -> Result<bool> {
    match driver.pinned_buffers.iter().find(|buffer| buffer.contains(pointer)) {
        Some(buffer) if !buffer.contains(pointer.wrapping_add(byte_count - 1)) => {
            Err(error!(InvalidValue, "{byte_count} bytes at {pointer:?} are outside the pinned allocation"))
        }
        buffer => Ok(buffer.is_some()),
    }
}

/// Defers a copy unless it involves pageable memory.
fn submit_copy(name: &str, destination: Location, source: Location, byte_count: usize, stream: Handle) -> u32 {
    call(name, |driver| {
        if byte_count == 0 {
            return Ok(());
        }
        driver.translate(destination, byte_count)?;
        let source_pointer = driver.translate(source, byte_count)?;
        match (destination, source) {
            (Location::Host(host), _) | (_, Location::Host(host)) if !is_pinned(driver, host as _, byte_count)? => {
                driver.forbid_capture_of(stream)?;
                if let Location::Device(address) = destination
                    && byte_count <= MAX_STAGED_BYTES
                {
                    // SAFETY: the caller passes byte_count readable bytes.
                    let bytes = unsafe { slice::from_raw_parts(source_pointer, byte_count) }.to_vec();
                    return driver.enqueue(stream, Operation::StagedUpload { address, bytes });
                }
                driver.synchronize_stream(stream)?;
                driver.copy(destination, source, byte_count)
            }
            _ => driver.enqueue(stream, Operation::Copy { destination, source, byte_count }),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(destination: u64, source: usize, byte_count: usize, stream: Handle) -> u32 {
    submit_copy("cuMemcpyHtoDAsync", Location::Device(destination), Location::Host(source), byte_count, stream)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(destination: usize, source: u64, byte_count: usize, stream: Handle) -> u32 {
    submit_copy("cuMemcpyDtoHAsync", Location::Host(destination), Location::Device(source), byte_count, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(address: u64, value: u8, byte_count: usize, stream: Handle) -> u32 {
    call("cuMemsetD8Async", |driver| {
        if byte_count == 0 {
            return Ok(());
        }
        driver.translate(Location::Device(address), byte_count)?;
        driver.enqueue(stream, Operation::Fill { address, value, byte_count })
    })
}
