//! The architecture zoo and Qwen3.5.

mod architectures;
mod formulas;
mod interoperability;
mod stored;

use serde_json::{Value, json};

use crate::fixtures::{TinyModel, edit_json};
use crate::workspace::Workspace;

/// Returns a tiny model with the options of its type turned on. `name` is a value of `--arch`, a variant or a Qwen3.5 type.
fn create_model(name: &str) -> TinyModel {
    let (model_type, keys) = match name {
        "llama" => ("llama", json!({})),
        "wide_heads" => ("qwen3", json!({"head_dim": 256})),
        "transformer" => ("agron_transformer", json!({"attention_bias": true, "tie_word_embeddings": true})),
        "layer_norm" => ("agron_transformer", json!({"norm_type": "layer", "attention_bias": true, "mlp_bias": true})),
        "hyper" => ("agron_hyper", json!({"hyper_hidden": 16, "hyper_depth": 3})),
        "moe" => ("agron_moe", json!({"moe_intermediate_size": 16, "router_aux_loss_coef": 0.1})),
        "deepmoe" => (
            "zoo_deepmoe",
            json!({
                "num_experts": 3, "moe_intermediate_size": 16, "router_z_loss_coef": 0.05, "router_jitter_noise": 0.1,
                "expert_dropout": 0.1,
            }),
        ),
        "conv" => ("agron_conv", json!({"conv_dropout": 0.1})),
        "mixer" => ("agron_mixer", json!({"channel_mlp_hidden": 48, "mixer_dropout": 0.1})),
        "mamba" => ("mamba", json!({"use_bias": true, "time_step_rank": 3, "intermediate_size": 128})),
        "hybrid" => ("zoo_hybrid", json!({})),
        "mamba2" => ("mamba2", json!({"num_heads": 4, "n_groups": 2, "state_size": 16, "use_bias": true})),
        "retnet" => ("zoo_retnet", json!({})),
        "gla" => ("zoo_gla", json!({})),
        // With a tiny epsilon, the norm of a head's first output is nearly a step, too steep for finite differences.
        "deltanet" => ("zoo_deltanet", json!({"rms_norm_eps": 1e-3})),
        "gru" => ("agron_gru", json!({"rnn_dropout": 0.1})),
        "lstm" => ("agron_lstm", json!({})),
        "xlstm" => ("zoo_xlstm", json!({})),
        "rwkv" => ("rwkv", json!({"attention_hidden_size": 64})),
        _ => (
            name,
            json!({
                "full_attention_interval": 2, "partial_rotary_factor": 0.5, "linear_num_key_heads": 1,
                "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
            }),
        ),
    };
    let Value::Object(keys) = keys else { unreachable!("each literal is an object") };
    keys.into_iter().fold(TinyModel::new(model_type), |model, (key, value)| model.set(&key, value))
}

/// Turns the `qwen3_5_text` model in `model` into the language model of a multimodal one.
fn make_multimodal(workspace: &Workspace) {
    edit_json(&workspace.join("model/config.json"), |config| {
        *config = json!({"model_type": "qwen3_5", "text_config": config.take(), "vision_config": {"depth": 1}});
    });
    workspace.edit_weights("model", |tensors| {
        tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace("model.", "model.language_model."));
    });
}

/// Returns the greatest difference between two lists of logits, or NaN.
fn compute_difference(first: &[f32], second: &[f32]) -> f32 {
    assert!(!first.is_empty() && first.len() == second.len());
    first.iter().zip(second).map(|(first, second)| (first - second).abs()).max_by(f32::total_cmp).unwrap()
}
