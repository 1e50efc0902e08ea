//! The integration tests, in one binary so that the library is linked once.

mod bench;
mod counts;
mod devices;
pub mod emulated;
pub mod fixtures;
mod gradients;
mod sampling;
