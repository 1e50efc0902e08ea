//! Model directories: what is loaded, initialized and saved.

use std::fs;

use super::*;
use crate::workspace::assert_close;

fn list_changed_tensors(workspace: &Workspace, model: &str) -> Vec<String> {
    let pairs = workspace.read_weights("laya").into_iter().zip(workspace.read_weights(model));
    pairs.filter(|(initial, trained)| initial != trained).map(|(initial, _)| initial.name).collect()
}

#[test]
fn saved_models_are_laya_directories_with_their_own_calibration() {
    let workspace = create_workspace(4);
    edit_json(&workspace.join("laya/rl_agent_config.json"), |config| {
        config["training"] = json!({"abstention_thresholds": {"noul:2": 0.9}, "epochs": 4});
    });
    train_model(&workspace, "run", "--gold gold.jsonl --chars 100 --max-steps 2 --eval-every 1");
    let list_shapes = |model: &str| {
        Vec::from_iter(workspace.read_weights(model).into_iter().map(|tensor| (tensor.name, tensor.shape)))
    };
    for model in ["run/final", "run/best", "run/step-2"] {
        assert_eq!(list_shapes(model), list_shapes("laya"));
        assert!(workspace.read_tree(&format!("{model}/tokenizer")) == workspace.read_tree("laya/tokenizer"));
        assert_eq!(read_json(&workspace.join(model).join("questions.json")), create_questions());
        let config = read_config(&workspace, model);
        let values =
            ["max_len", "fine_tuned", "model_name", "temperature_by_options", "training"].map(|key| &config[key]);
        assert_eq!(json!(values), json!([100, true, "kept", {}, {"epochs": 4}]));
        assert!(!parse_numbers(&config["temperature"]).contains(&2.0));
        assert_eq!(collect_rows(&workspace, &format!("predict --model {model} --data gold.jsonl")).len(), 12);
    }
}

#[test]
fn frozen_layers_and_the_act_head_keep_their_bits_and_all_others_train() {
    let workspace = create_workspace(4);
    train_model(&workspace, "run", "--freeze 1");
    let fixed_prefixes = ["encoder.embeddings.", "encoder.layers.0.", "act_head.", "temperature"];
    let mut expected: Vec<_> = workspace.read_weights("laya").into_iter().map(|tensor| tensor.name).collect();
    expected.retain(|name| !fixed_prefixes.iter().any(|prefix| name.starts_with(prefix)));
    assert_eq!(list_changed_tensors(&workspace, "run/final"), expected);
    train_model(&workspace, "encoder", "--head-lr 0");
    let changed = list_changed_tensors(&workspace, "encoder/final");
    assert!(!changed.is_empty() && changed.iter().all(|name| name.starts_with("encoder.")), "{changed:?}");
}

#[test]
fn a_bare_encoder_gets_a_head_that_is_initialized_as_in_pytorch() {
    let workspace = create_workspace(4);
    write_encoder(&workspace.join("bare"), true);
    expect_failure(
        &mut create_cpu_command(&workspace, "predict --model bare --data data.jsonl"),
        &["no decision head"],
    );
    train_model(&workspace, "run", "--model bare --lr 0");
    let (tensors, expected_tensors) = (workspace.read_weights("run/final"), workspace.read_weights("laya"));
    assert_eq!(tensors.len(), expected_tensors.len());
    for (tensor, expected) in tensors.iter().zip(&expected_tensors) {
        let (name, values) = (tensor.name.as_str(), &tensor.values);
        let bound = match name {
            _ if name.starts_with("encoder.") => {
                assert!(tensor == expected, "{name}");
                continue;
            }
            _ if name.contains(".norm") || name.starts_with("scorer.0") || name == "temperature" => {
                assert!(values.iter().all(|&value| value == f32::from(!name.ends_with("bias"))), "{name}");
                continue;
            }
            "type_emb.weight" => {
                assert_close(&[values.iter().map(|value| f64::from(value.powi(2))).sum()], &[192.0], 0.3);
                continue;
            }
            _ if name.contains("self_attn") && name.ends_with("bias") => 0.0,
            _ if name.ends_with("in_proj_weight") => (6.0f32 / 256.0).sqrt(),
            _ if name.contains("linear2") || name.starts_with("act_head.2") => 1.0 / 16.0,
            _ if name.starts_with("act_head.0") => 68f32.sqrt().recip(),
            _ => 1.0 / 8.0,
        };
        let maximum = values.iter().fold(0.0, |maximum, value| value.abs().max(maximum));
        assert!(maximum <= bound && (values.len() < 64 || maximum >= 0.9 * bound), "{name}: {maximum}, not {bound}");
    }
    let config = read_config(&workspace, "run/final");
    assert_eq!(json!(["encoder", "max_len", "head_max_len"].map(|key| &config[key])), json!(["bare", 512, 192]));
    train_model(&workspace, "default", "--model bare");
    train_model(&workspace, "explicit", "--model bare --head-lr 1e-2");
    workspace.assert_same_run("default", "explicit");
}

