//! The decoder family, written once over the backend.

pub mod config;
pub mod layout;
