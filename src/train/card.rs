//! The model card in `final/`. It has no local path, time or training row, so a resume does not change it.

use std::path::Path;

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use serde_json::{Value, json};

use super::artifact::{CARD_NAME, Manifest, format_checksum_line};
use super::logs::list_scalars;
use super::read_evaluations;
use super::record::{MUTABLE_SETTINGS, RunRecord};
use super::run_directory::FINAL_NAME;
use super::shared_settings::{find_hub_name, format_number, list_shared_settings};
use crate::formats::atomic::write_file;
use crate::formats::source::RepositoryInfo;
use crate::model::adapter::ADAPTER_WEIGHTS_NAME;

/// Returns whether the repository has a card without the tag that ours have.
pub fn has_foreign_card(info: &RepositoryInfo) -> bool {
    info.file_names.iter().any(|name| name == CARD_NAME) && !info.tags.iter().any(|tag| tag == "retort")
}

/// Writes the card into `directory`, which becomes `name` in the run, if that is `final/`.
pub fn write_model_card(run_path: &Path, record: &RunRecord, step: usize, name: &str, directory: &Path) -> Result<()> {
    let target = run_path.join(name);
    let is_own = || Manifest::read(&target).is_ok_and(|manifest| manifest.owns_file(&target, CARD_NAME));
    if name != FINAL_NAME || (target.join(CARD_NAME).exists() && !is_own()) {
        return Ok(());
    }
    let evaluations = read_evaluations(run_path)?;
    let [before, after] = [evaluations.first(), evaluations.last()].map(|row| row.map_or_default(list_scalars));
    let metrics = after.iter().filter(|(key, _)| !key.ends_with("_seconds")).map(|(key, value)| {
        let initial = before.iter().find(|(other, _)| other == key).map_or_default(|(_, value)| format_number(*value));
        // A question's name must not end the code span or the cell.
        [
            key.replace(|character: char| character.is_control() || "`|".contains(character), " "),
            initial,
            format_number(*value),
        ]
    });
    let get_count = |key| record.settings.get(key).and_then(Value::as_u64).unwrap_or(1);
    let settings = list_shared_settings(record).filter(|(key, _)| !MUTABLE_SETTINGS.contains(key));
    let context = json!({
        "job": record.job,
        "version": record.version,
        "base_model": find_hub_name(record, "model").or_else(|| find_hub_name(record, "student")),
        "teacher": find_hub_name(record, "teacher"),
        "is_new": record.settings.get("arch").is_some_and(|name| !name.is_null()),
        "is_adapter": directory.join(ADAPTER_WEIGHTS_NAME).exists(),
        "step_count": step,
        "rows_per_step": (["batch_size", "accumulation_steps", "gpus"].map(get_count).into_iter().fold(1, u64::saturating_mul)),
        "training_row_count": record.training_row_count,
        "held_out_row_count": record.held_out_row_count,
        "metrics": Vec::from_iter(metrics),
        "settings": Vec::from_iter(settings),
    });
    let mut environment = minijinja::Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).build()?);
    let text = environment.render_str(include_str!("card.md.jinja"), minijinja::Value::from(Serde(context)))? + "\n\n";
    write_file(&directory.join(CARD_NAME), format!("{text}{}", format_checksum_line(&text)))
}
