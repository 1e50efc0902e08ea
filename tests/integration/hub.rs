//! Hub names, against a mock server on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};

use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::fixtures::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "mock-token";

/// Serves a sharded model as `owner/public` and, to a client with `TOKEN`, as `owner/private`, at revision `v1`.
struct MockHub {
    root: TempDir,
    endpoint: String,
    downloads: Receiver<String>,
}

impl MockHub {
    fn start() -> Self {
        let root = tempdir().unwrap();
        let directory = TinyModel::new("qwen3").write(root.path().join("served"));
        fs::rename(directory.join("model.safetensors"), directory.join("shard.safetensors")).unwrap();
        let index = json!({"weight_map": {"lm_head.weight": "shard.safetensors"}});
        write_json(&directory.join("model.safetensors.index.json"), &index);
        fs::write(directory.join("pytorch_model.bin"), "not needed").unwrap();
        write_rows(root.path().join("data.jsonl"), &create_chat_rows(1));
        let (sender, downloads) = channel();
        let endpoint = start_server(move |request| {
            if request.method == "GET" {
                sender.send(request.path.rsplit('/').next().unwrap().to_owned()).unwrap();
            }
            serve_file(request, &directory)
        });
        Self { root, endpoint, downloads }
    }

    /// The environment is cleared, so that the client has no real token, cache or proxy.
    fn create_command(&self, arguments: &str) -> Command {
        let mut command = create_command(&self.root, arguments);
        command.env_clear().env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.root.path().join("home"));
        command
    }

    fn take_downloads(&self) -> Vec<String> {
        self.downloads.try_iter().collect()
    }
}

pub struct Request {
    pub method: String,
    pub path: String,
    pub has_token: bool,
    pub body: String,
}

/// The status, header lines that each end in CRLF, and the body.
pub type Response = (u16, String, Vec<u8>);

/// Serves HTTP on a thread, and returns the endpoint.
pub fn start_server(respond: impl Fn(&Request) -> Response + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let request = read_request(&stream);
            let (status, headers, body) = respond(&request);
            let headers = format!("{headers}Content-Length: {}\r\nConnection: close", body.len());
            write!(stream, "HTTP/1.1 {status} Mock\r\n{headers}\r\n\r\n").unwrap();
            stream.write_all(if request.method == "HEAD" { &[] } else { &body }).unwrap();
        }
    });
    endpoint
}

fn read_request(stream: &TcpStream) -> Request {
    let mut reader = BufReader::new(stream);
    let lines: Vec<_> = (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = lines.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let body = std::io::read_to_string(reader.take(length.unwrap_or(0))).unwrap();
    let [method, path] = [0, 1].map(|index| lines[0].split(' ').nth(index).unwrap().to_owned());
    Request { method, path, has_token: lines.iter().any(|line| line.ends_with(TOKEN)), body }
}

pub fn serve_file(request: &Request, directory: &Path) -> Response {
    let parts: Vec<_> = request.path.splitn(6, '/').collect();
    let ["", "owner", repository, "resolve", revision, name] = parts[..] else { panic!("{}", request.path) };
    let (status, body) = match fs::read(directory.join(name)) {
        _ if repository != "public" && !request.has_token => (401, Vec::new()),
        Ok(body) if ["v1", COMMIT].contains(&revision) => (200, body),
        _ => (404, Vec::new()),
    };
    let commit = if revision == "main" { String::new() } else { format!("X-Repo-Commit: {COMMIT}\r\n") };
    (status, format!("{commit}ETag: \"{}\"\r\n", name.replace('/', "-")), body)
}

#[test]
fn only_the_required_files_are_downloaded_and_only_once() {
    let hub = MockHub::start();
    expect_success(&mut hub.create_command("render opd --model owner/public@v1 --data data.jsonl"));
    assert_eq!(hub.take_downloads(), ["tokenizer.json", "tokenizer_config.json"]);
    let export = "export --model owner/public@v1 --format qwen3 --out exported --overwrite";
    expect_failure(hub.create_command(export).env("HF_HUB_OFFLINE", "1"), &["config.json", "HF_HUB_OFFLINE"]);
    expect_success(&mut hub.create_command(export));
    assert_eq!(hub.take_downloads(), ["config.json", "model.safetensors.index.json", "shard.safetensors"]);
    expect_success(&mut hub.create_command(export));
    expect_success(hub.create_command(export).env("HF_HUB_OFFLINE", "1"));
    assert_eq!(hub.take_downloads(), [""; 0]);
    let snapshot = hub.root.path().join("home/hub/models--owner--public/snapshots").join(COMMIT);
    assert!(
        read_tensors(&hub.root.path().join("exported/model.safetensors"))
            == read_tensors(&snapshot.join("shard.safetensors"))
    );
}

#[test]
fn failures_name_the_remedy() {
    let hub = MockHub::start();
    let render = |model: &str| hub.create_command(&format!("render opd --model {model} --data data.jsonl"));
    expect_failure(&mut render("owner/private@v1"), &["owner/private", "HF_TOKEN"]);
    expect_success(render("owner/private@v1").env("HF_TOKEN", TOKEN));
    expect_failure(&mut render("owner/public"), &["not a local path", "revision main"]);
    expect_failure(&mut render("owner/absent.pth"), &["owner/absent.pth does not exist"]);
}
