//! The averages of the weights: lookahead, ema, swa, and schedulefree's own.

use anyhow::Result;

use super::{Optimizer, OptimizerKind};
use crate::backend::Tensor;
use crate::backend::operations::MapElements;
use crate::train::algorithm::find_algorithm;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WeightSelection {
    /// What is evaluated and saved: the average of ema or swa, if there is one.
    Averaged,
    /// The optimizer's result, without that average.
    Last,
}

impl Optimizer<'_> {
    /// Returns the optimizer's result, unless it is the weights that are being trained.
    fn get_separate_result(&self) -> Option<&Tensor> {
        matches!(self.settings.kind, OptimizerKind::ScheduleFree { .. }).then(|| &self.state[2])
    }

    /// Returns how many of the first `update_count` updates swa averages, or `None` without swa.
    fn count_swa_samples(&self, update_count: usize) -> Option<usize> {
        let (start_step, interval) = find_algorithm!(self.settings.algorithms, Swa { start_step, interval })?;
        Some(update_count.div_ceil(interval).saturating_sub(start_step.div_ceil(interval)))
    }

    pub(super) fn update_averages(&self) -> Result<()> {
        let (device, algorithms, step) = (self.device, self.settings.algorithms, self.get_update_count());
        let weights = &self.parameters.get_trained_weights();
        if let Some(((k, alpha), slow)) =
            find_algorithm!(algorithms, Lookahead { k, alpha }).zip(self.slow_weights.as_ref())
            && step.is_multiple_of(k)
        {
            MapElements::create_average(slow, 1.0 - alpha, &[weights]).run(device)?;
            MapElements::new(weights, 1.0, &[slow]).run(device)?;
            self.parameters.refresh_operands(device)?;
        }
        let ema_decay = find_algorithm!(algorithms, Ema { decay, warmup }).map(|(decay, has_warmup)| {
            if has_warmup { decay.min((1 + step) as f64 / (10 + step) as f64) } else { decay }
        });
        let new_count = self.count_swa_samples(step).filter(|&count| Some(count) != self.count_swa_samples(step - 1));
        let decay = ema_decay.or(new_count.map(|count| 1.0 - 1.0 / count as f64));
        let Some((decay, average)) = decay.zip(self.average.as_ref()) else { return Ok(()) };
        MapElements::create_average(average, decay, &[self.get_separate_result().unwrap_or(weights)]).run(device)
    }

    /// Calls `work`, between steps, while the model has the weights of `selection`.
    pub fn use_weights<T>(&self, selection: WeightSelection, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let has_samples = self.count_swa_samples(self.get_update_count()) != Some(0);
        let average = self.average.as_ref().filter(|_| selection == WeightSelection::Averaged && has_samples);
        let Some(selected) = average.or(self.get_separate_result()) else { return work() };
        // The gradient is zero between steps, so it can hold the weights meanwhile.
        let (device, weights, saved) = (self.device, &self.parameters.get_trained_weights(), &self.parameters.gradient);
        let load_weights = |source| {
            MapElements::new(weights, 1.0, &[source]).run(device)?;
            self.parameters.refresh_operands(device)
        };
        MapElements::new(saved, 1.0, &[weights]).run(device)?;
        load_weights(selected)?;
        let result = work();
        load_weights(saved)?;
        self.zero_gradient().and(result)
    }
}
