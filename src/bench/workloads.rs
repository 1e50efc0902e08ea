//! The models and sizes of each workload. Reports include them, so that a peer does the same work.

use clap::ValueEnum;
use serde::Serialize;
use serde_json::{Value, json};

use crate::formats::json::JsonObject;
use crate::jobs::opd::memory::TeacherOffload;
use crate::model::encoder::config::{EncoderConfig, QUESTION_TYPE_COUNT};
use crate::model::initialization::{self, ModelSize};
use crate::random::RandomKey;

pub const OPD_WORKLOAD_NAMES: [&str; 6] = ["opd", "opd-wide", "opd-smol", "opd-qwen", "opd-think", "opd-large"];
pub const RLCD_WORKLOAD_NAMES: [&str; 2] = ["rlcd", "rlcd-long"];

#[derive(Clone, Debug, Serialize)]
pub struct OpdWorkload {
    pub name: String,
    /// As in `config.json`.
    pub student: JsonObject,
    pub teacher: JsonObject,
    pub batch_size: usize,
    /// Rollouts of each prompt.
    pub generation_count: usize,
    pub prompt_length: usize,
    pub completion_length: usize,
    /// The length at which each rollout stops, by prompt and then by generation.
    pub completion_lengths: Vec<usize>,
    pub teacher_offload: TeacherOffload,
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
            "opd-qwen" | "opd-think" => {
                (QWEN3.create_config(28, 1024, 3072, (16, 8)), QWEN3.create_config(28, 2048, 6144, (16, 8)), 8, 256)
            }
            "opd-large" => {
                let mut teacher = QWEN3.create_config(40, 5120, 17408, (40, 8));
                teacher["tie_word_embeddings"] = false.into();
                (QWEN3.create_config(28, 1024, 3072, (16, 8)), teacher, 8, 256)
            }
            _ => return None,
        };
        let (generation_count, completion_length) = if name == "opd-think" { (4, 4096) } else { (1, 256) };
        let mut workload = Self {
            name: name.to_owned(),
            student,
            teacher,
            batch_size,
            prompt_length,
            generation_count,
            completion_length,
            completion_lengths: Vec::new(),
            teacher_offload: TeacherOffload::Auto,
            beta: 0.5,
            learning_rate: 1e-6,
        };
        workload.set_rollout_sizes(batch_size, completion_length);
        Some(workload)
    }

    /// With several generations, the rollouts stop at evenly spread lengths, in a seeded order.
    pub fn set_rollout_sizes(&mut self, batch_size: usize, completion_length: usize) {
        let row_count = batch_size * self.generation_count;
        let get_length = |row: usize| match self.generation_count {
            1 => completion_length,
            _ => (row * completion_length).div_ceil(row_count),
        };
        let mut lengths: Vec<_> = (1..=row_count).map(get_length).collect();
        RandomKey::default().shuffle(&mut lengths);
        (self.batch_size, self.completion_length, self.completion_lengths) = (batch_size, completion_length, lengths);
    }

    /// Sets a key in both models' configs.
    pub fn set_size(&mut self, key: &str, size: usize) {
        for config in [&mut self.student, &mut self.teacher] {
            config.insert(key.to_owned(), size.into());
        }
    }
}

/// Every step has these items, with new random tokens.
#[derive(Clone, Debug, Serialize)]
pub struct SupervisedWorkload {
    pub name: String,
    /// As in `config.json`.
    pub model: JsonObject,
    pub items: Vec<SequenceItem>,
    /// The tokens of each item that are no target. With 1, the items are windows of a corpus.
    pub prompt_length: usize,
    /// If present, each two items are a preference pair, whose reference log-ratio is 0.
    pub dpo_beta: Option<f64>,
    pub learning_rate: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct SequenceItem {
    pub length: usize,
}

/// Each size that is given replaces the workload's.
#[derive(Clone, Copy, Default)]
pub struct BatchSizes {
    pub batch_size: Option<usize>,
    pub prompt_length: Option<usize>,
    pub completion_length: Option<usize>,
}

impl SupervisedWorkload {
    pub fn list_names() -> impl Iterator<Item = String> {
        let zoo_names = list_zoo_configs().map(|(name, _)| name);
        ["pretrain", "sft", "dpo"].into_iter().map(str::to_owned).chain(zoo_names)
    }

