//! Runs the binary on the emulator.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::fixtures::{expect_success, get_repository_path, read_json};

/// Returns `scripts/emulate OPTIONS retort ARGUMENTS`, both split at whitespace, that runs in `directory`.
pub fn create_emulated_command(directory: impl AsRef<Path>, options: &str, arguments: &str) -> Command {
    let mut command = Command::new(get_repository_path("scripts/emulate"));
    command.current_dir(directory).args(options.split_whitespace());
    command.env_remove("LAYA_PUSH").env_remove("LAYA_RESUME");
    command.arg(env!("CARGO_BIN_EXE_retort")).args(arguments.split_whitespace());
    command
}

/// Runs a command that must succeed on the emulated GPU, and returns the emulator's report.
pub fn collect_report(directory: impl AsRef<Path>, architecture: u32, arguments: &str) -> Value {
    let options = format!("--sm {architecture} --report report.json");
    expect_success(create_emulated_command(&directory, &options, arguments).args(["--device", "cuda"]));
    read_json(&directory.as_ref().join("report.json"))
}
