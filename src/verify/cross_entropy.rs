//! Cases for cross-entropy and the preference loss.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::divergence::upload_padded;
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::DType::{F32, U32};
use crate::backend::operations::{CrossEntropy, CrossEntropyWeights, PreferenceLoss, PreferencePair, SampleTargets};

const ALL_TERMS: CrossEntropyWeights = CrossEntropyWeights { targets: [0.5, 0.25], uniform: 0.25, z_loss: 0.01 };

#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Plain,
    /// Every term, two targets and row scales.
    Weighted,
    Evaluation,
}

pub(super) fn add_cases(table: &mut CaseTable) {
    let variants = [("", Variant::Plain), ("-weighted", Variant::Weighted), ("-evaluation", Variant::Evaluation)];
    let shapes = [(5, 3, 2.0), (37, 331, 4.0), (9, 331, 100.0), (3, 50257, 8.0), (2, 151936, 8.0)];
    for (suffix, variant) in variants {
        for (row_count, vocab_size, amplitude) in shapes {
            table.add(Check, format!("cross_entropy/{row_count}x{vocab_size}{suffix}"), move |harness| {
                run_cross_entropy(harness, row_count, vocab_size, amplitude, variant)
            });
        }
    }
    for (row_count, vocab_size) in [(16384, 6400), (1024, 151936)] {
        table.add(Benchmark, format!("cross_entropy/{row_count}x{vocab_size}"), move |harness| {
            run_cross_entropy(harness, row_count, vocab_size, 8.0, Variant::Plain)
        });
    }
    for (row_count, vocab_size) in [(9, 3), (37, 1331)] {
        table.add(Check, format!("sample_targets/{row_count}x{vocab_size}"), move |harness| {
            let logits = upload_padded(harness, &harness.generate_values(row_count * vocab_size, 3.0), vocab_size)?;
            let (targets, logits) =
                (&harness.device.allocate(U32, row_count, 1)?, &logits.slice_columns(0..vocab_size));
            harness.device.sample_targets(&SampleTargets {
                targets,
                logits,
                key: harness.create_key(),
                first_index: 5,
            })?;
            harness.record("targets", targets, Tolerance::EXACT)
        });
    }
    table.add(Check, "preference/ragged", run_preference);
}

fn run_cross_entropy(
    harness: &Harness,
    row_count: usize,
    vocab_size: usize,
    amplitude: f32,
    variant: Variant,
) -> Result<()> {
    let (device, is_weighted) = (harness.device, variant == Variant::Weighted);
    let logits = &match harness.is_timed() {
        true => harness.create_random(device.dtype(), row_count, vocab_size, amplitude)?,
        false => upload_padded(harness, &harness.generate_values(row_count * vocab_size, amplitude), vocab_size)?,
    };
    let target_count = 1 + usize::from(is_weighted);
    let mut targets = harness.generate_indices(row_count * target_count, vocab_size);
    targets[..target_count].fill(vocab_size as u32 - 1);
    let row_scales = is_weighted.then(|| harness.create_random(F32, row_count, 1, 2.0)).transpose()?;
    let arguments = CrossEntropy {
        losses: &device.allocate(F32, row_count, 1)?,
        logits: &logits.slice_columns(0..vocab_size),
        targets: &device.upload_rows(&targets)?.reshape(row_count, target_count),
        weights: if is_weighted { ALL_TERMS } else { CrossEntropyWeights::PLAIN },
        gradient_scale: (variant != Variant::Evaluation).then_some(0.125),
        row_scales: row_scales.as_ref(),
    };
    let cost = Cost::count_bytes([logits, logits]);
    harness.run("compute_cross_entropy", cost, &|device| device.compute_cross_entropy(&arguments))?;
    let tolerance = Tolerance { exponent_magnitude: f64::from(2.0 * amplitude), ..Tolerance::for_sum(vocab_size) };
    harness.record("losses", arguments.losses, tolerance)?;
    match variant {
        Variant::Evaluation => harness.record_columns("logits", logits, 0..vocab_size, Tolerance::EXACT),
        _ => harness.record_columns("gradient", logits, 0..vocab_size, tolerance),
    }
}

fn run_preference(harness: &Harness) -> Result<()> {
    let mut end = 0;
    // The last two references saturate the sigmoid.
    let pairs = [(1, 1, 0.0), (33, 7, -3.0), (5, 301, 2.0), (64, 64, 1e4), (2, 3, -1e4)].map(
        |(chosen_count, rejected_count, reference)| {
            let chosen_start = end;
            end += chosen_count + rejected_count;
            PreferencePair { chosen_start, rejected_start: chosen_start + chosen_count, end, reference }
        },
    );
    let arguments = PreferenceLoss {
        log_ratios: &harness.device.allocate(F32, pairs.len(), 1)?,
        token_losses: &harness.create_random(F32, end as usize, 1, 2.0)?,
        pairs: &harness.device.upload_rows(&pairs)?,
        beta: 0.1,
    };
    harness.device.compute_preference_loss(&arguments)?;
    harness.record("log_ratios", arguments.log_ratios, Tolerance::for_sum(306))?;
    harness.record("derivatives", arguments.token_losses, Tolerance::for_sum(306))
}
