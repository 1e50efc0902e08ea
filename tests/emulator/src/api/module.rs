//! Modules, functions and kernel launches.

use std::ffi::{CStr, c_char};
use std::slice;
use std::sync::Arc;

use super::{Output, call};
use crate::device::{DEFAULT_SHARED_BYTES, DEVICE};
use crate::driver::{Function, Handle, Operation};
use crate::error::{add_location, ensure};
use crate::execution::Launch;
use crate::ptx::{Module, select_ptx};

const CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

/// `CUlaunchAttribute`.
#[repr(C)]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid_shape: [u32; 3],
    block_shape: [u32; 3],
    dynamic_shared_bytes: u32,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Output<Handle>, image: *const u8) -> u32 {
    call("cuModuleLoadData", |driver| {
        // SAFETY: the caller passes a fatbin or NUL-terminated PTX.
        let text = unsafe { select_ptx(image) }?;
        module.write(driver.modules.insert(Arc::new(Module::new(text)?)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Output<Handle>, module: Handle, name: *const c_char) -> u32 {
    call("cuModuleGetFunction", |driver| {
        // SAFETY: the caller passes a NUL-terminated name.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
        let module = driver.modules.get(module)?.clone();
        ensure!(module.has_kernel(&name), NotFound, "the module has no kernel {name}");
        let mut functions = driver.functions.objects.iter();
        function.write(match functions.find(|(_, other)| other.name == name && Arc::ptr_eq(&other.module, &module)) {
            Some((&handle, _)) => handle,
            None => driver.functions.insert(Function { module, name, max_dynamic_shared_bytes: None, kernel: None }),
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: u32) -> u32 {
    call("cuFuncSetAttribute", |driver| {
        let is_emulated = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        ensure!(is_emulated, NotSupported, "function attribute {attribute} is not emulated");
        let function = driver.functions.get(function)?;
        let (static_bytes, limit) = (function.load_kernel()?.static_shared_bytes, DEVICE.opt_in_shared_bytes);
        ensure!(
            value.saturating_add(static_bytes) <= limit,
            InvalidValue,
            "kernel {}: {value} dynamic and {static_bytes} static bytes of shared memory exceed the limit of {limit}",
            function.name
        );
        function.max_dynamic_shared_bytes = Some(value);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    config: &LaunchConfig,
    function: Handle,
    arguments: *const *const u8,
    extra: *const u8,
) -> u32 {
    call("cuLaunchKernelEx", |driver| {
        ensure!(extra.is_null(), NotSupported, "the `extra` argument is not emulated");
        let mut is_dependent = false;
        for index in 0..config.attribute_count as usize {
            // SAFETY: the caller passes attribute_count attributes. The rest of the value may be uninitialized.
            let (id, value) = unsafe { ((*config.attributes.add(index)).id, (*config.attributes.add(index)).value[0]) };
            let is_emulated = id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            ensure!(is_emulated, NotSupported, "launch attribute {id} is not emulated");
            is_dependent = value != 0;
        }

        let function = driver.functions.get(function)?;
        let kernel = function.load_kernel()?;
        ensure!(kernel.parameters.is_empty() || !arguments.is_null(), InvalidValue, "kernelParams is null");
        let mut parameters = Vec::new();
        for (index, range) in kernel.parameters.iter().enumerate() {
            parameters.resize(range.start, 0);
            // SAFETY: the caller passes one pointer for each parameter, to a value of that parameter's size.
            parameters.extend_from_slice(unsafe { slice::from_raw_parts(*arguments.add(index), range.len()) });
        }

        let default_limit = DEFAULT_SHARED_BYTES.saturating_sub(kernel.static_shared_bytes);
        let LaunchConfig { grid_shape, block_shape, dynamic_shared_bytes, .. } = *config;
        let launch = Launch { kernel, grid_shape, block_shape, dynamic_shared_bytes, parameters, is_dependent };
        launch
            .check_limits(function.max_dynamic_shared_bytes.unwrap_or(default_limit))
            .map_err(|error| add_location(error, &format!("kernel {}", function.name)))?;
        driver.enqueue(config.stream, Operation::Launch(Arc::new(launch)))
    })
}
