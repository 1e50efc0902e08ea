//! The losses, their gradients, evaluation and resuming, on both devices.

use super::*;
use crate::emulated::collect_report;
use crate::workspace::{assert_close, compute_distance};

#[test]
fn a_small_step_lowers_the_loss_by_the_squared_gradient_norm() {
    let workspace = create_workspace(TinyModel::new("qwen2"));
    for (job, rate) in JOBS.into_iter().zip([1e-3, 1e-4, 1e-4]) {
        train(&workspace, job, "run", &format!("{PLAIN_SGD} --overwrite --batch-size 99 --epochs 2 --lr {rate}"));
        let [losses, norms] = ["loss", "grad_norm"].map(|key| read_metric(&workspace, "run", key));
        assert_close(&[(losses[0] - losses[1]) / rate], &[norms[0] * norms[1]], 0.01);
    }
    // The policy starts as the reference.
    assert_close(&read_metric(&workspace, "run", "loss")[..1], &[std::f64::consts::LN_2], 1e-12);
    assert_eq!(read_metric(&workspace, "run", "reward_accuracy"), [0.0, 1.0]);
}

#[test]
fn the_loss_is_one_mean_however_a_step_is_split() {
    let workspace = create_workspace(TinyModel::new("qwen3"));
    for job in JOBS {
        for (run, split) in [("whole", "--batch-size 4"), ("split", "--batch-size 1 --accumulation-steps 4")] {
            train(&workspace, job, run, &format!("{PLAIN_SGD} --overwrite --lr 0.05 --max-steps 3 {split}"));
        }
        assert_close(&read_metric(&workspace, "split", "loss"), &read_metric(&workspace, "whole", "loss"), 1e-4);
        let [initial, whole, split] =
            ["model", "whole/final", "split/final"].map(|model| workspace.read_weights(model));
        assert!(compute_distance(&split, &whole) < 1e-3 * compute_distance(&initial, &whole), "{job}");
    }
}

#[test]
fn resuming_is_exact_and_keeps_the_initial_reference() {
    let workspace = create_workspace(TinyModel::new("qwen3_moe"));
    for job in JOBS {
        let flags = "--lr 1e-3 --batch-size 1 --accumulation-steps 2 --eval-fraction 0.2 --eval-every 3";
        for limit in ["--max-steps 3", "--epochs 2"] {
            assert_resume_is_exact(&workspace, job, &format!("{flags} {limit}"));
        }
    }
}

#[test]
fn eval_loss_is_the_saved_models_loss_on_the_last_rows() {
    let workspace = create_workspace(TinyModel::new("llama"));
    let text = std::fs::read_to_string(workspace.join("text.txt")).unwrap();
    std::fs::write(workspace.join("last.txt"), Vec::from_iter(text.lines().skip(7)).join("\n")).unwrap();
    write_rows(workspace.join("last.jsonl"), &create_chat_rows(10)[7..]);
    for (job, held_out) in [(PRETRAIN, "pretrain --data last.txt --block-size 12"), (SFT, "sft --data last.jsonl")] {
        train(&workspace, job, "run", "--overwrite --batch-size 2 --stride 5 --eval-fraction 0.25 --lr 1e-3");
        train(&workspace, held_out, "check", "--overwrite --model run/final");
        let [before, after] = workspace.read_column("run/eval.jsonl", "eval_loss")[..] else {
            panic!("expected two rows")
        };
        assert!(after < before, "{job}");
        assert_close(&[after], &read_metric(&workspace, "check", "loss"), 1e-5);
        let report = read_json(&workspace.join("run/train_report.json"));
        let token_counts = read_metric(&workspace, "run", "token_count");
        let expected = [after, token_counts.len() as f64, token_counts.iter().sum()];
        assert_eq!(["eval_loss", "steps", "token_count"].map(|key| report[key].as_f64().unwrap()), expected);
    }
}

