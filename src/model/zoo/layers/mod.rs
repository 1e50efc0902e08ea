//! The layers that several architectures share.

mod attention;
mod convolution;
mod matrix_state;
mod mlp;
mod norm;
mod recurrence;

pub use self::attention::{Attention, AttentionHeads};
pub use self::convolution::CausalConvolution;
pub use self::matrix_state::{MatrixState, ScanRows};
pub use self::mlp::GatedMlp;
pub use self::norm::{HeadNorm, Modulation, Norm, NormStyle, NormedOutput, add_one};
pub use self::recurrence::RecurrentCell;
