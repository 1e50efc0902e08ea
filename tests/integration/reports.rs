//! What describes a run to people: the model card, TensorBoard's events and `report.html`.

use std::fs;

use serde_json::json;

use crate::fixtures::*;
use crate::interoperability::run_python;
use crate::workspace::Workspace;

const FLAGS: &str = "--max-steps 4 --save-every 2 --eval-fraction 0.25 --eval-every 2";

fn read_text(workspace: &Workspace, path: &str) -> String {
    fs::read_to_string(workspace.join(path)).unwrap()
}

#[test]
fn the_card_and_the_page_have_no_path_or_prompt() {
    let workspace = Workspace::new(4);
    // A relative path of two parts has the form of a hub name.
    TinyModel::new("qwen3").write(workspace.join("private/model"));
    fs::write(workspace.join("private/template"), "{% for m in messages %}{{ m.content }}{% endfor %}").unwrap();
    let paths = "--student private/model --teacher private/model --chat-template private/template";
    let flags = format!("{paths} --system private --max-steps 20 --max-gen-len 1 --eval-fraction 0.25 --algorithm ema");
    workspace.train("private/run", &flags);
    assert_contains(&read_text(&workspace, "private/run/samples.jsonl"), &["private"]);
    let [card, page] =
        ["final/README.md", "report.html"].map(|name| read_text(&workspace, &format!("private/run/{name}")));
    for text in [&card, &page] {
        assert!(!text.contains("private") && !text.contains("data.jsonl"), "{text}");
    }
    let expected =
        ["`retort opd`", "| a local model |", "| 20, of up to 2 rows |", "| `--lr` | `0.001` |", "`ema:decay"];
    assert_contains(&card, &expected);
    let row = card.lines().find_map(|line| line.strip_prefix("| `eval_loss` |")).unwrap();
    let losses = Vec::from_iter(row.split('|').filter_map(|cell| cell.trim().parse().ok()));
    crate::workspace::assert_close(&losses, &workspace.read_column("private/run/eval.jsonl", "eval_loss"), 1e-3);
    expect_success(&mut create_command(&workspace, "report private/run --samples"));
    assert_contains(&read_text(&workspace, "report.html"), &["private", "step 20"]);
}

#[test]
fn a_resume_writes_the_same_card_and_keeps_the_users_files() {
    let workspace = Workspace::new(4);
    workspace.train("whole", FLAGS);
    workspace.train("run", &format!("{FLAGS} --resume whole/step-2 --log-every 3 --threads 2 --sample-every 0"));
    assert!(workspace.read_tree("run/final") == workspace.read_tree("whole/final"));

    fs::remove_dir_all(workspace.join("run/final")).unwrap();
    let own_files = ["run/final/README.md", "run/tensorboard/events.out.tfevents.1.host", "other/report.html"];
    own_files.iter().for_each(|path| retort::formats::atomic::write_file(&workspace.join(path), path).unwrap());
    workspace.train("run", "--overwrite");
    ["", "--overwrite"].iter().for_each(|flags| _ = workspace.train("other", flags));
    let edited_card = read_text(&workspace, "whole/final/README.md").replace("# A model", "# My model");
    fs::write(workspace.join("whole/final/README.md"), &edited_card).unwrap();
    workspace.train("whole", "--overwrite");
    assert_eq!(read_text(&workspace, "whole/final/README.md"), edited_card);
    assert_eq!(own_files.map(|path| read_text(&workspace, path)), own_files);
    assert_eq!(workspace.list_names("run/tensorboard").len(), 2);
}

