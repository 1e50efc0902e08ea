//! Hub names and `--push`, against a mock server on the loopback interface.

use std::fs;
use std::sync::{Arc, Mutex};

use super::*;
use crate::hub::{Request, TOKEN, serve_file, start_server};

#[derive(Default)]
struct Repository {
    /// `None` until it exists.
    is_private: Option<bool>,
    rejects_commits: bool,
    /// The summary and the sorted paths of each.
    commits: Vec<(String, Vec<String>)>,
}

impl Repository {
    /// Serves the endpoints that create `owner/name`, describe it and commit to it.
    fn serve_request(&mut self, request: &Request) -> (u16, Value) {
        let rows = parse_rows(&request.body);
        match (request.method.as_str(), request.path.as_str()) {
            _ if !request.has_token => (401, json!({"error": "Invalid credentials"})),
            ("POST", "/api/repos/create") if self.is_private.is_some() => (409, json!({"error": "It exists"})),
            ("POST", "/api/repos/create") => {
                self.is_private = rows[0]["private"].as_bool();
                (200, json!({"url": "owner/name"}))
            }
            ("GET", "/api/models/owner/name") => (200, json!({"id": "owner/name", "private": self.is_private})),
            ("POST", "/api/models/owner/name/preupload/main") => {
                let files = rows[0]["files"].as_array().unwrap().iter();
                (
                    200,
                    json!({"files": Value::from_iter(files.map(|file| json!({"path": file["path"], "uploadMode": "regular"})))}),
                )
            }
            (_, _) if self.rejects_commits => (400, json!({"error": format!("{TOKEN} has exceeded its quota")})),
            ("POST", "/api/models/owner/name/commit/main") => {
                let mut paths: Vec<_> =
                    rows[1..].iter().map(|row| row["value"]["path"].as_str().unwrap().to_owned()).collect();
                paths.sort();
                self.commits.push((rows[0]["value"]["summary"].as_str().unwrap().to_owned(), paths));
                (200, json!({"commitOid": "0".repeat(40), "commitUrl": "owner/name"}))
            }
            _ => (404, json!({"error": "Not found"})),
        }
    }
}

fn start_hub(repository: Repository) -> (String, Arc<Mutex<Repository>>) {
    let repository = Arc::new(Mutex::new(repository));
    let served = Arc::clone(&repository);
    let endpoint = start_server(move |request| {
        let (status, body) = served.lock().unwrap().serve_request(request);
        (status, "Content-Type: application/json\r\n".to_owned(), body.to_string().into_bytes())
    });
    (endpoint, repository)
}

fn connect_command(mut command: Command, endpoint: &str) -> Command {
    command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", endpoint).env("HF_TOKEN", TOKEN);
    command
}

#[test]
fn pushes_are_private_throttled_and_end_with_the_best_model() {
    let (workspace, (endpoint, repository)) = (create_workspace(30), start_hub(Repository::default()));
    let flags = "--out run --gold gold.jsonl --max-steps 30 --eval-every 5 --best-metric nll --push owner/name";
    let messages = expect_success(&mut connect_command(create_rlcd_command(&workspace, flags), &endpoint)).1;
    assert!(messages.matches("best: choice temperature").count() > 2, "no best model was throttled:\n{messages}");
    let repository = repository.lock().unwrap();
    let [_, (summary, paths)] = &repository.commits[..] else { panic!("{:?}\n{messages}", repository.commits) };
    assert!(
        summary.ends_with(&format!(" {}", read_json(&workspace.join("run/best/retort.json"))["step"])),
        "{summary}"
    );
    let expected = "encoder/config.json model.safetensors questions.json rl_agent_config.json \
        tokenizer/tokenizer.json tokenizer/tokenizer_config.json";
    assert_eq!((paths.join(" ").as_str(), repository.is_private), (expected, Some(true)));
}

#[test]
fn a_public_repository_needs_push_public() {
    let (endpoint, repository) = start_hub(Repository { is_private: Some(false), ..Repository::default() });
    let workspace = create_workspace(2);
    let mut command = connect_command(create_rlcd_command(&workspace, "--out run"), &endpoint);
    expect_failure(command.env("LAYA_PUSH", "owner/name"), &["owner/name is public", "--push-public"]);
    assert!(!workspace.join("run").exists());
    assert_contains(&expect_success(command.arg("--push-public")).1, &["pushed run/final"]);
    assert_eq!(repository.lock().unwrap().commits.len(), 1);
}

#[test]
fn a_failed_push_loses_nothing_and_never_prints_the_token() {
    let (endpoint, _) = start_hub(Repository { rejects_commits: true, ..Repository::default() });
    let workspace = create_workspace(2);
    train_model(&workspace, "expected", "--gold gold.jsonl");
    for (token, cause) in [(TOKEN, "400"), ("expired-secret", "HF_TOKEN")] {
        let command = create_rlcd_command(&workspace, "--out run --overwrite --gold gold.jsonl --push owner/name");
        let (output, messages) = expect_success(connect_command(command, &endpoint).env("HF_TOKEN", token));
        assert_contains(&messages, &["warning: cannot push to owner/name", cause, "run/best"]);
        workspace.assert_same_run("run", "expected");
        assert!(
            ![output, messages, fs::read_to_string(workspace.join("run/run.json")).unwrap()].concat().contains(token)
        );
    }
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
