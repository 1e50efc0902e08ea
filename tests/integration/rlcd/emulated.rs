//! RLCD on the emulated GPU.

use super::*;
use crate::emulated::collect_report;
use crate::workspace::assert_close;

#[test]
fn a_step_of_any_shape_waits_at_most_once_and_allocates_nothing() {
    let workspace = create_workspace(0);
    // Two records are a step. The first step is the smallest; later ones have the longest item, the most items with
    // the most tokens, and the most unequal lengths.
    let (one, all) = (json!({"late": true}), json!({"team": "red", "size": 1, "late": false}));
    let shapes = [(1, &one), (2, &one), (200, &one), (3, &all), (40, &all), (47, &all), (0, &one), (199, &one)];
    workspace.write_data(&shapes.map(|(length, labels)| json!({"state": "x".repeat(length), "expected": labels})));
    let [short, long] = [1, 4].map(|step_count| {
        let flags = "--out run --overwrite --no-shuffle --batch-size 1 --accumulation-steps 2 --group 8";
        collect_report(&workspace, 90, &format!("rlcd {INPUT_FLAGS} {flags} --max-steps {step_count}"))
    });
    assert_eq!(workspace.read_column("run/metrics.jsonl", "item_count"), [2.0, 4.0, 6.0, 2.0]);
    let sync_count = long["host_sync_count"].as_u64().unwrap() - short["host_sync_count"].as_u64().unwrap();
    assert!((1..=3).contains(&sync_count), "3 steps waited {sync_count} times");
    assert_eq!(long["allocation_count"], short["allocation_count"]);
}

#[test]
#[ignore = "downloads ModernBERT-base, and emulates a step of it"]
fn a_bfloat16_step_of_modernbert_base_agrees_with_the_cpu() {
    let workspace = create_workspace(1);
    let arguments =
        format!("rlcd {INPUT_FLAGS} --model answerdotai/ModernBERT-base --max-steps 1 --save-dtype bfloat16");
    expect_success(
        create_command(&workspace, &format!("{arguments} --device cpu --out cpu")).env_remove("HF_HUB_OFFLINE"),
    );
    collect_report(&workspace, 90, &format!("{arguments} --dtype bfloat16 --out emulated"));
    for key in ["reward", "grad_norm"] {
        let [actual, expected] =
            ["emulated", "cpu"].map(|run| workspace.read_column(&format!("{run}/metrics.jsonl"), key));
        assert_close(&actual, &expected, 0.05);
    }
}
