//! Records, CSV files and sequences.

use std::collections::BTreeMap;
use std::fs;

use retort::data::decisions::question::read_questions;
use retort::data::decisions::reader::{ColumnSettings, RecordReader};
use retort::data::decisions::sequence::{LengthLimits, SequenceBuilder};

use super::*;
use crate::workspace::assert_close;

fn render_rows(workspace: &Workspace, flags: &str) -> Vec<Value> {
    collect_rows(workspace, &format!("render rlcd {INPUT_FLAGS} {flags}"))
}

fn decode_ids(ids: &Value) -> String {
    let decode_id = |id: f64| match id as u32 {
        BOS_ID => '^',
        EOS_ID => '|',
        MASK_ID => '@',
        id => char::from((id - encode_bytes("\0")[0]) as u8),
    };
    parse_numbers(ids).into_iter().map(decode_id).collect()
}

#[test]
fn sequences_have_the_tokenizers_special_ids_and_soft_targets() {
    let workspace = create_workspace(0);
    let gold = json!({"late": {"probabilities": {"true": 0.9}}, "team": {"probabilities": {"red": 1, "blue": 3}}});
    let record = json!({"text": "a<mask>b", "expected": {"team": "green", "size": 1.75}, "gold": gold});
    fs::write(workspace.join("data.jsonl"), format!("# a comment\n\n{record}\n")).unwrap();
    let rows = render_rows(&workspace, "");
    let expected = [
        ("^choice question: Who?|@ red@ green@ blue|a b|", &[0.25, 0.0, 0.75][..]),
        ("^score question: Size?|@ level 0: s@ level 1: m@ level 2: l|a b|", &[0.0, 0.25, 0.75]),
        ("^noul question: Late?|@ false: n@ true: y|a b|", &[0.1, 0.9]),
    ];
    assert_eq!(rows.len(), expected.len());
    for (row, (text, target)) in rows.iter().zip(expected) {
        assert_eq!(decode_ids(&row["input_ids"]), text);
        assert_eq!(row["marker_pos"], Value::from_iter(text.match_indices('@').map(|(position, _)| position)));
        assert_close(&parse_numbers(&row["target"]), target, 1e-6);
    }
    assert_eq!(collect_rows(&workspace, &format!("predict {INPUT_FLAGS}"))[0]["id"], 3);
}

#[test]
fn records_with_a_question_list_equal_layas() {
    let workspace = create_workspace(0);
    workspace.write_data(&[json!({"state": "a", "expected": {"team": "blue", "size": 0.5}})]);
    let expected = render_rows(&workspace, "");
    let entries = json!([
        {"name": "team", "t": "choice", "ins": "Who?", "crit": TEAMS, "y": 2},
        {"name": "size", "t": "score", "ins": "Size?", "crit": ["s", "m", "l"], "y": 0, "soft": [1, 1, 0]},
    ]);
    workspace.write_data(&[json!({"src": "first", "state": "a", "qs": entries})]);
    assert_eq!(render_rows(&workspace, ""), expected);
}

#[test]
fn a_list_state_keeps_its_end_and_truncation_is_counted() {
    let workspace = create_workspace(0);
    let states = [json!("first, then last"), json!(["first", "last"])];
    workspace.write_data(&states.map(|state| json!({"state": state, "expected": {"team": "red"}})));
    let (rows, warnings) =
        expect_success(&mut create_cpu_command(&workspace, &format!("render rlcd {INPUT_FLAGS} --max-len 50")));
    let texts: Vec<_> = parse_rows(&rows).iter().map(|row| decode_ids(&row["input_ids"])[41..].to_owned()).collect();
    assert_eq!(texts, ["|first, |", "|\"last\"]|"]);
    assert_contains(&warnings, &["2 of 2 items are truncated", "data.jsonl, line 1"]);
    let rows = collect_rows(&workspace, &format!("predict {INPUT_FLAGS} --max-len 90 --max-chars 5"));
    assert_eq!([0, 1].map(|index| &rows[index]["answers"]["team"]["state_tokens_dropped"]), [0, 0]);
    let rows = collect_rows(&workspace, &format!("predict {INPUT_FLAGS} --max-len 50"));
    assert_eq!(rows[0]["answers"]["team"]["state_tokens_dropped"], 9);
}

