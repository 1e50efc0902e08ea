//! The integration tests, in one binary so that the library is linked once.

mod bench;
mod counts;
mod demo;
mod devices;
pub mod emulated;
mod evaluation;
pub mod fixtures;
mod generate;
mod gradients;
mod opd;
mod original;
mod resume;
mod run_directory;
mod sampling;
mod validation;
mod workspace;
