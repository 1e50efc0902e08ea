//! The mathematics of a distillation step, through the command line.

use std::f64::consts::PI;

use serde_json::json;

use crate::fixtures::*;
use crate::workspace::*;

const PLAIN_SGD: &str = "--optimizer sgd --momentum 0 --weight-decay 0 --grad-clip 0 --scheduler constant --no-shuffle";

#[test]
fn divergence_falls_on_and_off_policy() {
    let workspace = Workspace::new(12);
    for lmbda in [0, 1] {
        workspace.train("run", &format!("--overwrite --lmbda {lmbda} --eval-fraction 0.25 --max-steps 20 --lr 3e-3"));
        let losses = workspace.read_column("run/eval.jsonl", "eval_loss");
        assert!(losses[1] < 0.9 * losses[0], "--lmbda {lmbda}: {losses:?}");
    }
}

#[test]
fn accumulation_equals_one_batch_including_the_partial_last_step() {
    let workspace = Workspace::new(7);
    for flags in ["--lmbda 0", "--lmbda 1 --num-generations 2"] {
        workspace.train("whole", &format!("{PLAIN_SGD} --overwrite --lr 0.1 {flags} --batch-size 4"));
        workspace
            .train("split", &format!("{PLAIN_SGD} --overwrite --lr 0.1 {flags} --batch-size 2 --accumulation-steps 2"));
        assert_eq!(workspace.read_column("split/metrics.jsonl", "step"), [1.0, 2.0]);
        for key in ["loss", "grad_norm", "forward_kl", "reverse_kl", "entropy", "valid_tokens", "token_count"] {
            let [split, whole] =
                ["split", "whole"].map(|run| workspace.read_column(&format!("{run}/metrics.jsonl"), key));
            assert_close(&split, &whole, 1e-4);
        }
        let [initial, split, whole] =
            ["student", "split/final", "whole/final"].map(|model| workspace.read_weights(model));
        assert!(compute_distance(&split, &whole) < 1e-3 * compute_distance(&initial, &whole));
    }
}

#[test]
fn max_steps_counts_optimizer_steps_over_all_epochs_and_each_logs_its_own_rate() {
    let workspace = Workspace::new(5);
    let flags = "--lmbda 0 --overwrite --accumulation-steps 2";
    for (limits, step_count) in [("--max-steps 5", 5), ("--epochs 2 --max-steps 5", 4), ("--epochs 3 --max-steps 0", 6)]
    {
        workspace.train("run", &format!("{flags} {limits}"));
        let compute_rate = |index| 1e-3 * (0.1 + 0.45 * (1.0 + (PI * f64::from(index) / f64::from(step_count)).cos()));
        let expected: Vec<_> = (0..step_count).map(compute_rate).collect();
        assert_close(&workspace.read_column("run/metrics.jsonl", "lr"), &expected, 1e-12);
    }
}

#[test]
fn each_epoch_is_a_new_permutation_of_all_rows() {
    let workspace = Workspace::new(8);
    workspace.train("run", "--lmbda 0 --batch-size 1 --epochs 2 --sample-every 1");
    let mut prompts: Vec<_> =
        read_rows(&workspace.join("run/samples.jsonl")).iter().map(|row| row["prompt"].to_string()).collect();
    let (first, second) = prompts.split_at_mut(8);
    assert_ne!(first, second);
    first.sort();
    second.sort();
    assert!(first == second && first.array_windows().all(|[left, right]| left != right), "{prompts:?}");
}

#[test]
fn micro_batches_draw_their_policy_independently() {
    let workspace = Workspace::new(8);
    workspace.train("run", "--lmbda 0.25 --batch-size 1 --accumulation-steps 8 --max-steps 12 --max-gen-len 2");
    let fractions = workspace.read_column("run/metrics.jsonl", "on_policy");
    let mean = fractions.iter().sum::<f64>() / 12.0;
    // Three standard deviations of the mean of 96 draws.
    assert!((mean - 0.25).abs() < 0.133 && fractions.iter().all(|&fraction| fraction < 1.0), "{fractions:?}");
}

