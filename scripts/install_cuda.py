"""Print the path of an nvcc that suits the NVIDIA driver, after installing nvcc and cuBLAS if they are missing."""

import argparse
import asyncio
import ctypes
import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

# Versions are numbered as by the driver: 1000 * major + 10 * minor.
MINIMUM_VERSION = 12000
# Driver 580, the first of CUDA 13, rejects the PTX of later toolkits.
DEFAULT_VERSION = 13000
CUDA_13_WHEELS = ["nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-runtime", "nvidia-cuda-cccl"]
NCCL_NAME = "libnccl.so.2"
# The directory that holds bin/ and lib/, inside CACHE/cuda-MAJOR.
TOOLKIT_SUBDIRECTORIES = {12: ".", 13: "nvidia/cu13"}


def get_driver_version() -> int | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return version.value if driver.cuDriverGetVersion(ctypes.byref(version)) == 0 else None


def has_system_library(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def find_system_nvcc(maximum_version: int) -> Path | None:
    for name in ["nvcc", f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"]:
        if path := shutil.which(name):
            output = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
            release = re.search(r"release (\d+)\.(\d+)", output)
            if release and MINIMUM_VERSION <= 1000 * int(release[1]) + 10 * int(release[2]) <= maximum_version:
                return Path(path)
    return None


def install_wheels(directory: Path, requirements: list[str]) -> None:
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:", "--target", str(directory)]
    environment = os.environ | {"PIP_ROOT_USER_ACTION": "ignore", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    if subprocess.run(command + requirements, stdout=sys.stderr, env=environment, check=False).returncode != 0:
        sys.exit(f"error: {sys.executable} -m pip cannot install {' '.join(requirements)}; see its output above")


def install_cuda_13(directory: Path, needs_cublas: bool) -> None:
    install_wheels(directory, [f"{name}==13.0.*" for name in CUDA_13_WHEELS + ["nvidia-cublas"] * needs_cublas])


def install_cuda_12(directory: Path, needs_cublas: bool) -> None:
    """The CUDA 12 wheels have no nvcc, so take conda-forge's through py-rattler, conda's installer as a library."""
    installer_directory = directory.with_name("installer")
    install_wheels(installer_directory, ["py-rattler==0.28.*"])
    sys.path.insert(0, str(installer_directory))
    import rattler

    async def install_packages() -> None:
        specs = ["cuda-version=12.4", "cuda-nvcc-impl"] + ["libcublas"] * needs_cublas
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, directory, cache_dir=directory.with_name("packages"), show_progress=False)

    try:
        asyncio.run(install_packages())
    except Exception as error:  # rattler's errors have no common base class
        sys.exit(f"error: cannot install CUDA 12 from conda-forge: {error}")


def install_directory(target: Path, files: list[Path], description: str, install: Callable[[Path], None]) -> None:
    """Replace `target` unless it has all of `files`. It appears only when complete."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with (target.parent / "cuda.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if all(file.exists() for file in files):
            return
        print(f"installing {description} into {target}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix="partial-") as staging:
            install(Path(staging, "new"))
            if target.exists():
                target.rename(Path(staging, "old"))
            Path(staging, "new").rename(target)


def install_toolkit(cache_directory: Path, major: int, needs_cublas: bool) -> Path:
    """Return the cached nvcc."""
    target = cache_directory / f"cuda-{major}"
    toolkit = target / TOOLKIT_SUBDIRECTORIES[major]
    files = [toolkit / "bin/nvcc"] + [toolkit / f"lib/libcublas.so.{major}"] * needs_cublas
    install = install_cuda_13 if major == 13 else install_cuda_12
    description = f"nvcc {major}{' and cuBLAS' * needs_cublas}"
    install_directory(target, files, description, lambda directory: install(directory, needs_cublas))
    return files[0]


def install_nccl(cache_directory: Path, major: int) -> None:
    target, requirement = cache_directory / f"nccl-{major}", f"nvidia-nccl-cu{major}==2.32.*"
    files = [target / "nvidia/nccl/lib" / NCCL_NAME]
    install_directory(target, files, "NCCL", lambda directory: install_wheels(directory, [requirement]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--major", type=int, choices=[12, 13], help="use this cached toolkit, whatever the driver")
    parser.add_argument("--nccl", action="store_true", help="only install NCCL, if there is a driver and none is found")
    options = parser.parse_args()
    if not options.nccl and not shutil.which("g++"):
        sys.exit("error: nvcc needs g++, which is not installed; install your distribution's g++ package")
    if options.major:
        print(install_toolkit(options.cache_directory, options.major, needs_cublas=False))
        return
    driver_version = get_driver_version()
    supported_version = driver_version or DEFAULT_VERSION
    if supported_version < MINIMUM_VERSION:
        sys.exit("error: the NVIDIA driver does not support CUDA 12; install driver 525 or later")
    major = 13 if supported_version >= DEFAULT_VERSION else 12
    if options.nccl:
        if driver_version and not has_system_library(NCCL_NAME):
            install_nccl(options.cache_directory, major)
        return
    needs_cublas = driver_version is not None and not has_system_library(f"libcublas.so.{major}")
    system_nvcc = None if needs_cublas else find_system_nvcc(supported_version)
    print(system_nvcc or install_toolkit(options.cache_directory, major, needs_cublas))


if __name__ == "__main__":
    main()
