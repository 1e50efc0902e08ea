//! The config and the weights of a newly initialized model.

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde::Serialize;
use serde_json::json;

use super::config_file::Fields;
use super::layout::Parameter;
use crate::data::tokenizer::Tokenizer;
use crate::formats::json::JsonObject;
use crate::random::{Purpose, RandomKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    Llama,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ModelSize {
    /// 4 layers of width 256
    Small,
    /// 8 layers of width 512
    Current,
    /// 12 layers of width 768
    Medium,
}

/// Returns the `config.json` of a new model for `tokenizer`.
pub fn create_config(architecture: Architecture, size: ModelSize, tokenizer: &Tokenizer) -> Result<JsonObject> {
    let Architecture::Llama = architecture;
    let (hidden_size, layer_count, head_count) = match size {
        ModelSize::Small => (256, 4, 4),
        ModelSize::Current => (512, 8, 4),
        ModelSize::Medium => (768, 12, 6),
    };
    // `num_key_value_heads` and `head_dim` are absent, so that they follow an override of the other sizes.
    Ok(serde_json::from_value(json!({
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": tokenizer.vocabulary.get_size(),
        "hidden_size": hidden_size,
        "intermediate_size": 4 * hidden_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": head_count,
        "hidden_act": "silu",
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": false,
        "initializer_range": 0.02,
        "bos_token_id": tokenizer.get_special_id("bos_token")?,
        "eos_token_id": tokenizer.get_special_id("eos_token")?,
        "pad_token_id": tokenizer.get_special_id("pad_token")?,
    }))?)
}

pub(super) struct Initializer {
    seed: u64,
    standard_deviation: f32,
}

impl Initializer {
    pub fn new(config: &JsonObject, seed: u64) -> Result<Self> {
        let deviation = Fields(config).get_number("initializer_range", None, 0.0..=1e3);
        Ok(Self { seed, standard_deviation: deviation.context("the new model's config")? as f32 })
    }

    /// Matrices are normal, biases 0 and norm weights 1.
    pub fn create_values(&self, Parameter { name, shape, range }: &Parameter) -> Vec<f32> {
        if shape.len() == 1 {
            return vec![f32::from(!name.ends_with(".bias")); range.len()];
        }
        let key = RandomKey::derive(self.seed, Purpose::Initialization, 0, crc32c::crc32c(name.as_bytes()), 0);
        (0..range.len())
            .into_par_iter()
            .map(|index| self.standard_deviation * key.generate_normal(index as u64))
            .collect()
    }
}
