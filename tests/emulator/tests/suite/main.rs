//! Tests of the emulator through `scripts/emulate` and the C API, as the product uses it.

mod cublas;
mod driver;
mod faults;
mod harness;
mod instructions;
mod nccl;
mod triton;
