//! An emulated CUDA driver, cuBLAS and NCCL that interpret PTX on the CPU. See `docs/emulator.md`.
//!
//! `api` exports the C functions and `driver` queues their work. `ptx` turns a module into kernels, with one closure
//! from `instructions` for each statement, and `execution` runs them.

// A lane index addresses several arrays at once, and plain index loops are what LLVM vectorizes best.
#![allow(clippy::needless_range_loop)]

mod api;
mod collective;
mod device;
mod driver;
mod error;
mod execution;
mod instructions;
mod matrix_product;
mod memory;
mod ptx;
mod report;
