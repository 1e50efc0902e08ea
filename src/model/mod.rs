//! The decoder family, the architecture zoo and the decision encoder, written once over the backend.

pub mod adaptation;
pub mod adapter;
mod adapter_config;
mod attention;
pub mod batch;
pub mod config;
pub mod config_file;
pub mod decoder;
mod dropout;
pub mod encoder;
mod export;
pub mod head;
mod inferred_config;
pub mod initialization;
mod khaosz;
pub mod layout;
pub mod linear;
mod low_rank;
mod mlp;
mod offload;
pub mod parameters;
mod residual;
mod rope_scaling;
pub mod stored;
pub mod zoo;
