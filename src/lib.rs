//! Trains small language models on hand-written CUDA kernels, with a CPU backend as the reference.

pub mod backend;
pub mod bench;
pub mod cli;
pub mod console;
pub mod data;
pub mod formats;
pub mod jobs;
pub mod model;
pub mod random;
pub mod rollout;
pub mod train;
pub mod verify;
