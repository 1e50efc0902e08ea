//! On-policy distillation.

pub mod distiller;
