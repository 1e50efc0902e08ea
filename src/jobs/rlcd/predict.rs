//! Inference: the answers of a decision model, as laya would report them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::calibration::Calibration;
use super::inputs::{Inputs, Usage};
use super::items::{CHUNK_RECORD_COUNT, compute_step_shape, predict_items};
use super::metrics::Prediction;
use super::settings::InputSettings;
use super::step::Predictor;
use crate::backend::Device;
use crate::data::decisions::sequence::EncodedRecord;
use crate::formats::output::RowWriter;
use crate::formats::source::LAYA_CONFIG_NAME;
use crate::model::encoder::Encoder;
use crate::model::encoder::stored::StoredEncoder;

/// Writes a row for each record to `out`, or to standard output.
pub fn write_predictions(
    device: &Device,
    settings: &InputSettings,
    batch_size: usize,
    out: Option<&Path>,
    overwrite: bool,
) -> Result<()> {
    let mut inputs = Inputs::open(settings, Usage::Prediction)?;
    let directory = &inputs.directory;
    ensure!(!directory.is_bare, "{} has no decision head; train one with retort rlcd", settings.model);
    let calibration = Calibration::parse(&directory.laya_json)
        .with_context(|| directory.path.join(LAYA_CONFIG_NAME).display().to_string())?;
    let stored = StoredEncoder::open(directory, 0)?;
    let mut writer = RowWriter::create(out, overwrite, &inputs.list_input_paths(settings))?;
    let mut records = inputs.load_records("--data", &settings.data)?;
    records.truncate(settings.max_records.unwrap_or(usize::MAX));
    run_inference(device, &inputs, &stored, &records, batch_size, |predictor| {
        for chunk in records.chunks(CHUNK_RECORD_COUNT) {
            let mut predictions = predict_items(predictor, &inputs.builder, chunk)?.into_iter();
            for record in chunk {
                let answers = record.items.iter().zip(&mut predictions).map(|(item, prediction)| {
                    let dropped_count = inputs.builder.count_dropped_tokens(record, item);
                    (&item.encoded.question.name, format_answer(&prediction, &calibration, dropped_count))
                });
                let id = record.id.clone().unwrap_or(record.location.get_number().into());
                writer.write_row(&json!({"id": id, "answers": Value::from_iter(answers)}))?;
            }
        }
        Ok(())
    })?;
    writer.finish()
}

/// Loads the model, and calls `run` with a predictor that is planned for `records`.
pub(super) fn run_inference<T>(
    device: &Device,
    inputs: &Inputs,
    stored: &StoredEncoder,
    records: &[EncodedRecord],
    batch_size: usize,
    run: impl FnOnce(&Predictor) -> Result<T>,
) -> Result<T> {
    let (shape, max_length) = compute_step_shape(&inputs.builder, records.iter(), batch_size);
    let encoder = Encoder::load(device, &inputs.directory.config, max_length, |tensor| stored.read_parameter(tensor))?;
    run(&Predictor::new(device, &encoder, shape)?)
}

fn format_answer(prediction: &Prediction, calibration: &Calibration, dropped_token_count: usize) -> Value {
    let mut answer = json!({
        "logits": prediction.logits,
        "probabilities": prediction.compute_probabilities(calibration.get_temperature(&prediction.question)),
        "answer": prediction.question.format_answer(prediction.get_answer()),
        "state_tokens_dropped": dropped_token_count,
    });
    if let Some(is_abstained) = calibration.is_abstained(prediction) {
        answer["is_abstained"] = is_abstained.into();
    }
    answer
}