#[test]
fn embedding_lr_scale_applies_to_the_embedding_alone() {
    let workspace = create_workspace(TinyModel::new("llama"));
    train(&workspace, SFT, "run", "--max-steps 1 --embedding-lr-scale 0 --dtype bfloat16 --lr 3e-4");
    for (initial, trained) in workspace.read_weights("model").iter().zip(&workspace.read_weights("run/final")) {
        assert_eq!(initial == trained, initial.name.contains("embed_tokens"), "{}", initial.name);
    }
}

#[test]
fn a_new_model_has_normal_matrices_that_follow_the_seed() {
    let workspace = create_workspace(TinyModel::new("llama"));
    let sizes = r#"{"hidden_size":64,"num_hidden_layers":1,"num_attention_heads":2,"initializer_range":0.05}"#;
    let [first, repeated, other] = [1, 1, 2].map(|seed| {
        let flags = format!("--tokenizer model --config-json {sizes} --set attention_bias=true --lr 0 --seed {seed}");
        expect_success(&mut create_command(
            &workspace,
            &format!("{PRETRAIN} --device cpu --out run --overwrite {flags}"),
        ));
        workspace.read_weights("run/final")
    });
    assert!(first == repeated && first != other);
    for NamedTensor { name, shape, values } in first {
        let expected = if shape.len() == 2 { 0.05 } else { f64::from(name.ends_with("norm.weight")) };
        let mean_square = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / values.len() as f64;
        assert_close(&[mean_square.sqrt()], &[expected], 0.05);
    }
    let config = read_json(&workspace.join("run/final/config.json"));
    assert_eq!([&config["vocab_size"], &config["eos_token_id"]], [&json!(TOKEN_COUNT), &json!(EOS_ID)]);
}

#[test]
fn bench_pretrain_starts_at_the_loss_of_random_logits() {
    let workspace = Workspace::create_empty();
    let sizes = "--layers 1 --vocab-size 500 --batch-size 3 --prompt-length 20";
    expect_success(&mut create_command(
        &workspace,
        &format!("bench pretrain --device cpu {sizes} --steps 1 --json report.json"),
    ));
    let report = &read_json(&workspace.join("report.json"))["workloads"][0];
    let get_number = |pointer| report.pointer(pointer).unwrap().as_f64().unwrap();
    // Logits of variance 896 x 0.02^2 add half of that, and the mean of 60 targets has a deviation of 0.08.
    assert_close(&[get_number("/steps/0/loss")], &[500_f64.ln() + 0.18], 0.04);
    assert_close(&[get_number("/tokens_per_second") * get_number("/step_seconds")], &[60.0], 1e-9);
}

/// Asserts that 3 steps on the emulator follow the CPU, and that a step waits once and allocates nothing.
pub fn assert_gpu_matches_cpu(workspace: &Workspace, job: &str, flags: &str) {
    let flags = format!("--overwrite --batch-size 1 --accumulation-steps 2 --dtype float32 {flags}");
    let [short, long] = [1, 3].map(|count| {
        collect_report(workspace, 90, &format!("{job} --model model --out gpu {flags} --max-steps {count}"))
    });
    let [short_count, long_count] = [&short, &long].map(|report| report["host_sync_count"].as_u64().unwrap());
    // DPO also waits for the reference of each micro-batch, before step 1.
    assert_eq!(long_count - short_count, if job == DPO { 2 + 4 } else { 2 }, "{job} {flags}");
    assert_eq!(long["allocation_count"], short["allocation_count"], "{job} {flags}");
    train(workspace, job, "cpu", &format!("{flags} --max-steps 3"));
    assert_close(&read_metric(workspace, "gpu", "loss"), &read_metric(workspace, "cpu", "loss"), 1e-3);
    let [cpu, gpu] = ["cpu", "gpu"].map(|run| read_metric(workspace, run, "grad_norm"));
    assert_close(&gpu, &cpu, 1e-3);
}

#[test]
fn a_step_on_the_gpu_follows_the_cpu_waits_once_and_allocates_nothing() {
    let workspace = create_workspace(TinyModel::new("qwen3"));
    JOBS.iter().for_each(|job| assert_gpu_matches_cpu(&workspace, job, "--lr 1e-3"));
}