#[test]
fn generations_multiply_rollouts_but_not_fixed_completions() {
    let workspace = Workspace::new(2);
    let stderr = workspace.train("on", "--num-generations 3 --max-gen-len 1");
    assert_contains(&stderr, &["6 of 6", "--max-gen-len"]);
    workspace.train("off", "--num-generations 3 --max-gen-len 1 --lmbda 0");
    let [on, off] = ["on", "off"].map(|run| read_rows(&workspace.join(run).join("metrics.jsonl")).remove(0));
    assert_eq!([&on["valid_tokens"], &off["valid_tokens"]], [6, 2]);
    assert_eq!([&on["truncated_fraction"], &off["truncated_fraction"], &off["rollout_seconds"]], [1.0, 0.0, 0.0]);
}

#[test]
fn embedding_scale_changes_only_the_embedding_update() {
    let workspace = Workspace::new(2);
    workspace.train("plain", &format!("{PLAIN_SGD} --lmbda 0 --lr 0.1"));
    workspace.train("scaled", &format!("{PLAIN_SGD} --lmbda 0 --lr 0.1 --embedding-lr-scale 0.25"));
    let [initial, plain, scaled] =
        ["student", "plain/final", "scaled/final"].map(|model| workspace.read_weights(model));
    for (index, tensor) in initial.iter().enumerate() {
        let get_update = |model: &[NamedTensor]| compute_distance(&model[index..=index], &initial[index..=index]);
        let expected = if tensor.name == "model.embed_tokens.weight" { 0.25 } else { 1.0 };
        assert_close(&[get_update(&scaled) / get_update(&plain)], &[expected], 1e-3);
    }
}

#[test]
fn differently_padded_vocabularies_train_as_if_cut_to_the_smaller() {
    let workspace = Workspace::new(4);
    for (student_size, teacher_size) in [(264, 280), (280, 264)] {
        for (model, size, seed) in [("student", student_size, 0), ("teacher", teacher_size, 1)] {
            TinyModel::new("qwen3").with_seed(seed).set("vocab_size", size).write(workspace.join(model));
            // Weights are a function of their index, so this model is a prefix of the other.
            TinyModel::new("qwen3")
                .with_seed(seed)
                .set("vocab_size", 264)
                .write(workspace.join(&format!("cut_{model}")));
        }
        workspace.train("padded", "--overwrite");
        workspace.train("cut", "--overwrite --student cut_student --teacher cut_teacher");
        let [padded, cut] = ["padded", "cut"].map(|run| workspace.read_column(&format!("{run}/metrics.jsonl"), "loss"));
        assert_close(&padded, &cut, 1e-4);
        assert_eq!(workspace.read_weights("padded/final")[0].shape, [student_size, 64]);
    }
}

#[test]
fn ids_without_a_token_are_never_sampled() {
    let workspace = Workspace::create_empty();
    workspace.write_bigram_model("student", &[('x', 'a')]);
    workspace.write_bigram_model("teacher", &[('x', 'b')]);
    edit_json(&workspace.join("student/config.json"), |config| config["vocab_size"] = json!(TOKEN_COUNT + 1));
    edit_json(&workspace.join("teacher/config.json"), |config| config["vocab_size"] = json!(TOKEN_COUNT + 1));
    for model in ["student", "teacher"] {
        // The extra id has by far the highest logit.
        workspace.edit_weights(model, |tensors| {
            for tensor in tensors.iter_mut().filter(|tensor| tensor.shape[0] == TOKEN_COUNT) {
                tensor.shape[0] += 1;
                tensor.values.extend([4.0; 64]);
            }
        });
    }
    workspace.write_data(&[json!({"prompt": "x"})]);
    workspace.train("run", "--sample-every 1");
    assert_eq!(
        read_rows(&workspace.join("run/samples.jsonl")),
        [json!({"step": 1, "prompt": "<s>x", "completion": "a"})]
    );
    let (stdout, _) =
        expect_success(&mut create_command(&workspace, "generate --device cpu --model student --prompt x"));
    assert_eq!(stdout, "a\n");
}

