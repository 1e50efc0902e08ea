//! `retort tokenizer`, and the manual's example that starts with it.

use retort::data::tokenizer::Tokenizer;

use super::*;

#[test]
fn a_trained_tokenizer_merges_frequent_words_and_spells_any_text() {
    let workspace = create_workspace(TinyModel::new("llama"));
    let run =
        |flags: &str| create_command(&workspace, &format!("tokenizer --data text.txt --data pairs.jsonl {flags}"));
    expect_success(&mut run("--out first --vocab-size 277 --threads 1"));
    expect_success(&mut run("--out second --vocab-size 277 --threads 2"));
    assert!(workspace.read_tree("first") == workspace.read_tree("second"));
    let tokenizer = Tokenizer::open(&workspace.join("first")).unwrap();
    assert_eq!(tokenizer.vocabulary.get_size(), 277);
    assert_eq!(tokenizer.encode_plain("<s><pad></s><unk><mask>").unwrap(), [0, 1, 2, 3, 4]);
    assert_eq!(tokenizer.encode_plain(" squared is yes no").unwrap().len(), 4);
    let text = "\0\t é 你好 😀\r\n";
    assert_eq!(tokenizer.decode(&tokenizer.encode_plain(text).unwrap()).unwrap(), text);
    expect_failure(&mut run("--out first"), &["tokenizer.json", "--overwrite"]);
    assert_contains(&expect_success(&mut run("--out first --overwrite")).1, &["the data gives only"]);
}

#[test]
fn each_stage_of_the_manuals_example_lowers_its_loss() {
    let workspace = Workspace::create_empty();
    let facts: Vec<_> =
        (0..40).map(|index| (format!("What follows {index}?"), format!("{} follows {index}.", index + 1))).collect();
    let lines = facts.iter().map(|(question, answer)| format!("{question} {answer}\n"));
    std::fs::write(workspace.join("corpus.txt"), lines.collect::<String>()).unwrap();
    let chats = facts.iter().map(|(question, answer)| create_chat_row(question, answer));
    write_rows(workspace.join("chats.jsonl"), &Vec::from_iter(chats));
    let pairs = facts.iter().map(|(question, answer)| {
        json!({"prompt": [{"role": "user", "content": question}], "chosen": answer, "rejected": question})
    });
    write_rows(workspace.join("pairs.jsonl"), &Vec::from_iter(pairs));

    let (_, example) = include_str!("../../../docs/supervised.md").split_once("```sh\n").unwrap();
    let commands: Vec<_> = example.lines().map_while(|line| line.strip_prefix("retort ")).collect();
    let jobs = commands.iter().map(|command| command.split(' ').next().unwrap());
    assert!(jobs.clone().eq(["tokenizer", "pretrain", "sft", "dpo", "opd", "generate"]));
    for (command, job) in commands.iter().zip(jobs) {
        let training = "--eval-fraction 0.2 --max-steps 8 --batch-size 4 --lr";
        let flags = match job {
            "pretrain" => {
                format!("{training} 3e-3 --block-size 16 --config-json {{\"hidden_size\":32,\"intermediate_size\":32}}")
            }
            "sft" | "dpo" => format!("{training} 1e-3"),
            "opd" => format!("{training} 1e-3 --max-gen-len 8"),
            "generate" => "--max-gen-len 8".to_owned(),
            _ => String::new(),
        };
        let (stdout, _) =
            expect_success(&mut create_command(&workspace, &format!("{command} {flags} --device cpu --threads 1")));
        match stdout.lines().last().and_then(|path| path.strip_suffix("/final")) {
            Some(run) => {
                let losses = workspace.read_column(&format!("{run}/eval.jsonl"), "eval_loss");
                assert!(losses[1] < losses[0], "{job}: {losses:?}");
            }
            None if job == "generate" => assert_eq!(parse_rows(&stdout).len(), facts.len()),
            None => assert_eq!(job, "tokenizer"),
        }
    }
}
