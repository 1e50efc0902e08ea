//! LoRA.

use super::training::assert_gpu_matches_cpu;
use super::*;
use crate::emulated::collect_report;
use crate::workspace::assert_close;

/// Trains `adapter/final` far enough that both of its factors matter.
fn create_adapter(workspace: &Workspace, flags: &str) {
    train(workspace, SFT, "adapter", &format!("--lora-rank 3 --lr 0.02 --max-steps 2 {flags}"));
}

fn merge_adapter(workspace: &Workspace, base: &str, adapter: &str) {
    expect_success(&mut create_command(
        workspace,
        &format!("export --model {base} --adapter {adapter} --format merged --out merged --overwrite"),
    ));
}

#[test]
fn a_new_adapter_changes_nothing_and_is_stored_as_peft_stores_it() {
    let workspace = create_workspace(TinyModel::new("qwen2"));
    train(&workspace, SFT, "plain", "--max-steps 1");
    train(
        &workspace,
        SFT,
        "run",
        "--max-steps 1 --lr 0 --lora-rank 4 --lora-targets v_proj,1.mlp.down_proj --lora-dropout 0.5",
    );
    assert_eq!(read_metric(&workspace, "run", "loss"), read_metric(&workspace, "plain", "loss"));
    let expected = json!({
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "lora_dropout": 0.5,
        "target_modules": ["v_proj", "1.mlp.down_proj"], "bias": "none", "base_model_name_or_path": "model",
    });
    assert_eq!(read_json(&workspace.join("run/final/adapter_config.json")), expected);
    let tensors = read_tensors(&workspace.join("run/final/adapter_model.safetensors"));
    let modules = [("0.self_attn.v_proj", 64, 32), ("1.mlp.down_proj", 96, 64), ("1.self_attn.v_proj", 64, 32)];
    assert_eq!(tensors.len(), 2 * modules.len());
    for ([down, up], (module, input_size, output_size)) in tensors.as_chunks().0.iter().zip(modules) {
        assert_eq!(down.name, format!("base_model.model.model.layers.{module}.lora_A.weight"));
        assert_eq!([&down.shape, &up.shape], [&[4, input_size], &[output_size, 4]]);
        let max = down.values.iter().fold(0.0, |max, value| value.abs().max(max)) * (input_size as f32).sqrt();
        assert!(0.9 < max && max <= 1.0 && up.values.iter().all(|&value| value == 0.0));
    }
}

#[test]
fn an_adapter_has_its_gradient_and_equals_the_merged_model() {
    for model in [TinyModel::new("qwen2"), TinyModel::new("qwen3_moe").set("num_experts_per_tok", 4)] {
        let workspace = create_workspace(model);
        create_adapter(&workspace, "--lora-alpha 5");
        edit_json(&workspace.join("adapter/final/adapter_config.json"), |config| config["use_rslora"] = true.into());
        let [masked_loss, loss] = ["0.3 --algorithm activation_checkpointing", "0"].map(|dropout| {
            let flags = format!("{PLAIN_SGD} --overwrite --max-steps 1 --lr 1e-3 --lora-dropout {dropout} --adapter");
            train(&workspace, SFT, "before", &format!("{flags} adapter/final"));
            // The masks depend neither on the weights nor on the batches.
            train(&workspace, SFT, "after", &format!("{flags} before/final"));
            let [losses, norms] =
                ["loss", "grad_norm"].map(|key| ["before", "after"].map(|run| read_metric(&workspace, run, key)[0]));
            assert_close(&[(losses[0] - losses[1]) / 1e-3], &[norms[0] * norms[1]], 0.01);
            losses[0]
        });
        merge_adapter(&workspace, "model", "adapter/final");
        train(&workspace, SFT, "check", "--model merged --max-steps 1 --no-shuffle");
        assert_close(&read_metric(&workspace, "check", "loss"), &[loss], 1e-5);
        assert!((masked_loss - loss).abs() > 1e-3);
    }
}

