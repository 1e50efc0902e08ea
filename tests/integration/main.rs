//! The integration tests, in one binary so that the library is linked once.

pub mod fixtures;
