//! Hub names and `--push`, against a mock server on the loopback interface.

use std::fs;

use super::*;
use crate::hub::{TOKEN, connect_command, serve_file, start_server};
use crate::repository::{MockRepository, STORAGE_TOKEN};

fn create_push_command(workspace: &Workspace, repository: &MockRepository, flags: &str) -> Command {
    repository.connect_command(create_rlcd_command(workspace, &format!("--out run --push owner/name {flags}")))
}

fn list_pushed_steps(repository: &MockRepository) -> Vec<f64> {
    let state = repository.lock_state();
    state.commits.iter().map(|commit| commit.summary.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn pushes_are_private_throttled_and_end_with_the_best_model() {
    let workspace = create_workspace(30);
    for interval in [0, 1800] {
        let repository = MockRepository::start();
        let flags = "--overwrite --gold gold.jsonl --max-steps 30 --eval-every 5 --best-metric nll --push-every";
        expect_success(&mut create_push_command(&workspace, &repository, &format!("{flags} {interval}")));
        let [steps, losses] = ["step", "eval_loss"].map(|key| workspace.read_column("run/eval.jsonl", key));
        let is_best = |&index: &usize| losses[..index].iter().all(|&loss| losses[index] < loss);
        let best_steps: Vec<_> = (1..steps.len()).filter(is_best).map(|index| steps[index]).collect();
        assert!(best_steps.len() > 2, "no best model is throttled: {losses:?}");
        let during_training = best_steps.iter().filter(|&&step| step < 30.0);
        let expected = during_training.take(if interval == 0 { usize::MAX } else { 1 }).chain(best_steps.last());
        assert_eq!(list_pushed_steps(&repository), expected.copied().collect::<Vec<_>>());
        assert_eq!(repository.lock_state().is_private, Some(true));
        repository.assert_has_model(&workspace, "run/best");
    }
}

#[test]
fn a_public_repository_needs_push_public() {
    let (workspace, repository) = (create_workspace(2), MockRepository::start());
    repository.lock_state().is_private = Some(false);
    let mut command = repository.connect_command(create_rlcd_command(&workspace, "--out run"));
    expect_failure(command.env("LAYA_PUSH", "owner/name"), &["owner/name is public", "--push-public"]);
    assert!(!workspace.join("run").exists());
    expect_success(command.arg("--push-public"));
    assert_eq!(list_pushed_steps(&repository), [1.0]);
    repository.assert_has_model(&workspace, "run/final");
}

#[test]
fn a_token_that_cannot_create_repositories_pushes_to_an_existing_one() {
    let (workspace, repository) = (create_workspace(2), MockRepository::start());
    repository.lock_state().failure = Some(("/repos/create", 403));
    let mut command = create_push_command(&workspace, &repository, "--overwrite");
    assert_contains(&expect_success(&mut command).1, &["cannot create owner/name", "No quota", "HF_TOKEN"]);
    repository.lock_state().is_private = Some(true);
    expect_success(&mut command);
    repository.assert_has_model(&workspace, "run/final");
}

#[test]
fn a_failed_push_loses_nothing_never_prints_a_token_and_can_be_retried() {
    let (workspace, repository) = (create_workspace(2), MockRepository::start());
    train_model(&workspace, "expected", "--gold gold.jsonl");
    // The client reads this file if HF_TOKEN is empty.
    let stored_token = "hf_expired";
    fs::create_dir(workspace.join("home")).unwrap();
    fs::write(workspace.join("home/token"), stored_token).unwrap();
    for (token, failed_path, cause) in [
        ("expired-secret", None, "HF_TOKEN"),
        ("", None, "HF_TOKEN"),
        (TOKEN, Some("/lfs/"), "No quota"),
        (TOKEN, Some("/xet-write-token/"), "No quota"),
        (TOKEN, Some("/v1/xorb"), "Xet"),
        (TOKEN, Some("/shards"), "Xet"),
        (TOKEN, Some("/commit/"), "No quota"),
    ] {
        repository.lock_state().failure = failed_path.map(|path| (path, 400));
        let mut command = create_push_command(&workspace, &repository, "--overwrite --gold gold.jsonl");
        let (output, messages) = expect_success(command.env("HF_TOKEN", token));
        assert_contains(&messages, &["warning: cannot push to owner/name", cause, "run/best", "--out run --resume"]);
        workspace.assert_same_run("run", "expected");
        let text = [output, messages, fs::read_to_string(workspace.join("run/run.json")).unwrap()].concat();
        let secrets = [TOKEN, STORAGE_TOKEN, stored_token, "expired-secret"];
        assert!(!secrets.iter().any(|secret| text.contains(secret)), "{text}");
    }
    assert!(list_pushed_steps(&repository).is_empty());

    repository.lock_state().failure = None;
    fs::write(workspace.join("run/best/notes.txt"), "private").unwrap();
    let before = workspace.read_tree("run");
    let mut command = create_push_command(&workspace, &repository, "--resume --gold gold.jsonl");
    expect_success(&mut command);
    assert!(workspace.read_tree("run") == before);
    repository.assert_has_model(&workspace, "expected/best");
    fs::remove_file(workspace.join("run/best/model.safetensors")).unwrap();
    assert_contains(&expect_success(&mut command).1, &["cannot push", "run/best/model.safetensors"]);
    assert_eq!(list_pushed_steps(&repository).len(), 1);
}

#[test]
fn a_hub_name_is_a_laya_variant_or_a_bare_encoder() {
    let workspace = create_workspace(2);
    write_encoder(&workspace.join("served"), true);
    write_encoder(&workspace.join("served/variant"), false);
    let directory = workspace.join("served");
    let endpoint = start_server(move |request| serve_file(request, &directory));
    let arguments = format!("predict {INPUT_FLAGS} --model owner/public@v1 --variant variant");
    let expected = collect_rows(&workspace, &format!("predict {INPUT_FLAGS}"));
    let output = expect_success(&mut connect_command(create_cpu_command(&workspace, &arguments), &endpoint)).0;
    assert_eq!([parse_rows(&output), collect_rows(&workspace, &arguments)], [expected.clone(), expected]);
    expect_success(&mut connect_command(
        create_rlcd_command(&workspace, "--out run --model owner/public@v1"),
        &endpoint,
    ));
    assert_eq!(read_config(&workspace, "run/final")["encoder"], "owner/public@v1");
}