#[test]
fn adapters_resume_exactly_and_run_on_the_gpu() {
    let workspace = create_workspace(TinyModel::new("qwen3"));
    create_adapter(&workspace, "--lora-dropout 0.2");
    for job in [SFT, DPO] {
        assert_resume_is_exact(
            &workspace,
            job,
            "--adapter adapter/final --lr 1e-3 --batch-size 3 --eval-fraction 0.2 --dtype bfloat16",
        );
        assert_gpu_matches_cpu(&workspace, job, "--adapter adapter/final --lr 1e-3");
    }
    // The reference has the adapter too, and a checkpoint is an adapter.
    assert_close(&read_metric(&workspace, "whole", "loss")[..1], &[std::f64::consts::LN_2], 1e-12);
    merge_adapter(&workspace, "model", "whole/step-2");
}

#[test]
fn the_frozen_base_has_no_gradient_state_or_float32_copy() {
    let vocab_size = 8000;
    let workspace = create_workspace(TinyModel::new("llama").set("vocab_size", vocab_size));
    workspace.write_data(&[json!({"text": "a"})]);
    let [full, adapted] = ["", "--lora-rank 1"].map(|flags| {
        collect_report(
                &workspace,
                90,
                &format!("sft --model model --data data.jsonl --out run --overwrite {flags}"),
            )["peak_bytes"]
                .as_u64()
                .unwrap()
    });
    // The embedding and the head each save a master copy, a gradient and two moments.
    assert!(full - adapted >= 2 * vocab_size * 64 * 16, "{full}, {adapted}");
}

#[test]
fn distillation_samples_from_the_adapted_student() {
    let workspace = Workspace::new(4);
    let flags = "--eval-fraction 0.25 --sample-every 1 --no-shuffle --batch-size 3";
    workspace.train("first", &format!("{flags} --lora-rank 2 --lr 0.05 --max-steps 2"));
    merge_adapter(&workspace, "student", "first/final");
    workspace.train("adapted", &format!("{flags} --adapter first/final --max-steps 1"));
    workspace.train("check", &format!("{flags} --student merged --max-steps 1"));
    let [first, adapted, merged] =
        ["first", "adapted", "check"].map(|run| workspace.read_untimed_rows(&format!("{run}/samples.jsonl")));
    assert!(adapted == merged && adapted[0] != first[0]);
    assert_close(&read_metric(&workspace, "adapted", "loss"), &read_metric(&workspace, "check", "loss"), 1e-4);
    let [first, merged] =
        ["first", "check"].map(|run| workspace.read_column(&format!("{run}/eval.jsonl"), "eval_loss"));
    assert_close(&first[1..], &merged[..1], 1e-4);
    let command =
        "opd --student student --teacher teacher --data data.jsonl --max-gen-len 12 --adapter first/final --out gpu";
    collect_report(&workspace, 90, &format!("{command} {flags} --max-steps 1 --dtype float32"));
    assert_close(&read_metric(&workspace, "gpu", "loss"), &read_metric(&workspace, "check", "loss"), 1e-3);
}

#[test]
fn unsupported_adapters_are_rejected_by_name() {
    let workspace = create_workspace(TinyModel::new("llama"));
    create_adapter(&workspace, "");
    let (path, flags) = (workspace.join("adapter/final/adapter_config.json"), "--out run --adapter adapter/final");
    let original = read_json(&path);
    for (key, value, expected) in [
        ("use_dora", json!(true), "use_dora"),
        ("modules_to_save", json!(["lm_head"]), "modules_to_save"),
        ("rank_pattern", json!({"q_proj": 2}), "rank_pattern"),
        ("init_lora_weights", json!("pissa"), "init_lora_weights"),
        ("r", json!(4), "has shape [3, 64]"),
    ] {
        edit_json(&path, |config| config[key] = value);
        expect_failure(&mut create_job_command(&workspace, SFT, flags), &["adapter/final", expected]);
        write_json(&path, &original);
    }
    TinyModel::new("llama").set("num_hidden_layers", 1).write(workspace.join("shallow"));
    expect_failure(
        &mut create_job_command(&workspace, SFT, &format!("{flags} --model shallow")),
        &["layers.1", "unexpected"],
    );
    expect_failure(
        &mut create_job_command(&workspace, SFT, "--lora-rank 2 --lora-targets proj"),
        &["--lora-targets", "q_proj"],
    );
    expect_failure(
        &mut create_command(&workspace, "generate --model adapter/final --prompt a --device cpu"),
        &["--format merged"],
    );
}
