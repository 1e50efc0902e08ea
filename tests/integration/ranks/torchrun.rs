//! Two ranks under the real torchrun, whose rendezvous is on localhost, against one emulated GPU.

use std::path::PathBuf;

use super::failures::assert_run_resumes;
use super::*;

fn create_torchrun_command(workspace: &Workspace, job: &str, flags: &str) -> Command {
    let python = PathBuf::from(std::env::var_os("RETORT_PYTHON").expect("RETORT_PYTHON names a Python with torch"));
    let mut command = Command::new(get_repository_path("scripts/emulate"));
    command.current_dir(workspace).args(["--gpus", "2"]).arg(python.with_file_name("torchrun"));
    command.args([
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--no-python",
        env!("CARGO_BIN_EXE_retort"),
    ]);
    command.args(format_arguments(job, flags).split_whitespace());
    command
}

#[test]
#[ignore = "needs torchrun"]
fn two_ranks_agree_with_one_that_accumulates_and_resume_each_other() {
    for job in [OPD, RLCD, SFT] {
        let workspace = create_workspace();
        expect_success(&mut create_gpu_command(&workspace, job, &format_reference_flags("", 2)));
        expect_success(&mut create_torchrun_command(&workspace, job, "--out run --save-every 2"));
        expect_success(&mut create_torchrun_command(&workspace, job, "--out two --resume expected/step-2"));
        expect_success(&mut create_gpu_command(
            &workspace,
            job,
            "--out one --resume run/step-2 --accumulation-steps 2",
        ));
        ["run", "two", "one"].iter().for_each(|run| assert_runs_agree(&workspace, run));
    }
}

#[test]
#[ignore = "needs torchrun"]
fn a_signal_to_one_rank_ends_the_launch_with_a_checkpoint() {
    for (signal, expected_text) in [("TERM", "stopped by signal 15"), ("KILL", "was killed or has crashed")] {
        let workspace = create_workspace();
        let mut torchrun = Process::spawn(&mut create_torchrun_command(
            &workspace,
            SFT,
            "--out run --max-steps 100000 --save-every 2",
        ));
        torchrun.wait_for_line("step 5/");
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", torchrun.0.id())).unwrap();
        send_signal(children.split_whitespace().last().unwrap().parse().unwrap(), signal);
        let (status, text) = torchrun.wait_for_exit();
        assert!(status == Some(1) && text.contains(expected_text), "{status:?}, {text}");
        assert_run_resumes(&workspace, SFT, 2);
    }
}
