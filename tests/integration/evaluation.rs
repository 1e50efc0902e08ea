//! Held-out rows, evaluation and task accuracy.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::fixtures::*;
use crate::workspace::*;

/// Trains one row a step, and returns the prompts that were trained on, and standard error.
fn collect_trained_prompts(workspace: &Workspace, flags: &str) -> (Vec<String>, String) {
    let stderr =
        workspace.train("run", &format!("--overwrite --batch-size 1 --max-gen-len 1 --sample-every 1 {flags}"));
    let rows = read_rows(&workspace.join("run/samples.jsonl"));
    (rows.iter().map(|row| row["prompt"].as_str().unwrap().to_owned()).collect(), stderr)
}

#[test]
fn default_holds_out_rows_from_200_up() {
    for (row_count, expected) in [(199, "199 training rows, 0 held out"), (200, "190 training rows, 10 held out")] {
        let workspace = Workspace::new(row_count);
        assert_contains(&workspace.train("run", "--max-steps 1"), &[expected]);
        assert_eq!(workspace.join("run/eval.jsonl").exists(), row_count == 200);
    }
}

#[test]
fn held_out_rows_follow_the_seed_and_are_never_trained_on() {
    let workspace = Workspace::new(12);
    let [first, repeated, second] = [1, 1, 2].map(|seed| {
        let (prompts, _) =
            collect_trained_prompts(&workspace, &format!("--eval-fraction 0.5 --epochs 2 --seed {seed}"));
        HashSet::<_>::from_iter(prompts)
    });
    assert!(first.len() == 6 && first == repeated && first != second, "{first:?} {second:?}");
}

#[test]
fn training_rows_with_a_held_out_prompt_are_dropped_and_counted() {
    let workspace = Workspace::new(0);
    workspace.write_data(&["x", "y", "x", "z"].map(|question| create_chat_row(question, "training")));
    write_rows(workspace.join("held.jsonl"), &[json!({"prompt": "x"})]);
    let (prompts, stderr) = collect_trained_prompts(&workspace, "--eval-data held.jsonl --no-shuffle");
    assert_eq!(prompts, ["<s>u:y</s>a:", "<s>u:z</s>a:"]);
    assert_contains(&stderr, &["2 training rows are dropped"]);
    // Prompts that are equal only after truncation are different rows.
    assert_eq!(collect_trained_prompts(&workspace, "--eval-data held.jsonl --max-seq-len 2").0.len(), 2);
    workspace.expect_rejection("new", "--eval-data data.jsonl", &["no training row", "--eval-data"]);

    workspace.write_data(&["x", "y", "x", "y"].map(|question| create_chat_row(question, "training")));
    let (prompts, _) = collect_trained_prompts(&workspace, "--eval-fraction 0.25");
    assert!(prompts.len() == 2 && prompts[0] == prompts[1], "{prompts:?}");
}

#[test]
fn evaluations_use_the_same_random_numbers_and_do_not_alter_training() {
    let workspace = Workspace::new(8);
    workspace.train("frozen", "--eval-fraction 0.25 --max-steps 5 --eval-every 2 --lr 0");
    assert_eq!(workspace.read_column("frozen/eval.jsonl", "step"), [0.0, 2.0, 4.0, 5.0]);
    let losses = workspace.read_column("frozen/eval.jsonl", "eval_loss");
    assert!(losses[0] > 0.0 && losses.iter().all(|&loss| loss == losses[0]), "{losses:?}");

    workspace.train("often", "--eval-fraction 0.25 --eval-every 1");
    workspace.train("rarely", "--eval-fraction 0.25");
    assert!(workspace.read_weights("often/final") == workspace.read_weights("rarely/final"));
    let metrics = read_rows(&workspace.join("often/metrics.jsonl"));
    let last_loss = workspace.read_column("often/eval.jsonl", "eval_loss")[3];
    assert_eq!(metrics.iter().map(|row| row["eval_loss"].as_f64()).collect::<Vec<_>>(), [None, None, Some(last_loss)]);
}

#[test]
fn off_policy_evaluation_is_the_training_loss_of_the_fixed_completions() {
    let workspace = Workspace::new(5);
    workspace.train("trained", "--lmbda 0 --batch-size 5");
    write_rows(workspace.join("held.jsonl"), &create_chat_rows(5));
    workspace.write_data(&[create_chat_row("x", "y"), create_chat_row("y", "z")]);
    workspace.train("evaluated", "--lmbda 0 --eval-data held.jsonl");
    for (key, expected_key) in [("eval_loss", "gkd_loss"), ("forward_kl", "forward_kl"), ("reverse_kl", "reverse_kl")] {
        let expected = workspace.read_column("trained/metrics.jsonl", expected_key);
        assert_close(&workspace.read_column("evaluated/eval.jsonl", key)[..1], &expected, 1e-5);
    }
}

#[test]
fn accuracy_is_logged_and_best_keeps_the_most_accurate_model() {
    let workspace = Workspace::create_empty();
    workspace.write_bigram_model("student", &[('x', '1'), ('y', '2')]);
    workspace.write_bigram_model("teacher", &[('x', '1'), ('y', '3')]);
    workspace.write_data(&[json!({"prompt": "training y"})]);
    // The student either gains the answer to y, or loses it.
    for (answer, expected_accuracies) in [(3, [0.5, 1.0]), (2, [1.0, 0.5])] {
        let rows =
            [("x", 1), ("y", answer)].map(|(prompt, answer)| json!({"prompt": prompt, "reward": {"truth": answer}}));
        write_rows(workspace.join("held.jsonl"), &rows);
        let scoring = "--answer-column reward.truth --num-generations 2 --top-k 1 --max-gen-len 4";
        let training =
            "--overwrite --eval-data held.jsonl --beta 0 --optimizer sgd --momentum 0 --lr 0.2 --max-steps 40";
        workspace.train("run", &format!("{training} {scoring}"));
        for key in ["accuracy", "pass_at_k"] {
            assert_eq!(workspace.read_column("run/eval.jsonl", key), expected_accuracies);
        }
        let rows = read_rows(&workspace.join("run/eval.jsonl"));
        assert_eq!(
            [&rows[0]["teacher_accuracy"], &rows[1]["teacher_accuracy"]],
            [&json!(expected_accuracies[1]), &Value::Null]
        );
        let command = format!("generate --device cpu --model run/best --data held.jsonl {scoring}");
        assert_contains(&expect_success(&mut create_command(&workspace, &command)).1, &["accuracy 1.0000 (4 of 4"]);
        let files = ["run/best", "run/final"].into_iter().flat_map(|path| workspace.read_tree(path).into_values());
        assert!(files.into_iter().all(|content| !String::from_utf8_lossy(&content).contains("training y")));
    }
}