#[test]
fn options_are_shuffled_uniformly_with_their_targets_except_levels() {
    let workspace = create_workspace(1);
    let columns = ColumnSettings { text_column: "text".to_owned(), label_columns: Vec::new() };
    let mut reader = RecordReader::new(&columns, read_questions(&workspace.join("questions.json")).unwrap(), true);
    let limits = LengthLimits { max_len: 128, head_max_len: 80, max_chars: None };
    let builder = SequenceBuilder::open(&workspace.join("laya/tokenizer"), MASK_ID as usize + 1, limits).unwrap();
    let records = builder.encode_records(reader.read_records(&[workspace.join("data.jsonl")]).unwrap()).unwrap();
    for (item, (label, order_count)) in records[0].items.iter().zip([("@ red", 6), ("@ level 0", 1), ("@ true", 2)]) {
        let mut counts = BTreeMap::<_, usize>::new();
        for step in 0..1200 {
            let key = RandomKey::derive(0, Purpose::OptionOrder, step, 0, 0);
            let sequence = builder.build_sequence(&records[0], item, Some(key));
            let text = decode_ids(&sequence.token_ids.into());
            let index = sequence.target.iter().position(|&probability| probability == 1.0).unwrap();
            assert!(text[sequence.marker_positions[index] as usize..].starts_with(label), "{text}");
            *counts.entry(text).or_default() += 1;
        }
        assert_eq!(counts.len(), order_count);
        // 60 is over three standard deviations of each count.
        assert!(counts.values().all(|count| count.abs_diff(1200 / order_count) < 60), "{counts:?}");
    }
}