#[test]
fn the_events_of_a_resumed_run_have_each_step_once() {
    let workspace = Workspace::new(4);
    workspace.train("run", FLAGS);
    workspace.train("run", &format!("{FLAGS} --resume run/step-2"));
    let [events] = &Vec::from_iter(workspace.read_tree("run/tensorboard").into_values())[..] else {
        panic!("expected one file")
    };
    // The length of the first record and its checksum, as TensorBoard's own writer has them.
    assert_eq!(events[..12], [24, 0, 0, 0, 0, 0, 0, 0, 0xa3, 0x7f, 0x4b, 0x22]);
    for (tag, log, key) in [("train/loss", "metrics", "loss"), ("eval/eval_loss", "eval", "eval_loss")] {
        let field = [tag.as_bytes(), &[0x15]].concat();
        let values =
            events.windows(field.len() + 4).filter_map(|bytes| bytes.strip_prefix(&field[..])?.try_into().ok());
        let expected = workspace.read_column(&format!("run/{log}.jsonl"), key).into_iter().map(|value| value as f32);
        assert_eq!(Vec::from_iter(values.map(f32::from_le_bytes)), Vec::from_iter(expected), "{tag}");
    }

    fs::remove_dir_all(workspace.join("run/tensorboard")).unwrap();
    fs::write(workspace.join("run/tensorboard"), "").unwrap();
    assert_eq!(workspace.train("run", "--overwrite").matches("TensorBoard gets no more events").count(), 1);
}

#[test]
#[ignore = "needs tensorboard"]
fn tensorboard_reads_the_events() {
    let workspace = Workspace::new(4);
    workspace.train("run", "--max-steps 130 --max-gen-len 1 --eval-fraction 0.25");
    let scalars = parse_rows(&run_python(&workspace, &["print_scalars", "run/tensorboard"]));
    for (prefix, log, key) in [("train", "metrics", "grad_norm"), ("eval", "eval", "eval_loss")] {
        let (tag, rows) = (format!("{prefix}/{key}"), read_rows(&workspace.join(&format!("run/{log}.jsonl"))));
        let expected = rows.iter().map(|row| json!([tag, row["step"], f64::from(row[key].as_f64().unwrap() as f32)]));
        assert_eq!(Vec::from_iter(scalars.iter().filter(|scalar| scalar[0] == tag).cloned()), Vec::from_iter(expected));
    }
}

#[test]
fn a_page_compares_runs_and_keeps_markup_as_text() {
    let workspace = Workspace::new(0);
    workspace.write_data(&[create_chat_row("<script>", "a"), create_chat_row("<img src=x>", "b")]);
    workspace.train("first", "--max-steps 3 --batch-size 1 --sample-every 1");
    workspace.train("\"<u>", "--max-steps 2 --batch-size 1 --lr 0.5");
    // A killed run may end in an incomplete row.
    fs::write(workspace.join("first/metrics.jsonl"), read_text(&workspace, "first/metrics.jsonl") + "{\"step\":4,\"lo")
        .unwrap();
    let report = |flags: &str| create_command(&workspace, &format!("report first \"<u> {flags}"));
    assert_eq!(expect_success(&mut report("")).0, "report.html\n");
    let page = read_text(&workspace, "report.html");
    assert_contains(&page, &["&lt;script&gt;", "&lt;img src=x&gt;", "&quot;&lt;u&gt;"]);
    assert_contains(&page, &["<tr class=\"differs\"><th>--lr</th><td>0.001</td><td>0.5</td>", "<tr><th>--seed</th>"]);
    assert!(["<script", "<img", "<u>", "://"].iter().all(|markup| !page.contains(markup)), "{page}");
    let chart = page.split("<figure>").find(|chart| chart.contains("<b>loss</b>")).unwrap();
    assert_eq!(Vec::from_iter(chart.split("<polyline").skip(1).map(|line| line.matches("<circle").count())), [3, 2]);

    expect_failure(&mut report(""), &["report.html already exists", "--overwrite"]);
    expect_failure(&mut report("--overwrite --out first/metrics.jsonl"), &["would replace the input"]);
    expect_failure(&mut report("student --overwrite"), &["student is not a run directory"]);
    assert_eq!(read_text(&workspace, "report.html"), page);
}
