//! Text: data files, tokenizers, chat templates, and the token sequences that a job trains on.

pub mod accuracy;
pub mod conversation;
pub mod decisions;
pub mod examples;
#[cfg(feature = "parquet")]
mod parquet;
pub mod pipeline;
mod python_json;
pub mod records;
pub mod template;
pub mod tokenizer;
