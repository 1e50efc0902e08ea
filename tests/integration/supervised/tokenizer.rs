//! `retort tokenizer`, and the manual's example that starts with it.

use retort::data::tokenizer::Tokenizer;

use super::*;
use crate::interoperability::run_python;
use crate::workspace::assert_close;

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

#[test]
#[ignore = "needs transformers and peft"]
fn a_new_tokenizer_model_and_adapter_agree_with_transformers_and_peft() {
    let workspace = create_workspace(TinyModel::new("llama"));
    let run = |command: &str| expect_success(&mut create_command(&workspace, &format!("{command} --device cpu"))).0;
    let held_out = create_chat_row("é squared?", "It is 12");
    workspace.write_data(std::slice::from_ref(&held_out));
    let sizes = r#"{"hidden_size":32,"intermediate_size":48,"num_hidden_layers":2}"#;
    run("tokenizer --data text.txt --out tokenizer");
    run(&format!("{PRETRAIN} --tokenizer tokenizer --config-json {sizes} --out base --lr 0.01 --epochs 5"));
    run(&format!("{SFT} --model base/final --lora-rank 3 --lr 0.02 --epochs 3 --eval-data data.jsonl --out adapter"));
    run("render sft --model base/final --data data.jsonl --out rows.jsonl");
    let losses = [&["base/final"][..], &["base/final", "adapter/final"]].map(|directories| {
        run_python(&workspace, &[&["print_loss", "rows.jsonl"], directories].concat()).trim().parse().unwrap()
    });
    assert_close(&losses, &workspace.read_column("adapter/eval.jsonl", "eval_loss"), 1e-5);
    let expected =
        run_python(&workspace, &["print_prompt_ids", "base/final", &json!([held_out["messages"][0]]).to_string()]);
    assert_eq!(
        parse_rows(&run("render opd --model base/final --data data.jsonl"))[0]["input_ids"],
        parse_rows(&expected)[0]
    );
}
