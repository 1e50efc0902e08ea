//! `retort generate`.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::fixtures::*;
use crate::workspace::*;

fn create_generate_command(workspace: &Workspace, flags: &str) -> Command {
    create_command(workspace, &format!("generate --device cpu --threads 1 --model student --max-gen-len 10 {flags}"))
}

fn generate_text(workspace: &Workspace, flags: &str) -> String {
    expect_success(&mut create_generate_command(workspace, flags)).0
}

#[test]
fn rows_keep_their_fields_and_order_and_are_scored() {
    let workspace = Workspace::create_empty();
    workspace.write_bigram_model("student", &[('x', '4'), ('4', '2'), ('y', '7')]);
    workspace
        .write_data(&[json!({"id": 9, "text": "x", "gold": "so #### 42"}), json!({"id": 3, "text": "y", "gold": 8})]);
    let totals =
        generate_text(&workspace, "--data data.jsonl --prompt-column text --answer-column gold --out rows.jsonl");
    assert_eq!(totals, "accuracy 0.5000 (1 of 2 completions), pass@1 0.5000\n");
    let [first_ids, second_ids] = ["42", "7"].map(|text| [encode_bytes(text), vec![EOS_ID]].concat());
    let expected = [
        json!({"id": 9, "text": "x", "gold": "so #### 42", "completion_ids": first_ids, "completion": "42", "is_correct": true}),
        json!({"id": 3, "text": "y", "gold": 8, "completion_ids": second_ids, "completion": "7", "is_correct": false}),
    ];
    assert_eq!(read_rows(&workspace.join("rows.jsonl")), expected);
}

#[test]
fn samples_depend_on_the_seed_and_the_generation_but_not_on_the_batch() {
    let workspace = Workspace::new(5);
    let [single, batched, reseeded] = ["--batch-size 1", "--batch-size 3", "--seed 1"]
        .map(|flags| parse_rows(&generate_text(&workspace, &format!("--data data.jsonl --num-generations 2 {flags}"))));
    assert_eq!(single, batched);
    assert_ne!(single, reseeded);
    assert_eq!(single.len(), 10);
    for [first, second] in single.as_chunks().0 {
        assert!(first["messages"] == second["messages"] && first["completion_ids"] != second["completion_ids"]);
    }
}

#[test]
fn streamed_completion_equals_the_row() {
    let workspace = Workspace::new(0);
    workspace.write_data(&[json!({"prompt": "hello"})]);
    let rows = parse_rows(&generate_text(&workspace, "--data data.jsonl --system brief --max-gen-len 40"));
    let streamed = generate_text(&workspace, "--prompt hello --system brief --max-gen-len 40");
    assert_eq!(streamed, format!("{}\n", rows[0]["completion"].as_str().unwrap()));
}

#[test]
fn existing_output_needs_overwrite_and_is_never_an_input() {
    let workspace = Workspace::new(2);
    fs::write(workspace.join("rows.jsonl"), "earlier").unwrap();
    let before = workspace.read_tree(".");
    for (flags, expected) in [
        ("--out rows.jsonl", "--overwrite"),
        ("--out data.jsonl --overwrite", "input"),
        ("--out student/config.json --overwrite", "input"),
        ("--out rows.jsonl --overwrite --answer-column absent", "absent"),
    ] {
        expect_failure(&mut create_generate_command(&workspace, &format!("--data data.jsonl {flags}")), &[expected]);
        assert!(workspace.read_tree(".") == before, "{flags} changed a file");
    }
    generate_text(&workspace, "--data data.jsonl --out rows.jsonl --overwrite");
    assert_eq!(read_rows(&workspace.join("rows.jsonl")).len(), 2);
}

#[test]
fn closed_pipe_is_quiet() {
    let workspace = Workspace::new(2);
    for flags in ["--data data.jsonl", "--prompt hello"] {
        // A child of another test holds a copy of the reader between its fork and its exec, so this may take a retry.
        let output = (0..20).find_map(|_| {
            let (reader, writer) = std::io::pipe().unwrap();
            drop(reader);
            let output = create_generate_command(&workspace, flags).stdout(writer).output().unwrap();
            (!output.status.success()).then_some(output)
        });
        let output = output.unwrap();
        assert_eq!((output.status.code(), String::from_utf8(output.stderr).unwrap()), (Some(141), String::new()));
    }
}
