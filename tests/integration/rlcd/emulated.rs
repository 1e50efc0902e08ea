//! RLCD on the emulated GPU.

use super::*;
use crate::emulated::collect_report;
use crate::workspace::assert_close;

#[test]
fn a_step_waits_at_most_once_and_allocates_nothing() {
    let workspace = create_workspace(4);
    let [short, long] = [1, 4].map(|step_count| {
        let flags =
            format!("--out run --overwrite --batch-size 1 --accumulation-steps 2 --group 8 --max-steps {step_count}");
        collect_report(&workspace, 90, &format!("rlcd {INPUT_FLAGS} {flags}"))
    });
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
