//! KHAOSZ's token caches and model directories.

use std::fs;

use retort::formats::pickle;

use super::*;
use crate::workspace::assert_close;

/// Returns `pickle.dumps` of a dict of int64 tensors, each a view that skips the first element of its storage.
fn create_pickle(tensors: &[(&str, &[i64])]) -> Vec<u8> {
    let prefix_length = |opcode: u8, bytes: &[u8]| [&[opcode], &(bytes.len() as u32).to_le_bytes()[..], bytes].concat();
    let mut bytes = b"\x80\x04}\x94(".to_vec();
    for (key, values) in tensors {
        let mut blob = b"\x80\x02N.".repeat(3);
        blob.extend(b"\x80\x02(\x8c\x07storagectorch\nLongStorage\nq\x01tQ.\x80\x02].");
        blob.extend([values.len() as i64 + 1, -1].iter().chain(*values).flat_map(|value| value.to_le_bytes()));
        bytes.extend(prefix_length(b'X', key.as_bytes()));
        bytes.extend(b"ctorch._utils\n_rebuild_tensor_v2\n(ctorch.storage\n_load_from_bytes\n");
        bytes.extend(prefix_length(b'B', &blob));
        bytes.extend(b"\x85RK\x01K".iter().chain(&[values.len() as u8]).chain(b"\x85K\x01\x85\x89tR"));
    }
    [&bytes[..], b"u."].concat()
}

fn write_pickle(workspace: &Workspace, path: &str, tensors: &[(&str, &[i64])]) {
    retort::formats::atomic::write_file(&workspace.join(path), create_pickle(tensors)).unwrap();
}

#[test]
fn shards_of_both_formats_form_one_stream_in_path_order() {
    let workspace = create_workspace(TinyModel::new("llama"));
    write_pickle(&workspace, "cache/c.pkl", &[("sequence", &[16, 17, 18])]);
    write_pickle(&workspace, "cache/a.pkl", &[("other", &[]), ("sequence", &[10, 11, 12, 13])]);
    write_json(&workspace.join("cache/b/meta.json"), &json!({"sequence": {"shape": [2], "dtype": "int32"}}));
    fs::write(workspace.join("cache/b/sequence.bin"), [14, 0, 0, 0, 15, 0, 0, 0]).unwrap();
    let windows = render(&workspace, "pretrain", "--data cache --block-size 3");
    assert_eq!(
        Value::from_iter(windows.iter().map(|row| row["input_ids"].clone())),
        json!([[10, 11, 12, 13], [13, 14, 15, 16]])
    );
    fs::write(workspace.join("cache/b/sequence.bin"), [14, 0, 0, 0, 15]).unwrap();
    expect_failure(
        &mut create_job_command(&workspace, "render pretrain", "--data cache"),
        &["sequence.bin", "truncated"],
    );
}

#[test]
fn no_truncated_or_corrupt_pickle_panics() {
    let bytes = create_pickle(&[("sequence", &[3, 4])]);
    assert!(pickle::read_tensors(&bytes, &["sequence"]).unwrap()["sequence"].list_values().eq([3, 4]));
    for index in 0..bytes.len() {
        assert!(pickle::read_tensors(&bytes[..index], &["sequence"]).is_err(), "{index} bytes");
        for byte in 0..=u8::MAX {
            let mut corrupt = bytes.clone();
            corrupt[index] = byte;
            let tensors = pickle::read_tensors(&corrupt, &["sequence"]).unwrap_or_default();
            assert!(tensors.values().all(|tensor| tensor.get_length() <= 8 * 3), "byte {index} is {byte}");
        }
    }
}