#[test]
fn unsupported_configs_and_missing_tensors_are_errors() {
    let workspace = create_workspace(1);
    for (name, key, value, expected) in [
        ("rl_agent_config.json", "option_layout", json!("parallel"), "option_layout"),
        ("rl_agent_config.json", "head_layers", json!(1), "head.layers.1.linear1.bias is unexpected"),
        ("rl_agent_config.json", "head_layers", json!(3), "is missing"),
        ("encoder/config.json", "rope_parameters", json!({"full_attention": {"rope_type": "yarn"}}), "yarn"),
        ("encoder/config.json", "intermediate_size", json!(64), "has shape"),
        ("encoder/config.json", "mlp_dropout", json!(0.1), "--set mlp_dropout=0"),
        ("tokenizer/tokenizer_config.json", "mask_token", json!(null), "no mask_token"),
    ] {
        write_encoder(&workspace.join("laya"), false);
        edit_json(&workspace.join("laya").join(name), |config| config[key] = value);
        expect_failure(&mut create_rlcd_command(&workspace, "--out run"), &[expected]);
    }
}

#[test]
fn overwrite_and_a_new_best_model_keep_a_users_files() {
    let workspace = create_workspace(4);
    train_model(&workspace, "run", "--gold gold.jsonl");
    fs::write(workspace.join("run/best/tokenizer/notes.txt"), "kept").unwrap();
    train_model(&workspace, "run", "--gold gold.jsonl --overwrite");
    assert_eq!(workspace.list_names("run/best/tokenizer"), ["notes.txt", "tokenizer.json", "tokenizer_config.json"]);
}

#[test]
fn max_chars_is_recorded_and_applies_only_if_it_is_passed() {
    let workspace = create_workspace(0);
    workspace
        .write_data(&["\u{e9}bc", "\u{e9}bcdef"].map(|state| json!({"state": state, "expected": {"team": "red"}})));
    let messages = train_model(&workspace, "run", "--max-chars 3");
    assert_contains(&messages, &["1 of 2 states are truncated to --max-chars", "data.jsonl, line 2"]);
    assert_eq!(read_config(&workspace, "run/final")["training_max_chars"], 3);
    for (flags, is_truncated) in [("", false), ("--max-chars 3", true)] {
        let arguments = format!("predict --model run/final --data data.jsonl --batch-size 1 {flags}");
        let (output, messages) = expect_success(&mut create_cpu_command(&workspace, &arguments));
        let rows = parse_rows(&output);
        assert_eq!(rows[0]["answers"] == rows[1]["answers"], is_truncated);
        assert_eq!(messages.contains("calibrated with --max-chars 3"), !is_truncated, "{messages}");
    }
    train_model(&workspace, "next", "--model run/final");
    assert!(read_config(&workspace, "next/final").get("training_max_chars").is_none());
}
