//! Where NVIDIA's libraries are found.

use std::path::PathBuf;
use std::{env, fs};

/// Directories outside the library path that may hold cuBLAS or NCCL: our cache, a toolkit, a Python environment.
pub fn list_library_directories(driver_version: i32) -> Vec<PathBuf> {
    let read_path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let mut directories = Vec::new();
    if let Some(cache) = read_path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache"))) {
        // NCCL's file name does not say which CUDA version it needs.
        let nccl = format!("nccl-{}/nvidia/nccl/lib", (driver_version / 1000).min(13));
        directories
            .extend(["cuda-13/nvidia/cu13/lib", "cuda-12/lib", &nccl].map(|path| cache.join("retort").join(path)));
    }
    directories
        .extend(read_path("CUDA_HOME").into_iter().chain(["/usr/local/cuda".into()]).map(|home| home.join("lib64")));
    for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(read_path) {
        let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
        for python in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3")) {
            let packages = python.path().join("site-packages/nvidia");
            directories.extend(["cu13/lib", "cublas/lib", "nccl/lib"].map(|path| packages.join(path)));
        }
        directories.push(prefix.join("lib"));
    }
    directories
}

pub fn format_directories(directories: &[PathBuf]) -> String {
    Vec::from_iter(directories.iter().map(|directory| directory.display().to_string())).join(", ")
}
