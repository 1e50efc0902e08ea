//! The configs and files of zoo models.

use retort::model::config_file::parse_config;
use serde_json::{Value, json};

use super::{create_model, make_multimodal};
use crate::fixtures::*;
use crate::supervised::{PRETRAIN, SFT, create_workspace, read_metric, train};

#[test]
fn encoder_decoders_and_faulty_types_are_rejected_with_the_reason() {
    let workspace = &create_workspace(TinyModel::new("llama"));
    for name in ["encdec", "bart", "t5"] {
        let arguments = format!("{PRETRAIN} --out run --tokenizer model --arch {name}");
        expect_failure(&mut create_command(workspace, &arguments), &[name, "cannot take a training step"]);
    }
    let faulty_types = ["mamba", "hybrid", "mamba2", "rwkv", "deepmoe", "deltanet", "retnet", "gla", "xlstm"];
    let reasons = faulty_types
        .map(|name| (name, format!("incorrect formula; train the corrected form with pretrain --arch {name}")));
    for (name, reason) in reasons.into_iter().chain([("t5", "cannot take a training step".to_owned())]) {
        edit_json(&workspace.join("model/config.json"), |config| config["model_type"] = format!("agron_{name}").into());
        expect_failure(&mut create_command(workspace, &format!("{PRETRAIN} --out run --model model")), &[&reason]);
    }
    assert!(!workspace.join("run").exists());
}

#[test]
fn invalid_configs_are_rejected_by_key() {
    for (name, key, value) in [
        ("transformer", "norm_type", json!("batch")),
        ("moe", "num_experts_per_tok", json!(5)),
        ("moe", "mlp_bias", json!(true)),
        ("conv", "conv_dropout", json!(1)),
        ("mixer", "token_kernel", json!(0)),
        ("mamba", "time_step_rank", json!("large")),
        ("mamba", "hidden_act", json!("gelu")),
        ("hybrid", "ssm_ratio", json!(2)),
        ("mamba2", "num_heads", json!(3)),
        ("mamba2", "n_groups", json!(3)),
        ("mamba2", "time_step_limit", json!([1, 0])),
        ("gla", "num_attention_heads", json!(3)),
        ("qwen3_5_text", "layer_types", json!(["full_attention"])),
        ("qwen3_5_text", "layer_types", json!(["full_attention", "sliding_attention"])),
        ("qwen3_5_text", "linear_num_key_heads", json!(3)),
        ("qwen3_5_text", "partial_rotary_factor", json!(0.1)),
        ("qwen3_5_text", "quantization_config", json!({})),
    ] {
        let error = parse_config(&create_model(name).set(key, value).config).unwrap_err();
        assert!(format!("{error:#}").contains(key), "{name}, {key}: {error:#}");
    }
}

#[test]
fn only_a_transformer_with_rms_norms_is_the_fused_decoder() {
    for (name, is_fused) in [("transformer", true), ("layer_norm", false)] {
        assert_eq!(parse_config(&create_model(name).config).unwrap().network.is_none(), is_fused);
    }
}

#[test]
fn the_mamba_layers_of_a_hybrid_round_ties_to_even() {
    for (layer_count, ratio, expected) in
        [(5, 0.5, vec![0, 2]), (6, 0.66, vec![0, 2, 3, 4]), (4, 0.0, vec![]), (2, 1.0, vec![0, 1])]
    {
        let model = create_model("hybrid").set("num_hidden_layers", layer_count).set("ssm_ratio", ratio);
        let network = parse_config(&model.config).unwrap().network.unwrap();
        let is_mamba =
            |index: &usize| network.adaptable_names.contains(&format!("layers.{index}.mixer.in_proj.weight"));
        assert_eq!(Vec::from_iter((0..layer_count).filter(is_mamba)), expected);
    }
}

#[test]
fn a_bare_infinity_in_a_config_is_read() {
    let workspace = &create_workspace(
        create_model("mamba2").set("time_step_limit", json!([0.0, 12345])).set("note", "\\\"Infinity\\"),
    );
    let path = workspace.join("model/config.json");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("12345", "Infinity")).unwrap();
    let config = open_model(&workspace.join("model")).unwrap().config_json;
    assert_eq!(
        [&config["time_step_limit"][1], &config["note"]],
        [&json!({"__float__": "Infinity"}), &json!("\\\"Infinity\\")]
    );
}

#[test]
fn a_multimodal_model_keeps_its_unused_tensors() {
    let workspace = &create_workspace(create_model("qwen3_5_text"));
    make_multimodal(workspace);
    let unused = [("model.visual.patch_embed.proj.weight", vec![2, 3, 1, 2, 2]), ("mtp.fc.weight", vec![4, 6])].map(
        |(name, shape)| NamedTensor {
            name: name.to_owned(),
            shape,
            values: (0..24u8).map(|index| f32::from(index) / 7.0).collect(),
        },
    );
    workspace.edit_weights("model", |tensors| tensors.extend(unused.clone()));
    train(workspace, SFT, "run", "--max-steps 1 --lr 1e-2 --warmup-steps 0 --set rms_norm_eps=1e-4");
    let (initial, trained) = (workspace.read_weights("model"), workspace.read_weights("run/final"));
    assert_eq!(initial.len(), trained.len());
    for (initial, trained) in initial.iter().zip(&trained) {
        assert_eq!((&initial.name, initial == trained), (&trained.name, unused.contains(initial)));
    }
    let config: Value = read_json(&workspace.join("run/final/config.json"));
    assert_eq!([&config["text_config"]["rms_norm_eps"], &config["vision_config"]["depth"]], [&json!(1e-4), &json!(1)]);
}

#[test]
fn pretraining_reads_the_eos_id_of_the_text_config() {
    let workspace = &create_workspace(create_model("qwen3_5_text").set("eos_token_id", 7));
    let compute_loss = |flags: &str| {
        train(workspace, PRETRAIN, "run", &format!("--max-steps 1 --overwrite {flags}"));
        read_metric(workspace, "run", "loss")
    };
    let expected = ["", "--set eos_token_id=9"].map(compute_loss);
    make_multimodal(workspace);
    assert!(expected[0] != expected[1] && ["", "--set eos_token_id=9"].map(compute_loss) == expected);
}

#[test]
fn a_multimodal_model_reads_adapters_with_either_prefix() {
    let workspace = &create_workspace(create_model("qwen3_5_text"));
    make_multimodal(workspace);
    train(workspace, SFT, "run", "--lora-rank 2 --max-steps 1 --lr 1e-2");
    let merge = || {
        let arguments = "export --model model --adapter run/final --format merged --out merged --overwrite";
        expect_success(&mut create_command(workspace, arguments));
        workspace.read_weights("merged")
    };
    let (expected, path) = (merge(), workspace.join("run/final/adapter_model.safetensors"));
    let mut tensors = read_tensors(&path);
    assert!(tensors.iter().all(|tensor| tensor.name.starts_with("base_model.model.model.layers.")));
    tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace(".layers.", ".language_model.layers."));
    write_safetensors(&path, &tensors);
    assert!(merge() == expected && expected != workspace.read_weights("model"));
}