#[test]
fn invalid_records_are_reported_by_line_before_training() {
    let workspace = create_workspace(0);
    for (row, expected) in [
        (r#"{"state": "a", "expected": {"team": "pink"}}"#, "unknown label \"pink\""),
        (r#"{"state": "a", "gold": {"team": {"probabilities": {"pink": 1}}}}"#, "unknown label \"pink\""),
        (r#"{"state": "a", "gold": {"team": {"probabilities": {"red": 0}}}}"#, "sum to 0"),
        (r#"{"state": "a", "expected": {"size": 3}}"#, "expected 0 to 2"),
        (r#"{"state": "a", "expected": {"late": "maybe"}}"#, "question late"),
        (r#"{"state": "a", "questions": {"q": {"type": "rank"}}}"#, "expected choice, score or noul"),
        (r#"{"state": "a", "qs": [{"name": "q", "t": "noul", "ins": "", "y": 1, "soft": 0.9}]}"#, "soft is 0.9"),
        (r#"{"expected": {"team": "red"}}"#, "no state"),
        (r#"{"state": "a", "#, "invalid JSON"),
    ] {
        fs::write(workspace.join("data.jsonl"), format!("{}\n{row}\n", create_records(0..1)[0])).unwrap();
        expect_failure(&mut create_rlcd_command(&workspace, "--out run"), &["data.jsonl, line 2", expected]);
        assert!(!workspace.join("run").exists());
    }
}

#[test]
fn a_label_without_a_question_is_reported_once_by_line() {
    let workspace = create_workspace(0);
    workspace.write_data(&["team", "taem", "taem"].map(|name| json!({"state": "a", "expected": {name: "red"}})));
    let warnings = train_model(&workspace, "run", "");
    assert_contains(&warnings, &["no question has that name (first: data.jsonl, line 2)", "2 records without a label"]);
    assert_eq!(warnings.matches("taem").count(), 1);
}

#[test]
fn options_that_do_not_fit_are_named_with_the_length_that_fits() {
    let workspace = create_workspace(2);
    // The levels differ from their 9th token.
    let parts = ["data.jsonl, line 1: question size", "--head-max-len 43"];
    expect_failure(&mut create_rlcd_command(&workspace, "--out run --head-max-len 42"), &parts);
    expect_failure(&mut create_cpu_command(&workspace, &format!("predict {INPUT_FLAGS} --head-max-len 42")), &parts);
    assert_eq!(render_rows(&workspace, "--head-max-len 43").len(), 6);
    let warnings = train_model(&workspace, "run", "--max-len 45");
    assert_contains(&warnings, &["data.jsonl, line 1: question size", "--max-len", "2 items are skipped"]);
    assert_eq!(workspace.read_column("run/metrics.jsonl", "item_count"), [4.0]);
}

#[test]
fn csv_files_are_read_as_spreadsheets_save_them() {
    let workspace = create_workspace(0);
    let render_table = |content: &str| {
        fs::write(workspace.join("data.csv"), content).unwrap();
        collect_rows(&workspace, "render rlcd --model laya --data data.csv")
    };
    let expected = render_table("text,label\n\"a, \"\"b\"\"\nc\",None\nNA,red\nd,None\n");
    assert!(decode_ids(&expected[0]["input_ids"]).ends_with("category.|@ None@ red|a, \"b\"\nc|"));
    assert_eq!(Value::from_iter(expected.iter().map(|row| row["target"][0].clone())), json!([1.0, 0.0, 1.0]));
    for content in [
        "\u{feff}Text;LABEL\r\n\"a, \"\"b\"\"\r\nc\";None\r\n\r\n;\r\nNA;red\r\nd; none \r\n",
        "Tickets, by text\n\nid\t label\ttext \n1\tNone\t\"a, \"\"b\"\"\nc\"\n2\tred\tNA\n3\tNONE\td",
        "text,label,\r\"a, \"\"b\"\"\rc\",None,\r,pink,\re,,\rNA,red,\rtext,label,\rd,None,\r",
    ] {
        assert_eq!(render_table(content), expected, "{content:?}");
    }
    assert_eq!(render_table("text,label\na,\u{e9}\nb,x\nc,e\u{301}\n")[2]["target"], json!([1.0, 0.0]));
}

#[test]
fn broken_csv_files_are_reported_by_line() {
    let workspace = create_workspace(0);
    for (content, expected) in [
        (&b"text,label\r\n\r\n\"a\r\nb\",x\r\n\r\nc, d,y\r\n"[..], "line 6: the row has 3 cells"),
        (b"label,text\nx,a\ny,\"b\nx,c\n", "line 3: a quote is not closed"),
        (b"text,label\na,x\n\xe9,y\n", "line 3: the text is not UTF-8"),
        (b"body,label\na,x\n", "--text-column"),
        (b"text,team\na,x\n", "--label-column"),
        (b"text,label\na,x\nb,X\n", "1 distinct labels"),
    ] {
        fs::write(workspace.join("data.csv"), content).unwrap();
        let mut command = create_cpu_command(&workspace, "render rlcd --model laya --data data.csv");
        expect_failure(&mut command, &["data.csv", expected]);
    }
}

#[test]
fn csv_options_come_from_the_training_file_and_are_saved() {
    let workspace = create_workspace(0);
    fs::write(workspace.join("data.csv"), "body,team,size\na,red,big\nb,blue,\nc,red,small\n").unwrap();
    fs::write(workspace.join("gold.csv"), "size,body,team\nSmall,d,blue\nbig,e,pink\n").unwrap();
    let flags = "--data data.csv --gold gold.csv --text-column body --label-column team --label-column size";
    let mut command = create_cpu_command(&workspace, &format!("rlcd --model laya --out run {flags}"));
    expect_failure(&mut command, &["gold.csv, line 3", "unknown label \"pink\""]);
    fs::write(workspace.join("gold.csv"), "size,body,team\nSmall,d,blue\n").unwrap();
    let warnings = expect_success(&mut command).1;
    assert_contains(&warnings, &["1 blank text or label cells are skipped (first: data.csv, line 3)"]);
    assert_contains(
        &warnings,
        &["1 of the 2 labels of column team occur only once (first: \"blue\" at data.csv, line 3)"],
    );
    let questions = read_json(&workspace.join("run/final/questions.json"));
    assert_eq!(
        [&questions["team"]["criteria"], &questions["size"]["criteria"]],
        [&json!(["red", "blue"]), &json!(["big", "small"])]
    );
    fs::write(workspace.join("new.csv"), "text\nf\n").unwrap();
    let rows = collect_rows(&workspace, "predict --model run/final --data new.csv");
    assert!(rows.len() == 1 && ["big", "small"].contains(&rows[0]["answers"]["size"]["answer"].as_str().unwrap()));
}

#[test]
fn leaked_records_are_dropped_before_the_record_limit() {
    let workspace = create_workspace(0);
    let (mut records, gold) = (create_records(0..8), create_records(9000..9002));
    (records[0]["id"], records[1]["state"]) = (gold[0]["id"].clone(), gold[1]["state"].clone());
    workspace.write_data(&records);
    write_rows(workspace.join("calibration.jsonl"), &records[2..3]);
    let messages =
        train_model(&workspace, "run", "--gold gold.jsonl --calibration-data calibration.jsonl --max-records 4");
    assert_contains(&messages, &["2 training records are dropped", "1 training records are dropped"]);
    workspace.write_data(&records[3..7]);
    train_model(&workspace, "expected", "");
    assert!(workspace.read_weights("run/final") == workspace.read_weights("expected/final"));
}
