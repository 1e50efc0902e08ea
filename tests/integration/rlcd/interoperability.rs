//! Saved models answer in the `laya` package as they do in `retort predict`.

use std::fs;

use super::*;

/// Asserts that `laya_client.py MODE` gives the probabilities of `predict` for the texts of `gold.jsonl`.
fn assert_same_probabilities(workspace: &Workspace, mode: &str, model: &str) {
    let mut command = Command::new(std::env::var("RETORT_PYTHON").expect("scripts/test --slow sets RETORT_PYTHON"));
    command.arg(get_repository_path("tests/integration/rlcd/laya_client.py"));
    command.args([mode, model, "gold.jsonl"]).current_dir(workspace).env("HF_HUB_OFFLINE", "1");
    let actual_rows = parse_rows(&expect_success(&mut command).0);
    let expected_rows = collect_rows(workspace, &format!("predict --model {model} --data gold.jsonl"));
    assert_eq!(actual_rows.len(), expected_rows.len());
    for (actual, expected) in actual_rows.iter().zip(&expected_rows) {
        for (name, answer) in expected["answers"].as_object().unwrap() {
            let (actual, expected) = (parse_numbers(&actual[name]), parse_numbers(&answer["probabilities"]));
            let is_close = actual.iter().zip(&expected).all(|(actual, expected)| (actual - expected).abs() < 1e-3);
            assert!(is_close && actual.len() == expected.len(), "{model}, {name}: {actual:?} != {expected:?}");
        }
    }
}

#[test]
#[ignore = "needs PyTorch and laya"]
fn laya_loads_final_and_best_with_the_probabilities_of_predict() {
    let workspace = create_workspace(30);
    write_encoder(&workspace.join("bare"), true);
    train_model(&workspace, "run", "--gold gold.jsonl --epochs 10 --max-len 70 --save-dtype float16");
    train_model(&workspace, "new", "--gold gold.jsonl --epochs 10 --model bare");
    for model in ["run/final", "run/best", "new/final"] {
        assert_same_probabilities(&workspace, "load", model);
    }
}

/// Follows docs/rlcd.md.
#[test]
#[ignore = "needs PyTorch and laya"]
fn layas_server_answers_with_a_model_that_is_trained_on_a_csv_file() {
    let workspace = create_workspace(0);
    write_encoder(&workspace.join("bare"), true);
    let format_row = |record: &Value| format!("{},{}\n", record["state"], record["expected"]["team"]);
    let rows: String = create_records(0..300).iter().map(format_row).collect();
    fs::write(workspace.join("tickets.csv"), format!("text,label\n{rows}")).unwrap();
    expect_success(&mut create_cpu_command(
        &workspace,
        "rlcd --model bare --data tickets.csv --out runs/tickets --lr 3e-4",
    ));
    assert_same_probabilities(&workspace, "serve", "runs/tickets/best");
}
