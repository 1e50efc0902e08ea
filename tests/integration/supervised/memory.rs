//! The memory of a step and of a corpus.

use super::*;
use crate::emulated::create_emulated_command;

#[test]
fn a_step_that_does_not_fit_names_the_flags_that_cause_it() {
    let workspace = create_workspace(TinyModel::new("llama").set("max_position_embeddings", 32768));
    std::fs::write(workspace.join("text.txt"), "0123456789\n".repeat(40_000)).unwrap();
    for (flags, remedy) in [
        ("--block-size 30000", "free: lower --block-size or"),
        ("--block-size 64 --batch-size 400000", "free: lower --batch-size, --accumulation-steps, --block-size or"),
    ] {
        let arguments = format!("{PRETRAIN} --model model --device cuda --out run --stride 1 {flags}");
        expect_failure(&mut create_emulated_command(&workspace, "--memory 100000000", &arguments), &[remedy]);
    }
}

/// `ulimit -d` limits anonymous memory, and not the files that are mapped.
#[cfg(target_os = "linux")]
#[test]
fn a_corpus_ten_times_larger_trains_in_about_the_same_memory() {
    // A ninth of the larger corpus's tokens, and less than half of its text.
    const MARGIN_MEBIBYTES: usize = 2;
    let workspace = create_workspace(TinyModel::new("llama"));
    let row = json!({"text": "0123456789".repeat(40)});
    for job in ["pretrain --block-size 256", "sft"] {
        let is_trainable = |mebibytes: usize| {
            let arguments =
                format!("{job} --data data.jsonl --model model --device cpu --threads 1 --out run --overwrite");
            let script =
                format!("ulimit -c 0 -d {} && exec \"$0\" {arguments} --batch-size 1 --max-steps 1", mebibytes << 10);
            let mut command = Command::new("bash");
            command.current_dir(&workspace).args(["-c", &script, env!("CARGO_BIN_EXE_retort")]);
            command.output().unwrap().status.success()
        };
        workspace.write_data(&vec![row.clone(); 1100]);
        let limit = Vec::from_iter(0..128).partition_point(|&mebibytes| !is_trainable(mebibytes));
        assert!((2..128).contains(&limit), "{job} needs {limit} MiB");
        workspace.write_data(&vec![row.clone(); 11_000]);
        assert!(is_trainable(limit + MARGIN_MEBIBYTES), "{job} needs more than {limit} + {MARGIN_MEBIBYTES} MiB");
    }
}
