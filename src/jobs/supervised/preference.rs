//! The output head under DPO's loss.

use std::ops::Range;

use anyhow::Result;

use crate::backend::DType::F32;
use crate::backend::operations::{CrossEntropy, CrossEntropyWeights, PreferenceLoss, PreferencePair};
use crate::backend::{Device, Tensor};
use crate::model::head::OutputHead;

pub struct PreferenceHead<'a> {
    pub head: OutputHead<'a>,
    pub vocab_size: usize,
    pub targets: &'a Tensor,
    pub pairs: &'a [PreferencePair],
    pub beta: f32,
    /// Present in training.
    pub gradient_scale: Option<f32>,
}

/// Returns the indices of consecutive pairs that have at most `max_row_count` rows, or of one pair that has more.
fn group_pairs(pairs: &[PreferencePair], max_row_count: usize) -> Vec<Range<usize>> {
    let mut groups = Vec::<Range<usize>>::new();
    for (index, pair) in pairs.iter().enumerate() {
        match groups.last_mut() {
            Some(group) if (pair.end - pairs[group.start].chosen_start) as usize <= max_row_count => group.end += 1,
            _ => groups.push(index..index + 1),
        }
    }
    groups
}

impl PreferenceHead<'_> {
    /// Writes each pair's log-ratio. In training, overwrites `hidden` with its gradient. That depends on all tokens of
    /// a pair, so the logits of a pair that exceeds one chunk are computed twice.
    pub fn compute_log_ratios(&self, device: &Device, log_ratios: &Tensor, hidden: &Tensor) -> Result<()> {
        let (&Self { ref head, vocab_size, beta, .. }, row_count) = (self, hidden.row_count());
        let chunk_size = OutputHead::get_chunk_size(vocab_size);
        let buffer = &OutputHead::allocate_logits(device, row_count.min(chunk_size), vocab_size)?;
        let (token_losses, unused_losses) =
            (&device.allocate_scratch(F32, row_count, 1)?, &device.allocate_scratch(F32, row_count, 1)?);
        let device_pairs = device.upload_rows(self.pairs)?;
        let write_logits = |rows: &Range<usize>| head.write_logits(device, buffer, &hidden.slice_rows(rows.clone()));
        let run_cross_entropy = |rows: &Range<usize>, gradient_scale: Option<f32>| {
            let [token_losses, unused_losses, targets] =
                &[token_losses, unused_losses, self.targets].map(|tensor| tensor.slice_rows(rows.clone()));
            let (losses, row_scales) =
                if gradient_scale.is_some() { (unused_losses, Some(token_losses)) } else { (token_losses, None) };
            let (logits, weights) = (&buffer.slice_rows(0..rows.len()), CrossEntropyWeights::PLAIN);
            device.compute_cross_entropy(&CrossEntropy { losses, logits, targets, weights, gradient_scale, row_scales })
        };
        for group in group_pairs(self.pairs, chunk_size) {
            let (start, end) = (self.pairs[group.start].chosen_start as usize, self.pairs[group.end - 1].end as usize);
            let chunks = Vec::from_iter(
                OutputHead::list_chunks(end - start, vocab_size).map(|rows| start + rows.start..start + rows.end),
            );
            for rows in &chunks {
                write_logits(rows)?;
                run_cross_entropy(rows, None)?;
            }
            let (log_ratios, pairs) = (&log_ratios.slice_rows(group.clone()), &device_pairs.slice_rows(group));
            device.compute_preference_loss(&PreferenceLoss { log_ratios, token_losses, pairs, beta })?;
            // The buffer still holds the logits of the last chunk.
            for (index, rows) in chunks.iter().rev().enumerate().filter(|_| self.gradient_scale.is_some()) {
                let logits = if index == 0 { buffer.slice_rows(0..rows.len()) } else { write_logits(rows)? };
                run_cross_entropy(rows, self.gradient_scale)?;
                head.backward(device, &hidden.slice_rows(rows.clone()), &[logits])?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::CpuBackend;
    use crate::random::RandomKey;

    #[test]
    fn chunks_and_groups_do_not_change_the_result() -> Result<()> {
        let device = &Device::new(std::rc::Rc::new(CpuBackend::new()), F32, true);
        // Chunks of 1,024 rows: two pairs share one, and the third needs two.
        let (vocab_size, size, row_count, beta) = (32768, 2, 1100, 0.01);
        let pairs = [[0, 3, 5], [5, 6, 9], [9, 555, 1100]].map(|[chosen_start, rejected_start, end]| PreferencePair {
            chosen_start,
            rejected_start,
            end,
            reference: 0.5,
        });
        assert_eq!(group_pairs(&pairs, OutputHead::get_chunk_size(vocab_size)), [0..2, 2..3]);
        let create = |row_count, amplitude| {
            let tensor = device.allocate(F32, row_count, size)?;
            device.upload(&tensor, &RandomKey::default().generate_values(row_count * size, amplitude)).map(|()| tensor)
        };
        let (weight, targets) = (&create(vocab_size, 1.0)?, &device.upload_rows(&Vec::from_iter(0..row_count as u32))?);
        let [actual, expected] = [true, false].map(|is_chunked| {
            let (hidden, gradient, log_ratios) =
                (&create(row_count, 1.0)?, &create(vocab_size, 0.0)?, &device.allocate(F32, 3, 1)?);
            let head = OutputHead { weight, gradient: Some(gradient) };
            if is_chunked {
                PreferenceHead { head, vocab_size, targets, pairs: &pairs, beta, gradient_scale: Some(1.0) }
                    .compute_log_ratios(device, log_ratios, hidden)?;
            } else {
                let (logits, losses) =
                    (&head.compute_logits(device, hidden, vocab_size)?, &device.allocate(F32, row_count, 1)?);
                let weights = CrossEntropyWeights::PLAIN;
                let forward = CrossEntropy { losses, logits, targets, weights, gradient_scale: None, row_scales: None };
                device.compute_cross_entropy(&forward)?;
                device.compute_preference_loss(&PreferenceLoss {
                    log_ratios,
                    token_losses: losses,
                    pairs: &device.upload_rows(&pairs)?,
                    beta,
                })?;
                let (row_scales, losses) = (Some(losses), &device.allocate(F32, row_count, 1)?);
                device.compute_cross_entropy(&CrossEntropy {
                    losses,
                    gradient_scale: Some(1.0),
                    row_scales,
                    ..forward
                })?;
                head.backward(device, hidden, std::slice::from_ref(logits))?;
            }
            anyhow::Ok([
                device.download_floats(log_ratios)?,
                device.download_floats(hidden)?,
                device.download_floats(gradient)?,
            ])
        });
        for (actual, expected) in actual?.iter().zip(expected?) {
            let limit = 1e-4 * expected.iter().fold(0.0, |max, value| value.abs().max(max));
            assert!(
                limit > 0.0 && actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() <= limit)
            );
        }
        Ok(())
    }
}
