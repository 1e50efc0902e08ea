//! Each job turns the records of a step into a loss and gradients.

pub mod generate;
mod held_out;
pub mod opd;
mod passes;
pub mod rlcd;
pub mod sampling;
pub mod supervised;
