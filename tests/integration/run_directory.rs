//! What a run writes, and what it may replace.

use std::fs::{self, File};

use serde_json::json;

use crate::fixtures::*;
use crate::workspace::*;

#[test]
fn run_json_has_the_resolved_settings() {
    let workspace = Workspace::new(2);
    let (stdout, _) = expect_success(&mut workspace.create_opd_command(""));
    let [name] = &workspace.list_names("runs")[..] else { panic!("expected one run") };
    assert!(name.starts_with("opd-") && workspace.join(stdout.trim()).join("model.safetensors").exists());
    let record = read_json(&workspace.join("runs").join(name).join("run.json"));
    assert_eq!([&record["format_version"], &record["device"]], [&json!(1), &json!("cpu")]);
    assert_eq!(record["version"], env!("CARGO_PKG_VERSION"));
    let expected = json!({
        "lr": 1e-3, "beta": 0.5, "lmbda": 1.0, "batch_size": 2, "epochs": 1, "seed": 42, "dtype": "float32",
        "optimizer": "adamw:eps=1e-8", "betas": [0.9, 0.999], "weight_decay": 0.01, "scheduler": "cosine:min_ratio=0.1",
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&record["settings"][key], value, "{key}");
    }
}

#[test]
fn existing_run_needs_overwrite_or_resume() {
    let workspace = Workspace::new(2);
    workspace.train("run", "");
    workspace.expect_rejection("run", "", &["--overwrite", "--resume"]);
}

#[test]
fn directory_in_use_is_rejected() {
    let workspace = Workspace::new(2);
    workspace.train("run", "");
    let lock = File::open(workspace.join("run/.lock")).unwrap();
    lock.lock().unwrap();
    for flag in ["--overwrite", "--resume"] {
        workspace.expect_rejection("run", flag, &["another process"]);
    }
}

#[test]
fn overwrite_deletes_only_files_that_retort_wrote() {
    let workspace = Workspace::new(8);
    workspace.train("run", "--save-every 1 --sample-every 1 --eval-fraction 0.25 --answer-column answer");
    let own_files = ["run/notes.txt", "run/final/model.gguf", "run/step-3/notes.txt", "run/step-9/model.safetensors"];
    for path in own_files {
        retort::formats::atomic::write_file(&workspace.join(path), path).unwrap();
    }
    workspace.train("run", "--overwrite --max-steps 1");
    for path in own_files {
        assert_eq!(fs::read_to_string(workspace.join(path)).unwrap(), path);
    }
    assert_eq!(
        workspace.list_names("run"),
        [".lock", "final", "metrics.jsonl", "notes.txt", "report.html", "run.json", "step-3", "step-9", "tensorboard"]
    );
    assert_eq!(workspace.list_names("run/step-3"), ["notes.txt"]);
    fs::remove_file(workspace.join("run/final/model.gguf")).unwrap();
    workspace.train("expected", "--max-steps 1");
    workspace.assert_same_run("run", "expected");
}

#[test]
fn files_of_another_program_are_never_replaced() {
    let workspace = Workspace::new(2);
    for (run, name) in [("first", "metrics.jsonl"), ("second", "final/model.safetensors"), ("third", "run.json")] {
        write_json(&workspace.join(run).join(name), &json!({"step": 1}));
        for flag in ["", "--overwrite", "--resume"] {
            workspace.expect_rejection(run, flag, &[run, "another --out"]);
        }
    }
}

#[test]
fn overwrite_is_rejected_if_an_input_lies_inside() {
    let workspace = Workspace::new(2);
    workspace.train("run", "");
    write_rows(workspace.join("run/more.jsonl"), &[create_chat_row("x", "y")]);
    for flags in
        ["--student run/final", "--teacher teacher/../run/final", "--data run/more.jsonl", "--eval-data run/more.jsonl"]
    {
        workspace.expect_rejection("run", &format!("--overwrite {flags}"), &["inside --out"]);
    }
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("run/final", workspace.join("link")).unwrap();
        workspace.expect_rejection("run", "--overwrite --student link", &["inside --out"]);
    }
}

#[test]
fn directory_of_shards_is_never_the_run_directory() {
    let workspace = Workspace::new(2);
    write_rows(workspace.join("shards/first.jsonl"), &[create_chat_row("x", "y")]);
    for flag in ["--data", "--eval-data"] {
        workspace.expect_rejection("shards", &format!("{flag} ./shards"), &["data shards", "another --out"]);
    }
    workspace.train("shards/run", "--data shards");
}

#[test]
fn newest_checkpoints_are_kept_as_float32_models() {
    let workspace = Workspace::new(2);
    workspace.train("run", "--max-steps 12 --save-every 2 --lr 1e-6 --dtype bfloat16");
    assert_eq!(
        workspace.list_names("run"),
        [".lock", "final", "metrics.jsonl", "report.html", "run.json", "step-10", "step-12", "tensorboard"]
    );
    let [initial, checkpoint, last] =
        ["student", "run/step-12", "run/final"].map(|model| workspace.read_weights(model));
    assert!(checkpoint == last && initial.iter().zip(&last).all(|(before, after)| before != after));
    workspace.train("continued", "--student run/step-10");
}

#[test]
fn closed_standard_error_does_not_stop_a_run() {
    let workspace = Workspace::new(4);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    expect_success(workspace.create_opd_command("--out run").stderr(writer));
    assert_eq!(workspace.read_column("run/metrics.jsonl", "step"), [1.0, 2.0]);
}
