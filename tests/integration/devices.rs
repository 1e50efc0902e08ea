//! Whole jobs on the emulated GPU against the CPU, and machines on which CUDA cannot be used.

use std::fs;
use std::path::Path;

use retort::backend::cuda::is_driver_present;
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use crate::emulated::{collect_report, create_emulated_command};
use crate::fixtures::*;

pub const OPD: &str =
    "opd --student student --teacher teacher --data data.jsonl --max-gen-len 18 --max-steps 2 --lr 1e-3";

pub fn create_inputs(family: &str) -> TempDir {
    let directory = tempdir().unwrap();
    TinyModel::new(family).write(directory.path().join("student"));
    TinyModel::new("qwen3_moe").with_seed(1).write(directory.path().join("teacher"));
    write_rows(directory.path().join("data.jsonl"), &create_chat_rows(6));
    directory
}

pub fn assert_metrics_agree(actual_run: &Path, expected_run: &Path, tolerance: f64) {
    let [actual, expected] = [actual_run, expected_run].map(|run| read_rows(&run.join("metrics.jsonl")));
    assert!(!expected.is_empty() && actual.len() == expected.len());
    for (actual, expected) in actual.iter().zip(&expected) {
        for key in ["loss", "aux_loss", "grad_norm", "forward_kl", "entropy", "valid_tokens"] {
            let [actual, expected] = [actual, expected].map(|row: &Value| row[key].as_f64().unwrap());
            assert!((actual - expected).abs() <= tolerance * expected, "{key} is {actual}, expected {expected}");
        }
    }
}

#[test]
fn on_policy_training_in_float32_follows_the_cpu() {
    for (family, architecture) in [("qwen2", 75), ("minimind_moe", 120)] {
        let directory = create_inputs(family);
        let flags = "--dtype float32 --num-generations 2 --top-k 50 --top-p 0.9";
        expect_success(&mut create_command(&directory, &format!("{OPD} {flags} --device cpu --out cpu")));
        collect_report(&directory, architecture, &format!("{OPD} {flags} --out gpu"));
        assert_metrics_agree(&directory.path().join("gpu"), &directory.path().join("cpu"), 1e-4);
    }
}

#[test]
fn graphs_dependent_launch_and_the_arena_change_no_bit() {
    let directory = create_inputs("qwen3");
    let [expected, without_graphs, checked] = ["", "--no-graphs", "--checked"].map(|flag| {
        let report = collect_report(&directory, 90, &format!("{OPD} --out run --overwrite {flag}"));
        assert_eq!(report["graph_launch_count"] == 0, flag == "--no-graphs");
        fs::read(directory.path().join("run/final/model.safetensors")).unwrap()
    });
    assert!(without_graphs == expected && checked == expected);
}

#[test]
fn a_run_resumes_on_another_device() {
    let directory = create_inputs("qwen3");
    let arguments = format!("{OPD} --max-steps 4 --max-gen-len 6 --save-every 1 --max-checkpoints 4");
    let run_on_cpu =
        |flags| expect_success(&mut create_command(&directory, &format!("{arguments} --device cpu {flags}")));
    run_on_cpu("--out expected");
    // The last loss depends on both the weights and the moments of each checkpoint.
    collect_report(&directory, 80, &format!("{arguments} --dtype float32 --resume expected/step-1 --out gpu"));
    run_on_cpu("--resume gpu/step-2 --out cpu");
    for run in ["gpu", "cpu"] {
        assert_metrics_agree(&directory.path().join(run), &directory.path().join("expected"), 1e-4);
    }
    // The default dtype follows the device, and the restored weights reach the bfloat16 copy.
    let off_policy = format!("{arguments} --lmbda 0 --lr 1e-2");
    expect_success(&mut create_command(&directory, &format!("{off_policy} --device cpu --out float32")));
    collect_report(&directory, 80, &format!("{off_policy} --resume float32/step-3 --out bfloat16"));
    assert_eq!(read_json(&directory.path().join("bfloat16/run.json"))["settings"]["dtype"], "bfloat16");
    assert_metrics_agree(&directory.path().join("bfloat16"), &directory.path().join("float32"), 0.05);
}

#[test]
fn a_driver_older_than_the_kernels_stops_the_run_before_any_model_is_read() {
    let directory = tempdir().unwrap();
    let mut command = create_emulated_command(&directory, "--driver-version 11080", &format!("{OPD} --device cuda"));
    expect_failure(&mut command, &["built with CUDA 1", "supports CUDA 11.8", "update the driver"]);
    expect_failure(
        &mut create_emulated_command(&directory, "--driver-version 11080", "doctor"),
        &["no GPU can be used"],
    );
}

