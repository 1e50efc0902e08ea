//! What a job costs on a GPU, as the emulator counts it. Each test subtracts a short run from a longer one.

use std::path::Path;

use retort::model::layout::ParameterLayout;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::emulated::collect_report;
use crate::fixtures::*;

fn get_count(report: &Value, key: &str) -> u64 {
    report[key].as_u64().unwrap()
}

/// Writes `model` with these stop tokens, and 8 prompts.
fn create_inputs(model: TinyModel, stop_tokens: Vec<usize>) -> TempDir {
    let directory = tempdir().unwrap();
    let path = model.write(directory.path().join("model"));
    edit_json(&path.join("tokenizer_config.json"), |config| config["eos_token"] = Value::Null);
    write_json(&path.join("generation_config.json"), &json!({"eos_token_id": stop_tokens}));
    write_rows(directory.path().join("data.jsonl"), &create_chat_rows(8));
    directory
}

fn run_generate(directory: &Path, token_count: usize, flags: &str) -> Value {
    let arguments = "generate --model model --data data.jsonl --batch-size 8 --out rows.jsonl --overwrite";
    collect_report(directory, 90, &format!("{arguments} --max-gen-len {token_count} {flags}"))
}

#[test]
fn a_token_takes_at_most_five_launches_a_layer_and_three_more() {
    let directory = create_inputs(TinyModel::new("qwen3").set("num_hidden_layers", 3), vec![]);
    let [short, long] = [1, 16].map(|token_count| run_generate(directory.path(), token_count, "--top-k 5"));
    let launch_count = get_count(&long, "launch_count") - get_count(&short, "launch_count");
    assert!((15 * 3..=15 * (5 * 3 + 3)).contains(&launch_count), "15 tokens took {launch_count} launches");
    assert_eq!(get_count(&long, "graph_launch_count"), 1);
}

#[test]
fn a_token_reads_the_weights_and_the_live_cache_once() {
    let sizes = [("hidden_size", 768), ("intermediate_size", 2432), ("vocab_size", 6400), ("num_hidden_layers", 1)];
    let heads = [("num_attention_heads", 8), ("num_key_value_heads", 4), ("head_dim", 96)];
    let model =
        sizes.into_iter().chain(heads).fold(TinyModel::new("minimind"), |model, (key, size)| model.set(key, size));
    let directory = create_inputs(model, vec![]);
    let path = directory.path();
    let (rendered, _) = expect_success(&mut create_command(path, "render opd --model model --data data.jsonl"));
    let prompt_lengths: Vec<u64> = parse_rows(&rendered).iter().map(|row| get_count(row, "prompt_len")).collect();
    let weight_byte_count = 2 * ParameterLayout::new(&open_model(&path.join("model")).unwrap().config).element_count;
    let position_byte_count = 2 * 4 * 96;
    // In checked mode the keys and the values have allocations of their own, which their size identifies.
    let [short, long] = [1, 5].map(|token_count| {
        let report = run_generate(path, token_count, "--checked");
        let capacity = prompt_lengths.iter().max().unwrap() + token_count as u64;
        [weight_byte_count as u64, 8 * capacity * position_byte_count].map(|byte_count| {
            let allocations = report["allocations"].as_array().unwrap().iter();
            let matching = allocations.filter(|allocation| allocation["byte_count"] == byte_count);
            matching.map(|allocation| get_count(allocation, "bytes_read")).sum::<u64>()
        })
    });
    let position_count: u64 = prompt_lengths.iter().flat_map(|&length| length..length + 4).sum();
    let live_counts = [4 * weight_byte_count as u64, 2 * position_count * position_byte_count];
    for (index, name) in ["weights", "cache"].into_iter().enumerate() {
        let ratio = (long[index] - short[index]) as f64 / live_counts[index] as f64;
        assert!((0.99..=1.1).contains(&ratio), "decoding read {ratio} times the live size of the {name}");
    }
}

#[test]
fn decoding_ends_soon_after_every_row_has_stopped() {
    let directory = create_inputs(TinyModel::new("llama"), (0..TOKEN_COUNT).filter(|id| id % 4 > 0).collect());
    let report = run_generate(directory.path(), 4096, "");
    for row in read_rows(&directory.path().join("rows.jsonl")) {
        assert!(row["completion_ids"].as_array().unwrap().len() <= 10);
    }
    let token_count = get_count(&report["kernels"]["decode_attention_32_bf16"], "launch_count") / 2;
    assert!(token_count <= 64, "{token_count} tokens were launched");
}

#[test]
fn a_step_waits_at_most_twice_and_allocates_nothing() {
    for family in ["qwen3", "minimind_moe"] {
        let directory = create_inputs(TinyModel::new(family), (0..TOKEN_COUNT).step_by(20).collect());
        let [short, long] = [1, 4].map(|step_count| {
            let models = "--student model --teacher model --data data.jsonl --out run --overwrite";
            let flags = "--batch-size 1 --accumulation-steps 2 --num-generations 2 --max-gen-len 52";
            collect_report(&directory, 90, &format!("opd {models} {flags} --max-steps {step_count}"))
        });
        let sync_count = get_count(&long, "host_sync_count") - get_count(&short, "host_sync_count");
        assert!((1..=2 * 3).contains(&sync_count), "3 steps of {family} waited {sync_count} times");
        assert_eq!(long["allocation_count"], short["allocation_count"], "{family}");
    }
}

#[test]
fn loss_memory_does_not_grow_with_tokens_times_vocabulary() {
    use retort::backend::{DType, Device, cpu::CpuBackend};
    use retort::jobs::opd::distiller::Distiller;
    use retort::model::decoder::{Decoder, TrainableDecoder};

    let (directory, vocab_size) = (tempdir().unwrap(), 151_936);
    let model = open_model(&TinyModel::new("qwen3").set("vocab_size", vocab_size).write(&directory)).unwrap();
    let device = &Device::new(std::rc::Rc::new(CpuBackend::new()), DType::F32, false);
    let student = &TrainableDecoder::load(device, &model.config, 1025, |tensor| model.read_parameter(tensor)).unwrap();
    let teacher: &Decoder = &student.decoder;
    let distiller = Distiller { device, student, teacher, teacher_pass_count: 1, beta: 0.5, temperature: 1.0 };
    let [one, eight] = [1, 8].map(|sequence_count| distiller.plan_scratch(1, sequence_count, (1, 1024)).unwrap());
    let sequence_logit_byte_count = 1024 * vocab_size * 4;
    assert!(one > 2 * sequence_logit_byte_count && eight - one < sequence_logit_byte_count / 8, "{one}, {eight}");
}

#[test]
fn an_rlcd_step_waits_once_and_allocates_nothing() {
    let directory = tempdir().unwrap();
    let [short, long] = [1, 3].map(|step_count| {
        let sizes = "--layers 1 --vocab-size 100 --batch-size 1 --warmup-steps 0";
        collect_report(&directory, 90, &format!("bench rlcd {sizes} --steps {step_count}"))
    });
    assert_eq!(get_count(&long, "host_sync_count") - get_count(&short, "host_sync_count"), 2);
    assert_eq!(long["allocation_count"], short["allocation_count"]);
}
