//! The training rows and the held-out rows of a distillation run.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::settings::OpdSettings;
use crate::console::{print_line, print_warning};
use crate::data::examples::{Example, ExampleSettings, load_examples};
use crate::data::pipeline::TextPipeline;
use crate::random::{Purpose, RandomKey};

/// With fewer rows, none is held out by default.
const MIN_ROW_COUNT: usize = 200;
const DEFAULT_FRACTION: f64 = 0.05;
const MAX_HELD_OUT_COUNT: usize = 64;
/// An accuracy needs more rows than a mean over tokens.
const MAX_SCORED_HELD_OUT_COUNT: usize = 512;

pub struct Dataset {
    /// Not empty.
    pub training: Vec<Example>,
    pub held_out: Vec<Example>,
}

impl Dataset {
    /// Validates every row, and reports those that are truncated or dropped.
    pub fn load(settings: &OpdSettings, pipeline: &TextPipeline, vocab_size: usize) -> Result<Self> {
        let load = |paths, example_settings: ExampleSettings| {
            let set = load_examples(paths, pipeline, &example_settings)?;
            set.notices.iter().for_each(print_warning);
            anyhow::Ok(set.examples)
        };
        let shared = settings.sampling.create_example_settings(vocab_size);
        let has_eval_data = !settings.eval_data.is_empty();
        // Only held-out rows are scored.
        let answer_column = shared.answer_column.clone().filter(|_| !has_eval_data);
        let training_settings =
            ExampleSettings { needs_completion: settings.lmbda < 1.0, answer_column, ..shared.clone() };
        let mut training = load(&settings.sampling.data, training_settings)?;
        let held_out = if has_eval_data {
            load(&settings.eval_data, ExampleSettings { needs_completion: settings.lmbda == 0.0, ..shared })?
        } else {
            let count = count_held_out_rows(training.len(), settings.eval_fraction, shared.answer_column.is_some());
            take_random_rows(&mut training, count, settings.training.seed)
        };

        let held_out_prompts: HashSet<u64> = held_out.iter().map(|example| example.prompt_hash).collect();
        let dropped_count = training.extract_if(.., |example| held_out_prompts.contains(&example.prompt_hash)).count();
        let flag = if has_eval_data { "--eval-data" } else { "--eval-fraction" };
        ensure!(!training.is_empty(), "no training row is left: every prompt of --data is held out by {flag}");
        if dropped_count > 0 {
            print_warning(format_args!("{dropped_count} training rows are dropped, since their prompts are held out"));
        }
        if held_out.is_empty() && settings.sampling.answer_column.is_some() {
            print_warning("--answer-column has no held-out row to score; pass --eval-data or --eval-fraction");
        }
        print_line(format_args!("{} training rows, {} held out", training.len(), held_out.len()));
        Ok(Self { training, held_out })
    }

    /// Returns the greatest lengths of a prompt and of a fixed completion.
    pub fn get_max_lengths(&self) -> (usize, usize) {
        self.training.iter().chain(&self.held_out).fold((1, 1), |(prompt_length, completion_length), example| {
            let (fixed_prompt, completion) = example.get_fixed_sequence().unwrap_or_default();
            (prompt_length.max(example.prompt.len()).max(fixed_prompt.len()), completion_length.max(completion.len()))
        })
    }
}

fn count_held_out_rows(row_count: usize, fraction: Option<f64>, is_scored: bool) -> usize {
    // The factor keeps a product such as 0.07 x 100, which rounds to just above 7, from becoming 8.
    let apply_fraction = |fraction: f64| (fraction * row_count as f64 * (1.0 - 1e-12)).ceil() as usize;
    match fraction {
        Some(fraction) => apply_fraction(fraction),
        None if row_count < MIN_ROW_COUNT => 0,
        None => {
            apply_fraction(DEFAULT_FRACTION).min(if is_scored { MAX_SCORED_HELD_OUT_COUNT } else { MAX_HELD_OUT_COUNT })
        }
    }
}

/// Both parts keep their order.
fn take_random_rows(examples: &mut Vec<Example>, count: usize, seed: u64) -> Vec<Example> {
    let mut is_taken: Vec<bool> = (0..examples.len()).map(|index| index < count).collect();
    RandomKey::derive(seed, Purpose::HeldOutRows, 0, 0, 0).shuffle(&mut is_taken);
    let mut is_taken = is_taken.into_iter();
    examples.extract_if(.., |_| is_taken.next() == Some(true)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_holds_out_a_twentieth_of_at_least_200_rows_up_to_a_limit() {
        let row_counts = [199, 200, 201, 2000, 20_000];
        assert_eq!(row_counts.map(|count| count_held_out_rows(count, None, false)), [0, 10, 11, 64, 64]);
        assert_eq!(row_counts.map(|count| count_held_out_rows(count, None, true)), [0, 10, 11, 100, 512]);
    }

    #[test]
    fn explicit_fraction_rounds_up_and_has_no_limit() {
        let cases = [(100, 0.07), (10, 0.01), (2000, 0.5), (2000, 0.0)];
        assert_eq!(cases.map(|(count, fraction)| count_held_out_rows(count, Some(fraction), false)), [7, 1, 1000, 0]);
    }
}
