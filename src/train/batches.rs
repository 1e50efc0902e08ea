//! Which records each step trains on: a function of the settings and the step, so a checkpoint needs only the step.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::TrainSettings;
use crate::backend::Ranks;
use crate::random::{Purpose, RandomKey};

/// The records of one optimizer step.
pub struct StepRecords<'a> {
    /// From 1.
    pub step: usize,
    pub step_count: usize,
    /// Record indices, by micro-batch, of all ranks.
    pub micro_batches: Vec<&'a [usize]>,
    /// The micro-batches that this rank trains on. A partial step may leave it none.
    pub share: Range<usize>,
}

impl<'a> StepRecords<'a> {
    pub fn get_own_micro_batches(&self) -> &[&'a [usize]] {
        &self.micro_batches[self.share.clone()]
    }
}

pub struct BatchPlan<'a> {
    ranks: &'a Ranks,
    batch_size: usize,
    records_per_step: usize,
    steps_per_epoch: usize,
    step_count: usize,
    shuffle_seed: Option<u64>,
    order: Vec<usize>,
    /// The epoch that `order` is shuffled for.
    epoch: Option<usize>,
}

impl<'a> BatchPlan<'a> {
    pub fn new(settings: &TrainSettings, record_count: usize, ranks: &'a Ranks) -> Result<Self> {
        let records_per_step = (settings.batch_size * settings.accumulation_steps).saturating_mul(ranks.count);
        let steps_per_epoch = record_count.div_ceil(records_per_step);
        let step_count = match (settings.epochs, settings.max_steps) {
            (None, Some(max_steps)) => max_steps,
            (epochs, max_steps) => {
                steps_per_epoch.saturating_mul(epochs.unwrap_or(1)).min(max_steps.unwrap_or(usize::MAX))
            }
        };
        ensure!(
            u32::try_from(step_count).is_ok(),
            "{step_count} steps exceed the limit of 2^32 - 1; lower --max-steps or --epochs"
        );
        Ok(Self {
            ranks,
            batch_size: settings.batch_size,
            records_per_step,
            steps_per_epoch,
            step_count,
            shuffle_seed: (!settings.no_shuffle).then_some(settings.seed),
            order: (0..record_count).collect(),
            epoch: None,
        })
    }

    pub fn step_count(&self) -> usize {
        self.step_count
    }

    pub fn steps_per_epoch(&self) -> usize {
        self.steps_per_epoch
    }

    /// Steps do not span epochs, so an epoch's last step and last micro-batch may be partial.
    pub fn select_records(&mut self, step: usize) -> StepRecords<'_> {
        let epoch = (step - 1) / self.steps_per_epoch;
        if let Some(seed) = self.shuffle_seed
            && self.epoch.replace(epoch) != Some(epoch)
        {
            self.order.sort_unstable();
            RandomKey::derive(seed, Purpose::Shuffle, epoch as u32, 0, 0).shuffle(&mut self.order);
        }
        let start = (step - 1) % self.steps_per_epoch * self.records_per_step;
        let end = self.order.len().min(start + self.records_per_step);
        let micro_batches: Vec<_> = self.order[start..end].chunks(self.batch_size).collect();
        StepRecords {
            step,
            step_count: self.step_count,
            share: self.ranks.get_share(micro_batches.len()),
            micro_batches,
        }
    }
}