#[test]
fn auto_explains_its_choice() {
    let directory = create_inputs("llama");
    let run = |options| {
        expect_success(&mut create_emulated_command(
            &directory,
            options,
            "generate --model student --prompt a --max-gen-len 2",
        ))
        .1
    };
    assert_contains(&run("--driver-version 11080"), &["the GPU cannot be used", "CUDA 11.8", "using cpu"]);
    assert_contains(&run("--sm 75"), &["using cuda:0", "--dtype is float32"]);
    assert_contains(&run("--sm 86"), &["using cuda:0", "in bfloat16"]);
}

/// The emulator's cuBLAS has only its versioned name, as in NVIDIA's runtime images.
#[test]
fn doctor_finds_the_gpu_and_a_versioned_cublas() {
    let (report, _) = expect_success(&mut create_emulated_command(".", "--sm 86", "doctor"));
    assert_contains(&report, &["retort emulator", "sm_86", "bfloat16", "cuBLAS 13", "GiB free"]);
}

#[test]
fn without_a_driver_cuda_is_an_error_and_not_a_fallback() {
    let directory = create_inputs("llama");
    let mut command = create_command(&directory, &format!("{OPD} --device cuda --out run"));
    let expected = if is_driver_present() { "no usable GPU" } else { "libcuda.so.1" };
    expect_failure(command.env("CUDA_VISIBLE_DEVICES", ""), &[expected]);
    assert!(!directory.path().join("run").exists());
}

#[test]
#[ignore = "downloads two models and interprets a whole step"]
fn a_step_of_the_real_pair_in_bfloat16_matches_the_cpu() {
    let directory = tempdir().unwrap();
    let rows = [
        create_chat_row("Why is the sky blue?", "Air scatters blue light more than red light."),
        create_chat_row("Name a prime number above ten.", "Thirteen is prime."),
    ];
    write_rows(directory.path().join("data.jsonl"), &rows);
    let models = "--student HuggingFaceTB/SmolLM2-135M-Instruct --teacher HuggingFaceTB/SmolLM2-360M-Instruct";
    let arguments = format!("opd {models} --data data.jsonl --lmbda 0 --max-steps 1 --save-dtype bfloat16");
    let mut command = create_command(&directory, &format!("{arguments} --device cpu --out cpu"));
    expect_success(command.env_remove("HF_HUB_OFFLINE"));
    collect_report(&directory, 90, &format!("{arguments} --dtype bfloat16 --out gpu"));
    assert_metrics_agree(&directory.path().join("gpu"), &directory.path().join("cpu"), 0.05);
}

#[test]
fn gpu_check_runs_on_the_emulator() {
    let (directory, scripts) = (tempdir().unwrap(), get_repository_path("scripts"));
    let mut command = std::process::Command::new(scripts.join("emulate"));
    command.arg(scripts.join("gpu-check")).args([env!("CARGO_BIN_EXE_retort"), "--rehearse", "--skip-peers"]);
    let (table, _) = expect_success(command.current_dir(&directory));
    assert_contains(&table, &["on the emulator, so not timed"]);
    let report = read_json(&directory.path().join("gpu-check.json"));
    let passed = report["parts"].as_array().unwrap().iter().filter(|part| part["status"] == "passed");
    let names: Vec<_> = passed.map(|part| part["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["doctor", "verify", "bench opd", "bench opd --no-graphs", "bench rlcd", "sweep tiles"]);
}

#[test]
fn sizes_past_the_kernels_limits_are_rejected_at_load() {
    for (key, size) in [("head_dim", 48), ("hidden_size", 8200), ("moe_intermediate_size", 12), ("num_experts", 257)] {
        let directory = tempdir().unwrap();
        TinyModel::new("qwen3_moe").set(key, size).write(&directory);
        let mut command = create_emulated_command(&directory, "", "generate --model . --prompt a --device cuda");
        expect_failure(&mut command, &[&format!("error: {key} is {size}"), "--device cpu"]);
    }
}

#[test]
#[ignore = "needs 10 GB of memory, and interprets 2.5e9 logits"]
fn logit_rows_past_32_bit_offsets_give_what_they_give_alone() {
    let (report, _) = expect_success(&mut create_emulated_command(".", "", "verify --large"));
    assert_contains(&report, &["divergence/64-bit-offsets", "cases passed"]);
}
