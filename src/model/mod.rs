//! The decoder family, written once over the backend.

mod attention;
pub mod config;
pub mod decoder;
pub mod layout;
pub mod linear;
mod mlp;
