//! From a module image to executable kernels: select the PTX, index it, parse one kernel and decode its statements.

mod decoder;
mod image;
mod layout;
mod module;
mod parser;

pub use decoder::{Decoder, Kernel, Type};
pub use image::select_ptx;
pub use module::Module;
pub use parser::Operand;
