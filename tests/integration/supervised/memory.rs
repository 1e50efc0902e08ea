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
