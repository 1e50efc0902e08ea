//! The embedded kernels: their results and memory traffic on the emulator, and their use of registers.

use std::collections::BTreeSet;
use std::process::Output;

use retort::backend::cuda::modules::MODULES;
use serde_json::{Map, Value};

use crate::emulated::create_emulated_command;
use crate::fixtures::read_json;

/// Runs the `retort verify` cases that match `filter`, which must pass, and returns each kernel's counters.
fn run_verify(architecture: u32, filter: &str) -> Map<String, Value> {
    let directory = tempfile::tempdir().unwrap();
    let options = format!("--sm {architecture} --report report.json");
    let mut command = create_emulated_command(&directory, &options, "verify --device cuda");
    command.args(["--filter", filter]);
    // The failed cases are listed on the standard output.
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "sm_{architecture}:\n{}", String::from_utf8_lossy(&[stdout, stderr].concat()));
    read_json(&directory.path().join("report.json"))["kernels"].as_object().unwrap().clone()
}

/// Returns each kernel's name and its part of the `ptxas -v` output, once for each architecture.
fn list_compiled_kernels() -> Vec<(&'static str, &'static str)> {
    let entries = MODULES.iter().flat_map(|module| module.resource_report.split("Compiling entry function '").skip(1));
    let kernels: Vec<_> = entries.map(|entry| entry.split_once('\'').unwrap()).collect();
    assert!(!kernels.is_empty(), "this build has no kernels: run scripts/test, which installs nvcc");
    kernels
}

#[test]
fn verify_passes_and_launches_every_kernel() {
    let mut remaining: BTreeSet<_> = list_compiled_kernels().into_iter().map(|(name, _)| name).collect();
    for architecture in [75, 90] {
        let launched = run_verify(architecture, "");
        remaining.retain(|name| !launched.contains_key(*name));
    }
    assert!(remaining.is_empty(), "no verify case launches {remaining:?}");
}

#[test]
fn no_kernel_spills_registers() {
    for (name, report) in list_compiled_kernels() {
        let expected = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
        assert!(report.contains(expected), "{name} uses local memory{report}");
    }
}

#[test]
fn streaming_kernels_use_the_sectors_that_they_fetch() {
    // Cases with the row lengths of real models, and the prefixes of the kernels that must run in them.
    let cases: [(&str, &[&str]); 17] = [
        ("gather_rows/131x576", &["gather_rows"]),
        ("scatter_add_rows/131x576", &["scatter_add_rows"]),
        ("bias/131x576", &["add_bias", "sum_rows"]),
        ("rms_norm/131x768", &["apply_rms_norm", "backpropagate_rms_norm"]),
        ("layer_norm_dropout/131x768", &["apply_layer_norm", "backpropagate_layer_norm"]),
        ("rope/dim96", &["apply_rope", "backpropagate_rope", "backpropagate_norm_rope"]),
        ("swiglu/37x2432", &["apply_swiglu", "backpropagate_swiglu"]),
        ("geglu/37x2432", &["apply_geglu", "backpropagate_geglu"]),
        ("activation/relu-37x3072", &["apply_relu", "backpropagate_relu"]),
        ("activation/gelu-37x3072", &["apply_gelu", "backpropagate_gelu"]),
        ("moe/experts4-top1-131x768", &["dispatch_tokens", "combine_experts", "backpropagate_router"]),
        ("heads3-kv1", &["apply_attention", "backpropagate_queries", "backpropagate_keys_and_values"]),
        ("encoder_attention/window64", &["apply_attention", "backpropagate_queries", "backpropagate_keys_and_values"]),
        ("divergence/2x151936", &["compute_jsd", "compute_kl"]),
        ("cross_entropy/2x151936", &["compute_cross_entropy"]),
        ("squared_norm/1000008", &["sum_squares"]),
        ("optimizer/", &["update_adam", "update_sgd", "update_momentum_sgd"]),
    ];
    for (filter, prefixes) in cases {
        let kernels = run_verify(90, filter);
        for prefix in prefixes {
            assert_sectors_are_used(&kernels, prefix);
        }
    }
}

pub fn assert_sectors_are_used(kernels: &Map<String, Value>, prefix: &str) {
    let matches: Vec<_> = kernels.iter().filter(|(name, _)| name.starts_with(prefix)).collect();
    assert!(!matches.is_empty(), "{prefix} was not launched");
    for (name, counters) in matches {
        let get_count = |key: &str| counters[key].as_f64().unwrap();
        let ratio = 32.0 * get_count("sector_count") / (get_count("bytes_read") + get_count("bytes_written"));
        assert!(ratio <= 1.1, "{name} fetches {ratio:.3} times the sectors that it needs");
    }
}

#[test]
fn attention_skips_tiles_outside_the_window() {
    // The same sequences, of up to 323 tokens: a radius of 400 hides nothing, and one of 64 hides 60% of the scores.
    let [narrow, full] = ["window64-", "window400-"].map(|filter| run_verify(90, filter));
    for name in ["apply_attention", "backpropagate_queries", "backpropagate_keys_and_values"] {
        for key in ["mma_count", "bytes_read"] {
            let [narrow, full] =
                [&narrow, &full].map(|kernels| kernels[&format!("{name}_64_bf16")][key].as_f64().unwrap());
            assert!(narrow < 0.7 * full, "{name} has a {key} of {narrow} with a window, and {full} without");
        }
    }
}
