//! Temperatures, abstention, and whether the probabilities are the true ones.

use super::*;
use crate::workspace::assert_close;

/// The probability of yes in each of two groups of texts.
const RATES: [f64; 2] = [0.7, 0.9];

/// Returns distinct texts, alternately of each group, with hard labels that are drawn at its rate.
fn create_noisy_records(indices: std::ops::Range<u64>) -> Vec<Value> {
    let key = RandomKey::derive(0, Purpose::Synthetic, 0, 0, 0);
    let create_record = |index: u64| {
        let group = index as usize % 2;
        let state = format!("{} {:06x}", ["AAAAAA", "ZZZZZZ"][group], key.generate_bits(index + (1 << 32)) >> 40);
        json!({"state": state, "expected": {"late": key.generate_uniform(index) < RATES[group]}})
    };
    indices.map(create_record).collect()
}

/// Returns the mean NLL of `late` at `factor` times the model's temperature.
fn compute_nll(workspace: &Workspace, model: &str, data: &str, factor: f64) -> f64 {
    let rows = collect_rows(workspace, &format!("predict --model {model} --data {data}"));
    let compute_item_nll = |(row, record): (&Value, Value)| {
        let weights = parse_numbers(&row["answers"]["late"]["probabilities"]);
        let index = usize::from(record["expected"]["late"] == true);
        (weights[1 - index] / weights[index]).powf(factor.recip()).ln_1p()
    };
    rows.iter().zip(read_rows(&workspace.join(data))).map(compute_item_nll).sum::<f64>() / rows.len() as f64
}

#[test]
fn probabilities_are_the_true_ones_by_default_and_abstention_meets_its_error() {
    let workspace = create_workspace(0);
    write_json(&workspace.join("questions.json"), &json!({"late": create_questions()["late"]}));
    workspace.write_data(&create_noisy_records(0..4000));
    write_rows(workspace.join("calibration.jsonl"), &create_noisy_records(4000..6000));
    write_rows(workspace.join("test.jsonl"), &create_noisy_records(6000..6400));
    let messages = train_model(&workspace, "run", "--calibration-data calibration.jsonl --target-error 0.15");
    assert_contains(&messages, &["objective proper", "final: noul:2 abstains below", "coverage"]);
    let rows = collect_rows(&workspace, "predict --model run/final --data test.jsonl");
    for (group, rate) in RATES.into_iter().enumerate() {
        let probabilities = rows[group..].iter().step_by(2).map(|row| &row["answers"]["late"]["probabilities"][1]);
        let mean = probabilities.map(|probability| probability.as_f64().unwrap()).sum::<f64>() / 200.0;
        assert!((mean - rate).abs() < 0.05, "the mean probability is {mean}; expected {rate}");
    }

    assert!(read_config(&workspace, "run/final")["temperature_by_options"]["noul:2"].is_f64());
    let rows = collect_rows(&workspace, "predict --model run/final --data calibration.jsonl");
    let pairs = rows.iter().map(|row| &row["answers"]["late"]).zip(create_noisy_records(4000..6000));
    let accepted = pairs.filter(|(answer, _)| answer["is_abstained"] == false);
    let errors: Vec<_> = accepted.map(|(answer, record)| answer["answer"] != record["expected"]["late"]).collect();
    let error_rate = errors.iter().filter(|&&is_error| is_error).count() as f64 / errors.len() as f64;
    assert!((1000..2000).contains(&errors.len()) && error_rate <= 0.15, "{} answers, error {error_rate}", errors.len());
}

#[test]
fn memorized_items_are_never_used_for_calibration() {
    let workspace = create_workspace(0);
    workspace.write_data(&create_noisy_records(0..40));
    write_rows(workspace.join("gold.jsonl"), &create_noisy_records(40..240));
    let flags = "--batch-size 8 --epochs 100 --no-augment --dropout 0";
    assert_contains(&train_model(&workspace, "none", flags), &["uncalibrated"]);
    assert!(compute_nll(&workspace, "none/final", "data.jsonl", 1.0) < 0.1, "the items are not memorized");
    assert_eq!(read_config(&workspace, "none/final")["temperature"], json!([1.0, 1.0, 1.0]));
    assert!(!workspace.join("none/eval.jsonl").exists());

    assert_contains(&train_model(&workspace, "run", &format!("{flags} --gold gold.jsonl")), &["cross-fitted"]);
    assert!(read_config(&workspace, "run/final")["temperature"][2].as_f64().unwrap() > 2.0);
    let [sharper, fitted] = [0.9, 1.0].map(|factor| compute_nll(&workspace, "run/final", "gold.jsonl", factor));
    assert!(fitted < sharper, "{fitted} >= {sharper}");
    for flag in ["--gold", "--calibration-data"] {
        let mut command = create_rlcd_command(&workspace, &format!("--out leaked {flag} data.jsonl"));
        expect_failure(&mut command, &["no training record is left", flag]);
    }
}

#[test]
fn copies_of_held_out_states_are_not_trained_on() {
    let workspace = create_workspace(0);
    workspace.write_data(&[create_noisy_records(0..100), create_noisy_records(0..100)].concat());
    assert_contains(&train_model(&workspace, "run", "--max-steps 1"), &["are dropped", "fewer than 100 items"]);
    let record = read_json(&workspace.join("run/run.json"));
    let training_count = record["training_row_count"].as_u64().unwrap();
    assert!(record["held_out_row_count"] == 20 && training_count < 180 && training_count.is_multiple_of(2), "{record}");
}

#[test]
fn predict_prefers_a_buckets_temperature_and_clamps() {
    let workspace = create_workspace(1);
    edit_json(&workspace.join("laya/rl_agent_config.json"), |config| config["temperature"] = json!([2.0, 1.5, 0.1]));
    let answers = &collect_rows(&workspace, &format!("predict {INPUT_FLAGS}"))[0]["answers"];
    for (name, temperature) in [("team", 3.0), ("size", 1.5), ("late", 0.5)] {
        let [logits, probabilities] = ["logits", "probabilities"].map(|key| parse_numbers(&answers[name][key]));
        assert_close(&[(logits[0] - logits[1]) / (probabilities[0] / probabilities[1]).ln()], &[temperature], 1e-6);
        assert!(answers[name].get("is_abstained").is_none());
    }
}
