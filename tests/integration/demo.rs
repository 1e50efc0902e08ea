//! `retort demo`.

use std::process::Command;

use crate::fixtures::*;
use crate::workspace::*;

/// Prints the greedy continuation of a prompt, after checking that every tensor was loaded.
const GREEDY_SCRIPT: &str = r#"
import sys
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

path, prompt = sys.argv[1:]
model, report = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, output_loading_info=True)
assert not any(report.values()), report
tokenizer = AutoTokenizer.from_pretrained(path)
messages = [{"role": "user", "content": prompt}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
ids = model.generate(**inputs, do_sample=False, max_new_tokens=8)[0, inputs["input_ids"].shape[1]:]
print(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
"#;

#[test]
fn demo_prints_a_command_that_repeats_its_run() {
    // A directory takes precedence over the hub name.
    let workspace = Workspace::create_empty();
    TinyModel::new("llama").write(workspace.join("HuggingFaceTB/SmolLM2-135M-Instruct"));
    TinyModel::new("llama").with_seed(1).write(workspace.join("HuggingFaceTB/SmolLM2-360M-Instruct"));
    let demo = "demo --device cpu --threads 1 --dtype bfloat16 --seed 5 --out run";
    let (stdout, stderr) = expect_success(&mut create_command(&workspace, demo));
    assert_contains(&stderr, &["144 training rows, 16 held out"]);
    let losses = workspace.read_column("run/eval.jsonl", "eval_loss");
    assert!(stdout.ends_with(&format!("{:.4} before, {:.4} after\n", losses[0], losses[1])), "{stdout}");
    let command = stdout.lines().next().unwrap().strip_prefix("retort ").unwrap();
    // A resume rejects any flag or file that differs from the run's.
    let mut resume = create_command(&workspace, &format!("{command} --device cpu --out run --resume"));
    assert_contains(&expect_success(&mut resume).1, &["already finished"]);
    expect_failure(&mut create_command(&workspace, demo), &["already contains a run"]);
}

#[test]
#[ignore = "downloads two models, takes minutes a seed, and needs transformers in RETORT_PYTHON"]
fn demo_lowers_the_held_out_divergence_and_loads_in_transformers() {
    let python = std::env::var_os("RETORT_PYTHON").unwrap_or("python3".into());
    for seed in [42, 1, 2] {
        let workspace = Workspace::create_empty();
        let mut demo = create_command(&workspace, &format!("demo --out run --seed {seed}"));
        let (stdout, stderr) = expect_success(demo.env_remove("HF_HUB_OFFLINE"));
        assert_contains(&stdout, &["retort opd --student", "held-out divergence"]);
        assert_contains(&stderr, &["16 held out"]);
        let losses = workspace.read_column("run/eval.jsonl", "eval_loss");
        assert!(losses[1] < losses[0], "seed {seed}: {losses:?}");

        let prompt = "Why is grass green?";
        let script_arguments = ["-c", GREEDY_SCRIPT, "run/final", prompt];
        let (expected, _) = expect_success(Command::new(&python).current_dir(&workspace).args(script_arguments));
        let mut generate =
            create_command(&workspace, "generate --device cpu --model run/final --top-k 1 --max-gen-len 8");
        assert_eq!(expect_success(generate.args(["--prompt", prompt])).0, expected);
    }
}