#[test]
fn invalid_caches_are_rejected_by_file_and_cause() {
    let workspace = create_workspace(TinyModel::new("llama"));
    let create_pair = |chosen: &[i64], rejected: &[i64]| {
        let [chosen_mask, rejected_mask] = [chosen, rejected].map(|ids| vec![1; ids.len()]);
        create_pickle(&[
            ("chosen", chosen),
            ("rejected", rejected),
            ("chosen_mask", &chosen_mask),
            ("rejected_mask", &rejected_mask),
        ])
    };
    fs::create_dir(workspace.join("cache")).unwrap();
    for (job, bytes, expected) in [
        ("pretrain", b"\x80\x04}\x8c\x08sequencecdecimal\nDecimal\n)Rs.".to_vec(), &["a.pkl", "decimal.Decimal"][..]),
        ("pretrain", [&b"\x80\x04]("[..], &b"K\x01".repeat(1 << 20), b"e."].concat(), &["a.pkl", "not of lists"]),
        ("pretrain", b"text".to_vec(), &["a.pkl", "not a binary pickle"]),
        ("pretrain", create_pickle(&[("sequence", &[1, 999])]), &["a.pkl", "sequence[1] is 999", "vocab_size"]),
        ("sft", create_pickle(&[("sequence", &[1, 2])]), &["a.pkl", "no loss_mask"]),
        ("sft", create_pickle(&[("sequence", &[1, 2]), ("loss_mask", &[1])]), &["its mask has 1"]),
        ("dpo", create_pair(&[5, 6], &[5, 6, 7]), &["rejected has 3"]),
        ("dpo", create_pair(&[5, 6, 7, 8], &[5, 9, 8, 8]), &["window 1", "different tokens"]),
    ] {
        fs::write(workspace.join("cache/a.pkl"), bytes).unwrap();
        expect_failure(&mut create_job_command(&workspace, job, "--data cache --block-size 2 --out run"), expected);
    }
    fs::copy(workspace.join("chats.jsonl"), workspace.join("cache/chats.jsonl")).unwrap();
    expect_failure(
        &mut create_job_command(&workspace, "sft", "--data cache --out run"),
        &["chats.jsonl", "one kind of data"],
    );
}

#[test]
fn padding_of_a_pair_is_never_a_loss_token() {
    let workspace = create_workspace(TinyModel::new("llama"));
    let mask = &[0, 1, 1, 1];
    let tensors: [(&str, &[i64]); _] =
        [("chosen", &[5, 6, 0, 0]), ("rejected", &[5, 7, 8, 9]), ("chosen_mask", mask), ("rejected_mask", mask)];
    write_pickle(&workspace, "cache/a.pkl", &tensors);
    let [pair] = &render(&workspace, "dpo", "--data cache --block-size 4")[..] else { panic!("expected one pair") };
    assert_eq!(pair["chosen"], json!({"input_ids": [5, 6], "loss_mask": [0, 1]}));
}

#[test]
fn a_step_without_loss_tokens_only_advances_the_schedule() {
    let workspace = create_workspace(TinyModel::new("llama"));
    write_pickle(
        &workspace,
        "gaps/a.pkl",
        &[("sequence", &[5, 6, 7, 8, 9, 10, 11]), ("loss_mask", &[0, 0, 0, 1, 1, 0, 1])],
    );
    write_pickle(&workspace, "dense/a.pkl", &[("sequence", &[7, 8, 9, 10, 11]), ("loss_mask", &[0, 1, 1, 0, 1])]);
    let flags = "--block-size 2 --batch-size 1 --no-shuffle --lr 0.01 --scheduler constant --warmup-steps";
    assert_resume_is_exact(&workspace, "sft --data gaps", &format!("{flags} 2"));
    train(&workspace, "sft --data dense", "run", &format!("{flags} 0"));
    assert_eq!(
        read_metric(&workspace, "whole", "loss"),
        [&[0.0], &read_metric(&workspace, "run", "loss")[..]].concat()
    );
    assert_eq!(workspace.read_weights("whole/final"), workspace.read_weights("run/final"));
}

/// Converts the tensors of a Llama with heads of 32 rows of 64. `names` replace the three prefixes that differ by year.
fn convert_tensors(tensors: &mut [NamedTensor], names: [&str; 3]) {
    for NamedTensor { name, values, .. } in tensors.iter_mut() {
        if name.contains("q_proj") || name.contains("k_proj") {
            let heads = values.as_chunks::<64>().0.chunks(32);
            *values =
                heads.flat_map(|rows| (0..16).flat_map(|index| [rows[index], rows[index + 16]])).flatten().collect();
        }
        if name.contains("mlp.") {
            *name = name.replace("_proj", "");
        }
        let parts = ["input_layernorm", "post_attention_layernorm", "mlp"].into_iter().zip(names);
        *name = parts.fold(name.replace("model.", "").replace("self_attn", "attention"), |name, (old, new)| {
            name.replace(old, new)
        });
    }
    tensors.sort_by(|first, second| first.name.cmp(&second.name));
}

