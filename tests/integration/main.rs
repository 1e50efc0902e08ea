//! The integration tests, in one binary so that the library is linked once.

mod bench;
pub mod fixtures;