#[test]
fn eos_is_a_loss_token_when_it_is_also_the_pad_token() {
    let workspace = Workspace::new(0);
    let use_eos_as_pad =
        || edit_json(&workspace.join("student/tokenizer_config.json"), |config| config["pad_token"] = json!("</s>"));
    use_eos_as_pad();
    workspace.write_data(&[create_chat_row("x", "a"), create_chat_row("y", "abc")]);
    workspace.train("fixed", "--lmbda 0");
    assert_eq!(workspace.read_column("fixed/metrics.jsonl", "valid_tokens"), [6.0]);
    // Each prompt is BOS, "u:x", EOS and "a:".
    assert_eq!(workspace.read_column("fixed/metrics.jsonl", "token_count"), [20.0]);

    workspace.write_bigram_model("student", &[('x', 'c'), ('y', 'a'), ('a', 'b'), ('b', 'c')]);
    use_eos_as_pad();
    workspace.write_data(&[json!({"prompt": "x"}), json!({"prompt": "y"})]);
    workspace.train("sampled", "");
    assert_eq!(workspace.read_column("sampled/metrics.jsonl", "valid_tokens"), [6.0]);
}

#[test]
fn sampled_pad_id_is_an_ordinary_token() {
    let workspace = Workspace::new(0);
    workspace.write_bigram_model("student", &[('x', '\0'), ('\0', 'a')]);
    workspace.write_data(&[json!({"prompt": "x"})]);
    workspace.train("run", "");
    assert_eq!(workspace.read_column("run/metrics.jsonl", "valid_tokens"), [3.0]);
}

#[test]
fn teacher_stop_tokens_end_rollouts_and_are_saved() {
    let workspace = Workspace::new(0);
    workspace.write_bigram_model("student", &[('x', 'a'), ('a', 'b'), ('b', 'c')]);
    let stop_id = encode_bytes("b")[0];
    write_json(&workspace.join("teacher/generation_config.json"), &json!({"eos_token_id": stop_id}));
    workspace.write_data(&[json!({"prompt": "x"})]);
    workspace.train("run", "");
    assert_eq!(workspace.read_column("run/metrics.jsonl", "valid_tokens"), [2.0]);
    assert_eq!(
        read_json(&workspace.join("run/final/generation_config.json"))["eos_token_id"],
        json!([EOS_ID, stop_id])
    );
}

#[test]
fn padding_enters_neither_the_loss_nor_the_router_loss() {
    let workspace = Workspace::new(4);
    TinyModel::new("qwen3_moe").write(workspace.join("student"));
    let flags = "--lmbda 0 --batch-size 4 --dtype bfloat16";
    workspace.train("plain", flags);
    workspace.edit_weights("student", |tensors| {
        tensors.iter_mut().find(|tensor| tensor.name == "model.embed_tokens.weight").unwrap().values[..64].fill(3e38);
    });
    workspace.train("poisoned", flags);
    assert_eq!(
        workspace.read_untimed_rows("poisoned/metrics.jsonl"),
        workspace.read_untimed_rows("plain/metrics.jsonl")
    );
    assert!(workspace.read_column("plain/metrics.jsonl", "aux_loss")[0] > 0.0);
}

#[test]
fn router_loss_is_averaged_over_micro_batches_by_their_tokens() {
    let workspace = Workspace::new(5);
    TinyModel::new("minimind_moe").write(workspace.join("student"));
    workspace.train("rows", "--lmbda 0 --lr 0 --no-shuffle --batch-size 1");
    workspace.train("step", "--lmbda 0 --lr 0 --no-shuffle --batch-size 1 --accumulation-steps 5");
    let [losses, counts] = ["aux_loss", "token_count"].map(|key| workspace.read_column("rows/metrics.jsonl", key));
    let expected =
        losses.iter().zip(&counts).map(|(loss, count)| loss * count).sum::<f64>() / counts.iter().sum::<f64>();
    let [loss, divergence, router_loss] =
        ["loss", "gkd_loss", "aux_loss"].map(|key| workspace.read_column("step/metrics.jsonl", key)[0]);
    assert_close(&[router_loss, loss], &[expected, divergence + expected], 1e-5);
}