#[test]
fn models_of_both_years_train_as_the_equal_llama_and_keep_their_format() {
    let config_2025 = json!({"n_dim": 64, "d_ffn": 96, "n_layer": 2, "n_head": 2, "n_kvhead": 1, "m_len": 64});
    let config_2026 = json!({"dim": 64, "dim_ffn": 96, "n_layers": 2, "n_heads": 2, "n_kv_heads": 1, "max_len": 64});
    for (mut config, is_tied, names) in [
        (config_2025, true, ["norm_attn", "norm_ffn", "ffn"]),
        (config_2026, false, ["input_norm", "post_attention_norm", "mlp"]),
    ] {
        let workspace = create_workspace(TinyModel::new("llama").set("tie_word_embeddings", is_tied));
        let flags = "--max-steps 2 --save-every 2";
        train(&workspace, PRETRAIN, "llama", flags);
        (config["vocab_size"], config["norm_eps"], config["tie_weight"]) =
            (TOKEN_COUNT.into(), 1e-6.into(), is_tied.into());
        write_json(&workspace.join("model/config.json"), &config);
        workspace.edit_weights("model", |tensors| convert_tensors(tensors, names));
        train(&workspace, PRETRAIN, "khaosz", flags);
        let mut expected = workspace.read_weights("llama/final");
        convert_tensors(&mut expected, names);
        assert!(workspace.read_weights("khaosz/final") == expected);
        let losses = ["llama/final", "khaosz/final", "khaosz/step-2"].map(|model| {
            train(&workspace, PRETRAIN, "next", &format!("--max-steps 1 --overwrite --model {model}"));
            read_metric(&workspace, "next", "loss")[0]
        });
        assert_close(&losses[1..], &[losses[0]; 2], 0.0);
        for (key, value) in [("use_qk_norm", "true"), ("attn_type", "\"mla\""), ("rope_scaling", "{}")] {
            expect_failure(
                &mut create_job_command(&workspace, PRETRAIN, &format!("--set {key}={value}")),
                &[key, "not supported"],
            );
        }
    }
}

#[test]
fn a_tokenizer_without_a_config_gets_chatml_and_its_special_tokens() {
    let workspace = create_workspace(TinyModel::new("llama").set("vocab_size", TOKEN_COUNT + 4));
    fs::remove_file(workspace.join("model/tokenizer_config.json")).unwrap();
    let [_, eos, start, end] = [0, 1, 2, 3].map(|index| TOKEN_COUNT as u32 + index);
    edit_json(&workspace.join("model/tokenizer.json"), |file| {
        for (token, id) in ["<bos>", "<eos>", "<|im_start|>", "<|im_end|>"].into_iter().zip(TOKEN_COUNT..) {
            let mut entry = file["added_tokens"][0].clone();
            (entry["id"], entry["content"]) = (id.into(), token.into());
            file["added_tokens"].as_array_mut().unwrap().push(entry);
        }
        let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": true});
        file["pre_tokenizer"]["use_regex"] = false.into();
        let steps = json!([{"type": "Punctuation", "behavior": "Isolated"}, metaspace, file["pre_tokenizer"]]);
        (file["pre_tokenizer"], file["post_processor"]) =
            (json!({"type": "Sequence", "pretokenizers": steps}), Value::Null);
    });
    workspace.write_data(&[json!({"text": "a, b"}), create_chat_row("Q Q", "A")]);
    let rows = render(&workspace, "sft", "--data data.jsonl");
    assert_eq!(rows[0]["input_ids"], json!([encode_bytes("a,▁b"), vec![eos]].concat()));
    let create_turn = |text| [vec![start], encode_bytes(text), vec![end], encode_bytes("\n")].concat();
    assert_eq!(rows[1]["input_ids"], json!([create_turn("user\nQ▁Q"), create_turn("assistant\nA")].concat()));
    assert!(
        rows[1]["loss_mask"].to_string().ends_with("0,1,1,1]") && !rows[1]["loss_mask"].to_string().contains("1,0")
    );
    train(&workspace, "sft --data data.jsonl", "run", "");
    assert_eq!(read_json(&workspace.join("run/final/generation_config.json"))["eos_token_id"], json!([eos, end]));
}
