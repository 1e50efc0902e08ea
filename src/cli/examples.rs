//! The example at the end of each command's `--help`.

const EXAMPLES: [(&str, &str); 16] = [
    ("opd", "--student runs/base/final --teacher runs/chat/final --data prompts.jsonl --out runs/distilled"),
    ("rlcd", "--data tickets.csv --label-column team --out runs/tickets"),
    ("predict", "--model runs/tickets/final --data new-tickets.csv"),
    ("tokenizer", "--data corpus.txt --out tokenizer"),
    ("pretrain", "--arch llama --size small --tokenizer tokenizer --data corpus.txt --out runs/base"),
    ("sft", "--model runs/base/final --data chats.jsonl --out runs/chat"),
    ("dpo", "--model runs/chat/final --data pairs.jsonl --out runs/tuned"),
    ("demo", "--seed 7"),
    ("generate", "--model runs/chat/final --prompt Hello"),
    ("render", "sft --model runs/base/final --data chats.jsonl"),
    ("report", "runs/chat runs/tuned --out comparison.html"),
    ("export", "--model runs/base/final --adapter runs/lora/final --format merged --out merged"),
    ("verify", "--filter attention"),
    ("bench", "opd-smol --profile"),
    ("doctor", ""),
    ("completions", "bash"),
];

pub fn add_examples(command: clap::Command) -> clap::Command {
    EXAMPLES.into_iter().fold(command, |command, (name, flags)| {
        let text = format!("Example:\n  retort {name} {flags}");
        command.mut_subcommand(name, |subcommand| subcommand.after_help(text.trim_end().to_owned()))
    })
}

#[test]
fn every_command_has_an_example_that_parses() {
    let command = super::create_command();
    for subcommand in command.get_subcommands() {
        let text = subcommand.get_after_help().unwrap_or_else(|| panic!("{subcommand} has no example")).to_string();
        command.clone().try_get_matches_from(text.split_whitespace().skip(1)).unwrap();
    }
}
