//! From tokenized records to the items of `step`, and to predictions.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::metrics::Prediction;
use super::step::{Item, Predictor, StepShape};
use crate::data::decisions::sequence::{EncodedRecord, Sequence, SequenceBuilder};
use crate::random::RandomKey;

/// Bounds the host memory of sequences that are built for inference.
pub const CHUNK_RECORD_COUNT: usize = 1024;

pub fn create_item(sequence: &Sequence, key: RandomKey) -> Item<'_> {
    let Sequence { token_ids, marker_positions, question_type, target } = sequence;
    Item { token_ids, marker_positions, question_type: *question_type as usize, target, key }
}

/// Returns the worst case of any `record_count` of `records`, and the length of the longest item.
pub fn compute_step_shape<'a>(
    builder: &SequenceBuilder,
    records: impl Iterator<Item = &'a EncodedRecord>,
    record_count: usize,
) -> (StepShape, usize) {
    let (mut item_counts, mut token_counts, mut option_count, mut max_length) = (Vec::new(), Vec::new(), 1, 1);
    for record in records {
        let lengths = record.items.iter().map(|item| builder.count_tokens(record, item));
        item_counts.push(record.items.len());
        token_counts.push(lengths.clone().sum());
        max_length = lengths.fold(max_length, usize::max);
        option_count =
            record.items.iter().map(|item| item.encoded.question.labels.len()).fold(option_count, usize::max);
    }
    let [item_count, token_count] = [item_counts, token_counts].map(|mut counts| {
        counts.sort_unstable();
        counts.iter().rev().take(record_count).sum::<usize>().max(1)
    });
    (StepShape { item_count, token_count, option_count }, max_length)
}

/// Returns a prediction for each item of each record, in order.
pub fn predict_items(
    predictor: &Predictor,
    builder: &SequenceBuilder,
    records: &[EncodedRecord],
) -> Result<Vec<Prediction>> {
    let mut predictions = Vec::new();
    for (chunk, first_index) in records.chunks(CHUNK_RECORD_COUNT).zip((0..).step_by(CHUNK_RECORD_COUNT)) {
        let sources = chunk.iter().zip(first_index..);
        let sources = sources.flat_map(|(record, index)| record.items.iter().map(move |item| (index, record, item)));
        let sequences: Vec<_> =
            sources.clone().map(|(_, record, item)| builder.build_sequence(record, item, None)).collect();
        let items: Vec<_> = sequences.iter().map(|sequence| create_item(sequence, RandomKey::default())).collect();
        for ((record_index, record, item), logits) in sources.zip(predictor.compute_logits(&items)?) {
            let question = Arc::clone(&item.encoded.question);
            ensure!(
                logits.iter().all(|logit| logit.is_finite()),
                "{}: the logits of question {} are not finite; the weights overflow, so train with a lower --lr",
                record.location,
                question.name
            );
            predictions.push(Prediction { question, record_index, logits, target: item.target.clone() });
        }
    }
    Ok(predictions)
}