    /// Returns `None` unless `name` is in `list_names`.
    pub fn find(name: &str, sizes: BatchSizes) -> Option<Self> {
        let qwen2 = Architecture { model_type: "qwen2", head_dim: 64, ..QWEN3 }.create_config(24, 896, 4864, (14, 2));
        let (model, batch_size, prompt_length) = match name {
            "pretrain" => (qwen2, 16, 1024),
            "sft" | "dpo" => (qwen2, 8, 128),
            _ => (list_zoo_configs().find(|(zoo_name, _)| zoo_name == name)?.1, 8, 512),
        };
        let (batch_size, prompt_length) =
            (sizes.batch_size.unwrap_or(batch_size), sizes.prompt_length.unwrap_or(prompt_length));
        let (lengths, prompt_length) = if matches!(name, "sft" | "dpo") {
            let (max_length, side_count) = (sizes.completion_length.unwrap_or(512), 1 + usize::from(name == "dpo"));
            let get_length = |row: usize| prompt_length + (row * max_length).div_ceil(batch_size);
            ((1..=batch_size).flat_map(|row| vec![get_length(row); side_count]).collect(), prompt_length)
        } else {
            (vec![prompt_length + 1; batch_size], 1)
        };
        let items = lengths.into_iter().map(|length| SequenceItem { length }).collect();
        let (dpo_beta, learning_rate) = if name == "dpo" { (Some(0.1), 1e-6) } else { (None, 1e-4) };
        Some(Self { name: name.to_owned(), model, items, prompt_length, dpo_beta, learning_rate })
    }
}

/// Returns the workload name and the config of each architecture at its default sizes.
fn list_zoo_configs() -> impl Iterator<Item = (String, JsonObject)> {
    initialization::Architecture::value_variants().iter().filter_map(|&architecture| {
        let config = initialization::create_sized_config(architecture, ModelSize::Small, 16384).ok()?;
        Some((format!("zoo-{}", architecture.to_possible_value()?.get_name()), config))
    })
}

/// For each question type.
const OPTION_COUNTS: [usize; QUESTION_TYPE_COUNT] = [4, 5, 2];

/// Every step has these items, with new random tokens.
#[derive(Clone, Debug, Serialize)]
pub struct RlcdWorkload {
    pub name: String,
    pub model: EncoderConfig,
    pub items: Vec<WorkloadItem>,
    pub dropout: f32,
    pub learning_rate: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct WorkloadItem {
    pub length: usize,
    pub marker_positions: Vec<u32>,
    pub question_type: usize,
    pub target: Vec<f32>,
}

impl RlcdWorkload {
    /// Returns `None` unless `name` is in `RLCD_WORKLOAD_NAMES`. Each size that is given replaces the workload's.
    pub fn find(
        name: &str,
        layer_count: Option<usize>,
        vocab_size: Option<usize>,
        record_count: Option<usize>,
    ) -> Option<Self> {
        // ModernBERT-base and mmBERT-base.
        let (default_vocab_size, local_rope_theta, min_length, max_length) = match name {
            "rlcd" => (50368, 1e4, 30, 130),
            "rlcd-long" => (256_000, 1.6e5, 100, 1024),
            _ => return None,
        };
        let (layer_count, item_count) = (layer_count.unwrap_or(22), QUESTION_TYPE_COUNT * record_count.unwrap_or(16));
        let model = EncoderConfig {
            vocab_size: vocab_size.unwrap_or(default_vocab_size),
            hidden_size: 768,
            layer_count,
            head_count: 12,
            intermediate_size: 1152,
            norm_epsilon: 1e-5,
            pad_token_id: Some(0),
            is_layer_global: (0..layer_count).map(|index| index % 3 == 0).collect(),
            window_radius: 64,
            global_rope_theta: 1.6e5,
            local_rope_theta,
            head_layer_count: 2,
            action_count: 2,
        };
        let mut lengths: Vec<_> =
            (0..item_count).map(|index| min_length + index * (max_length - min_length) / (item_count - 1)).collect();
        RandomKey::default().shuffle(&mut lengths);
        let items = lengths.into_iter().enumerate().map(|(index, length)| {
            let (record, question_type) = (index / QUESTION_TYPE_COUNT, index % QUESTION_TYPE_COUNT);
            let options = 0..OPTION_COUNTS[question_type];
            WorkloadItem {
                length,
                marker_positions: options.clone().map(|option| 8 + 3 * option as u32).collect(),
                question_type,
                target: options.clone().map(|option| f32::from(option == record % options.end)).collect(),
            }
        });
        Some(Self { name: name.to_owned(), model, items: items.collect(), dropout: 0.1, learning_rate: 1e-5 })
    }

    /// Keeps heads of 64 and the MLP's proportion.
    pub fn set_hidden_size(&mut self, size: usize) {
        let model = &mut self.model;
        model.intermediate_size = model.intermediate_size * size / model.hidden_size;
        (model.hidden_size, model.head_count) = (size, size / 64);
    }

    pub fn count_tokens(&self) -> usize {
        self.items.iter().map(|item| item.length).sum()
    }
}
