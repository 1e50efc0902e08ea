//! The models and sizes of each workload. Reports include them, so that a peer does the same work.

use serde::Serialize;
use serde_json::{Value, json};

use crate::formats::json::JsonObject;

pub const OPD_WORKLOAD_NAMES: [&str; 4] = ["opd", "opd-wide", "opd-smol", "opd-qwen"];

#[derive(Clone, Debug, Serialize)]
pub struct OpdWorkload {
    pub name: String,
    /// As in `config.json`.
    pub student: JsonObject,
    pub teacher: JsonObject,
    pub batch_size: usize,
    pub prompt_length: usize,
    /// Every rollout runs to this length.
    pub completion_length: usize,
    pub beta: f32,
    pub learning_rate: f64,
}

struct Architecture {
    model_type: &'static str,
    vocab_size: usize,
    head_dim: usize,
    rope_theta: f64,
    norm_epsilon: f64,
}

const MINIMIND: Architecture =
    Architecture { model_type: "qwen3", vocab_size: 6400, head_dim: 96, rope_theta: 1e6, norm_epsilon: 1e-6 };
const SMOLLM2: Architecture =
    Architecture { model_type: "llama", vocab_size: 49152, head_dim: 64, rope_theta: 1e5, norm_epsilon: 1e-5 };
const QWEN3: Architecture = Architecture { vocab_size: 151936, head_dim: 128, ..MINIMIND };

impl Architecture {
    fn create_config(
        &self,
        layer_count: usize,
        hidden_size: usize,
        intermediate_size: usize,
        (head_count, kv_head_count): (usize, usize),
    ) -> JsonObject {
        create_object(json!({
            "model_type": self.model_type,
            "vocab_size": self.vocab_size,
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size,
            "num_hidden_layers": layer_count,
            "num_attention_heads": head_count,
            "num_key_value_heads": kv_head_count,
            "head_dim": self.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": self.norm_epsilon,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
            "tie_word_embeddings": true,
        }))
    }
}

fn create_object(value: Value) -> JsonObject {
    let Value::Object(object) = value else { unreachable!("expected an object literal") };
    object
}

impl OpdWorkload {
    /// Returns `None` unless `name` is in `OPD_WORKLOAD_NAMES`.
    pub fn find(name: &str) -> Option<Self> {
        let (student, teacher, batch_size, prompt_length) = match name {
            "opd" | "opd-wide" => {
                let student = MINIMIND.create_config(8, 768, 2432, (8, 4));
                let mut teacher = student.clone();
                teacher.extend(create_object(json!({
                    "model_type": "qwen3_moe",
                    "num_experts": 4,
                    "num_experts_per_tok": 1,
                    "moe_intermediate_size": 2432,
                    "norm_topk_prob": true,
                })));
                (student, teacher, if name == "opd" { 2 } else { 64 }, 205)
            }
            "opd-smol" => {
                (SMOLLM2.create_config(30, 576, 1536, (9, 3)), SMOLLM2.create_config(32, 960, 2560, (15, 5)), 8, 128)
            }
            "opd-qwen" => {
                (QWEN3.create_config(28, 1024, 3072, (16, 8)), QWEN3.create_config(28, 2048, 6144, (16, 8)), 8, 256)
            }
            _ => return None,
        };
        Some(Self {
            name: name.to_owned(),
            student,
            teacher,
            batch_size,
            prompt_length,
            completion_length: 256,
            beta: 0.5,
            learning_rate: 1e-6,
        })
    }

    /// Sets a key in both models' configs.
    pub fn set_size(&mut self, key: &str, size: usize) {
        for config in [&mut self.student, &mut self.teacher] {
            config.insert(key.to_owned(), size.into());
        }
    }
}
