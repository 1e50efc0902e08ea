//! The architecture zoo. Every model is one `Network` of residual branches, and a file in `architectures/` names them.

mod architectures;
mod builder;
mod definition;
mod layers;
mod network;
mod pass;

pub use self::architectures::{Architecture, explain_rejection};
pub use self::definition::Definition;
pub use self::network::{Network, NetworkActivations};
pub use self::pass::Mode;