#[test]
fn renormalized_top1_router_gets_a_notice_and_no_task_gradient() {
    let workspace = Workspace::new(2);
    let student = TinyModel::new("minimind_moe").set("num_experts_per_tok", 1).set("router_aux_loss_coef", 0.0);
    student.write(workspace.join("student"));
    assert_contains(&workspace.train("run", &format!("{PLAIN_SGD} --lmbda 0 --lr 0.1")), &["notice", "top-1"]);
    let routers = ["student", "run/final"].map(|model| {
        workspace
            .read_weights(model)
            .into_iter()
            .filter(|tensor| tensor.name.ends_with("mlp.gate.weight"))
            .collect::<Vec<_>>()
    });
    assert!(routers[0].len() == 2 && routers[0] == routers[1]);
}

#[test]
fn small_updates_survive_bfloat16() {
    let workspace = Workspace::new(1);
    // The teacher is a much sharper student, so the gradient of the final norm keeps its sign.
    for (model, value) in [("student", 1.0), ("teacher", 4.0)] {
        TinyModel::new("qwen3").write(workspace.join(model));
        workspace.edit_weights(model, |tensors| {
            tensors.iter_mut().find(|tensor| tensor.name == "model.norm.weight").unwrap().values.fill(value);
        });
    }
    workspace.train(
        "run",
        "--dtype bfloat16 --lmbda 0 --beta 0 --max-steps 200 --lr 1e-4 --scheduler constant --weight-decay 0",
    );
    let norm =
        workspace.read_weights("run/final").into_iter().find(|tensor| tensor.name == "model.norm.weight").unwrap();
    let mut changes: Vec<_> = norm.values.iter().map(|value| f64::from(value - 1.0).abs()).collect();
    changes.sort_by(f64::total_cmp);
    assert_close(&[changes[changes.len() / 2]], &[0.02], 0.25);
}

#[test]
fn non_finite_gradient_stops_the_run_and_keeps_the_last_weights() {
    let workspace = Workspace::new(4);
    let flags = "--lmbda 0 --optimizer sgd --scheduler constant --lr 1e30 --save-every 1";
    workspace.train("first_step", &format!("{flags} --max-steps 1"));
    let mut command = workspace.create_opd_command(&format!("{flags} --max-steps 4 --save-every 0 --out run"));
    expect_failure(&mut command, &["step 2 is not finite", "step-1", "--lr"]);
    assert_eq!(workspace.list_names("run"), [".lock", "metrics.jsonl", "run.json", "step-1", "tensorboard"]);
    for name in ["model.safetensors", "optimizer-1.safetensors"] {
        let [actual, expected] =
            ["run", "first_step"].map(|run| read_tensors(&workspace.join(run).join("step-1").join(name)));
        assert!(actual == expected, "{name} changed");
    }
}

#[test]
fn weights_that_overflow_in_the_last_step_are_not_saved_as_the_result() {
    let workspace = Workspace::new(2);
    let mut command = workspace.create_opd_command("--out run --lr 1e38 --weight-decay 1e38");
    expect_failure(&mut command, &["NaN or infinity", "--lr"]);
    assert!(!workspace.join("run/final").exists());
}

#[test]
fn pth_student_is_saved_in_both_formats_in_the_save_dtype() {
    let workspace = Workspace::new(2);
    TinyModel::new("minimind").write_pth(workspace.join("student.pth"));
    workspace.train("run", "--student student.pth --tokenizer teacher --save-dtype float16");
    assert_eq!(read_json(&workspace.join("run/final/config.json"))["dtype"], "float16");
    let (state_dict, weights) =
        (read_tensors(&workspace.join("run/final/opd_64.pth")), workspace.read_weights("run/final"));
    assert!(weights.iter().all(|tensor| state_dict.contains(tensor)));
    assert_eq!([&state_dict[0].name, &state_dict[1].name], ["lm_head.weight", "model.embed_tokens.weight"]);
    assert!(weights[0].values.iter().all(|&value| half::f16::from_f32(value).to_f32() == value));
}
