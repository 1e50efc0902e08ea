//! `retort pretrain`, `sft` and `dpo`.

mod adapters;
mod algorithms;
mod caches;
mod data;
mod khaosz;
mod memory;
mod originals;
mod tokenizer;
mod training;

use std::process::Command;

use serde_json::{Value, json};

use crate::fixtures::*;
use crate::workspace::Workspace;

/// Each job with its data. Later flags override these.
pub const PRETRAIN: &str = "pretrain --data text.txt --block-size 12";
pub const SFT: &str = "sft --data chats.jsonl";
pub const DPO: &str = "dpo --data pairs.jsonl";
const JOBS: [&str; 3] = [PRETRAIN, SFT, DPO];
/// The update is the gradient times `--lr`.
pub const PLAIN_SGD: &str =
    "--optimizer sgd --momentum 0 --scheduler constant --weight-decay 0 --grad-clip 0 --no-shuffle";

/// Has `model` and the data of `JOBS`, 10 rows each.
pub fn create_workspace(model: TinyModel) -> Workspace {
    let workspace = Workspace::create_empty();
    model.write(workspace.join("model"));
    let lines = (0..10).map(|index| format!("{index} squared is {}{}\n", index * index, "!".repeat(index % 4)));
    std::fs::write(workspace.join("text.txt"), lines.collect::<String>()).unwrap();
    write_rows(workspace.join("chats.jsonl"), &create_chat_rows(10));
    let create_pair = |index: usize| json!({"prompt": format!("{index}?"), "chosen": " yes".repeat(1 + index % 3), "rejected": " no"});
    write_rows(workspace.join("pairs.jsonl"), &Vec::from_iter((0..10).map(create_pair)));
    workspace
}

fn create_job_command(workspace: &Workspace, job: &str, flags: &str) -> Command {
    create_command(workspace, &format!("{job} --model model --device cpu --threads 1 {flags}"))
}

/// Runs a job that must succeed, and returns its standard error.
pub fn train(workspace: &Workspace, job: &str, run: &str, flags: &str) -> String {
    expect_success(&mut create_job_command(workspace, job, &format!("--out {run} {flags}"))).1
}

pub fn read_metric(workspace: &Workspace, run: &str, key: &str) -> Vec<f64> {
    workspace.read_column(&format!("{run}/metrics.jsonl"), key)
}

pub fn render(workspace: &Workspace, job: &str, flags: &str) -> Vec<Value> {
    parse_rows(&expect_success(&mut create_job_command(workspace, &format!("render {job}"), flags)).0)
}

/// Asserts that a run which continues from step 2 has the bits of an uninterrupted one. Leaves the latter in `whole`.
pub fn assert_resume_is_exact(workspace: &Workspace, job: &str, flags: &str) {
    let flags = format!("--overwrite --save-every 2 --max-checkpoints 9 {flags}");
    train(workspace, job, "whole", &flags);
    let _ = std::fs::remove_dir_all(workspace.join("resumed"));
    let stderr = train(workspace, job, "resumed", &flags.replace("--overwrite", "--resume whole/step-2"));
    assert_contains(&stderr, &["resuming from"]);
    workspace.assert_same_run("resumed", "whole");
}
