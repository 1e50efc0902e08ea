//! Initialization, the device, the primary context and error names.

use std::ffi::c_char;
use std::fs;

use super::{CURRENT_CONTEXT, DRIVER, Output, call, call_without_context};
use crate::device::DEVICE;
use crate::driver::{Driver, Handle};
use crate::error::{Code, describe_code, ensure};

unsafe extern "C" {
    safe fn atexit(callback: extern "C" fn()) -> i32;
}

extern "C" fn write_report() {
    if let (Some(path), Ok(driver)) = (&DEVICE.report_path, DRIVER.lock())
        && let Some(driver) = driver.as_ref()
        && let Err(error) = fs::write(path, driver.report.format_json(&driver.memory))
    {
        eprintln!("retort emulator: cannot write the report to {}: {error}", path.display());
    }
}

/// Runs a query of the device with index `ordinal`.
fn query_device<T>(
    name: &str,
    output: Output<T>,
    ordinal: i32,
    query: impl FnOnce() -> crate::error::Result<T>,
) -> u32 {
    call_without_context(name, |_| {
        let count = DEVICE.gpu_count;
        ensure!(
            (0..count).contains(&ordinal),
            InvalidDevice,
            "device {ordinal} does not exist: the device count is {count}"
        );
        output.write(query()?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> u32 {
    DRIVER.lock().expect("a panic in a C function aborts").get_or_insert_with(|| {
        atexit(write_report);
        Driver::new()
    });
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Output<u32>) -> u32 {
    version.write(DEVICE.driver_version);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: u32, name: Output<*const c_char>) -> u32 {
    describe_code(code).map(|texts| name.write(texts.0.as_ptr())).map_or(Code::InvalidValue as u32, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, description: Output<*const c_char>) -> u32 {
    describe_code(code).map(|texts| description.write(texts.1.as_ptr())).map_or(Code::InvalidValue as u32, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Output<i32>) -> u32 {
    query_device("cuDeviceGetCount", count, 0, || Ok(DEVICE.gpu_count))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Output<i32>, ordinal: i32) -> u32 {
    query_device("cuDeviceGet", device, ordinal, || Ok(ordinal))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: Output<[u8; 16]>, capacity: i32, device: i32) -> u32 {
    query_device("cuDeviceGetName", name, device, || {
        ensure!(capacity >= 16, InvalidValue, "the name needs 16 bytes, the buffer has {capacity}");
        Ok(*b"retort emulator\0")
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Output<u32>, attribute: u32, device: i32) -> u32 {
    query_device("cuDeviceGetAttribute", value, device, || DEVICE.get_attribute(attribute))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(byte_count: Output<u64>, device: i32) -> u32 {
    query_device("cuDeviceTotalMem", byte_count, device, || Ok(DEVICE.memory_bytes))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Output<Handle>, device: i32) -> u32 {
    query_device("cuDevicePrimaryCtxRetain", context, device, || Ok(device as Handle + 1))
}

/// The context lives until the process exits, so that the report covers all of it.
#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(_device: i32) -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Output<Handle>) -> u32 {
    context.write(CURRENT_CONTEXT.get());
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> u32 {
    CURRENT_CONTEXT.set(context);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> u32 {
    call("cuCtxSynchronize", |driver| {
        let streams: Vec<Handle> = driver.streams.objects.keys().copied().collect();
        streams.into_iter().try_for_each(|stream| driver.synchronize_stream(stream))
    })
}
