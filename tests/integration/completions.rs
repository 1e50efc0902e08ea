//! `retort completions`.

use std::process::Command;

use crate::fixtures::*;

#[test]
fn every_shell_gets_the_visible_flags_only() {
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let (script, _) = expect_success(&mut create_command(".", &format!("completions {shell}")));
        assert!(
            script.contains("lora-rank") && !script.contains("train_type") && !script.contains("use_wandb"),
            "{shell}"
        );
    }
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let directory = tempfile::tempdir().unwrap();
    let (script, _) = expect_success(&mut create_command(".", "completions bash"));
    std::fs::write(directory.path().join("script"), script).unwrap();
    let complete = r#"source ./script; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _retort retort "${@: -1}" "${@: -2:1}"
        echo "${COMPREPLY[@]}""#;
    for (line, expected) in
        [("retort pre", "predict pretrain"), ("retort dpo --dpo", "--dpo-beta"), ("retort export --format m", "merged")]
    {
        let mut command = Command::new("bash");
        command.current_dir(&directory).args(["-c", complete, "bash"]).args(line.split(' '));
        assert_eq!(expect_success(&mut command).0.trim(), expected);
    }
}
