//! The ModernBERT encoder with Laya's decision head.

pub mod config;
