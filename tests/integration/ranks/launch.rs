//! How ranks are started, and how they meet.

use super::*;

const JOB: &str = "sft --model model --data gold-chats.jsonl --max-steps 1";

#[test]
fn srun_starts_ranks_that_each_see_one_gpu_and_ignore_a_killed_launch() {
    let workspace = create_workspace();
    // These leave an id, status files and a request.
    let mut killed: [_; 2] = spawn_ranks(&workspace, JOB, "--out run --max-steps 100000");
    killed[0].wait_for_line("training for");
    let _unanswered = Process::spawn(&mut create_rank_command(&workspace, JOB, "--out run", (1, 3)));
    killed.iter().for_each(|rank| send_signal(rank.0.id(), "STOP"));
    while !workspace.list_names("run/.retort-ranks").iter().any(|name| name.ends_with(".request")) {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    drop((killed, _unanswered));

    let mut ranks = ["1", "0"].map(|index| {
        let mut command = create_emulated_command(&workspace, "", &format_arguments(JOB, "--out run --overwrite"));
        let variables = ["SLURM_PROCID", "SLURM_LOCALID", "CUDA_VISIBLE_DEVICES"].map(|name| (name, index));
        Process::spawn(command.envs(variables).env("SLURM_STEP_NUM_TASKS", "2"))
    });
    let [other, (status, text)] = ranks.each_mut().map(Process::wait_for_exit);
    assert_eq!((status, other), (Some(0), (Some(0), String::new())), "{text}");
    assert_eq!(read_json(&workspace.join("run/run.json"))["settings"]["gpus"], 2);
    assert!(!workspace.join("run/.retort-ranks").exists());
}

#[test]
fn a_batch_script_and_gpus_1_train_alone() {
    let workspace = create_workspace();
    expect_success(create_cpu_command(&workspace, JOB, "").env("SLURM_PROCID", "0").env("SLURM_NTASKS", "4"));
    let variables = [("RANK", "1"), ("LOCAL_RANK", "1"), ("WORLD_SIZE", "2")];
    let (stdout, stderr) = expect_success(create_cpu_command(&workspace, JOB, "--gpus 1").envs(variables));
    assert!(stdout.ends_with("final\n") && stderr.contains("step 1/1"), "{stdout}{stderr}");
}

#[test]
fn gpus_flag_chooses_one_run_directory_for_all_ranks() {
    let workspace = create_workspace();
    let (_, stderr) = expect_success(&mut create_gpu_command(&workspace, JOB, "--gpus 2 --device cuda:1"));
    assert!(stderr.contains("on 2 GPUs in runs/sft-") && workspace.list_names("runs").len() == 1, "{stderr}");
}

#[test]
fn a_launch_that_cannot_work_says_why() {
    let workspace = create_workspace();
    for (flags, rank, expected_status, expected_text) in [
        ("--gpus 4", None, 1, "--gpus 4 needs cuda:0 to cuda:3, but the driver lists 3 GPU(s)"),
        ("--gpus 2 --device cpu", None, 2, "2 ranks need GPUs, not --device cpu"),
        ("--gpus 2 --eval-data /dev/stdin", None, 2, "/dev/stdin is a pipe"),
        ("", Some((1, 2)), 2, "pass --out"),
        ("--gpus 3", Some((0, 2)), 2, "--gpus is 3, but the launcher started 2 ranks"),
        ("", Some((2, 2)), 2, "RANK is 2, but WORLD_SIZE is 2"),
        ("--out run --rank-timeout 1", Some((0, 2)), 1, "rank 1 did not appear in run within --rank-timeout 1"),
        ("--out run --rank-timeout 1", Some((1, 2)), 1, "rank 0 did not appear in run within --rank-timeout 1"),
    ] {
        let mut command = match rank {
            Some(rank) => create_rank_command(&workspace, JOB, flags, rank),
            None => create_gpu_command(&workspace, JOB, flags),
        };
        let (status, text) = Process::spawn(&mut command).wait_for_exit();
        assert!(status == Some(expected_status) && text.contains(expected_text), "{flags}: {status:?}, {text}");
        assert!(!workspace.join("run").exists() && !workspace.join("runs").exists());
    }
}

#[test]
fn ranks_with_other_flags_or_files_are_rejected_before_a_run_is_overwritten() {
    let workspace = create_workspace();
    expect_success(&mut create_cpu_command(&workspace, JOB, "--out run"));
    let before = workspace.read_tree("run");
    for (flags, expected_text) in [("--seed 1", "--seed was 42"), ("--model teacher", "--model: the content of")] {
        let mut ranks = [(0, ""), (1, flags)].map(|(index, flags)| {
            Process::spawn(&mut create_rank_command(
                &workspace,
                JOB,
                &format!("--out run --overwrite {flags}"),
                (index, 2),
            ))
        });
        let [(status, text), (other_status, _)] = ranks.each_mut().map(Process::wait_for_exit);
        assert_eq!([status, other_status], [Some(1); 2], "{text}");
        assert_contains(&text, &["error: rank 1: ", "not those of rank 0", expected_text]);
        assert!(workspace.read_tree("run") == before);
    }
}

#[test]
fn doctor_reports_nccl() {
    let (stdout, _) = expect_success(&mut create_emulated_command(".", "--gpus 2", "doctor"));
    assert_contains(&stdout, &["nccl     2.32.3", "cuda:1"]);
}
