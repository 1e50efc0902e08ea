//! Each job turns the records of a step into a loss and gradients.

pub mod opd;
