//! One step from token sequences: rollouts, then the distillation gradient. It reads no file, so that `retort bench`
//! runs the same code as `retort opd`.

use std::time::Instant;

use anyhow::Result;

use super::distiller::{Distiller, LossMetrics, PendingMetrics, Sequence};
use crate::console::print_notice;
use crate::jobs::sampling::MAX_WAVE_SIZE;
use crate::rollout::{Request, Rollout};
use crate::train::{StepMetrics, create_metrics};

/// Bounds the host's work in planning; no device holds the activations of more tokens.
const MAX_PASS_TOKEN_COUNT: usize = 1 << 21;
const MEMORY_REMEDY: &str = "lower --batch-size, --num-generations, --max-seq-len or --max-gen-len";

pub enum MicroBatch<'a> {
    /// The student samples a completion for each request.
    OnPolicy(Vec<Request<'a>>),
    OffPolicy(Vec<Sequence<'a>>),
}

/// The largest step that the memory must hold.
#[derive(Clone, Copy, Debug)]
pub struct StepShape {
    pub micro_batch_count: usize,
    /// Per micro-batch.
    pub sequence_count: usize,
    pub prompt_length: usize,
    pub completion_length: usize,
    /// Requests that should decode together; 0 if nothing is sampled.
    pub request_count: usize,
}

pub struct Stepper<'a> {
    distiller: Distiller<'a>,
    pub rollout: Rollout<'a>,
    max_completion_length: usize,
    /// The most sequences in one forward pass.
    pass_size: usize,
}

/// A step whose gradient is queued.
pub struct QueuedStep {
    metrics: PendingMetrics,
    on_policy_fraction: f64,
    rollout_seconds: f64,
    /// In the order of the requests.
    pub completions: Vec<Vec<u32>>,
    pub truncated_count: usize,
}

impl<'a> Stepper<'a> {
    /// Plans and reserves the device's scratch memory, so that no step allocates. `other_byte_count` is the scratch
    /// that work between steps needs.
    pub fn new(
        distiller: Distiller<'a>,
        mut rollout: Rollout<'a>,
        shape: StepShape,
        other_byte_count: usize,
    ) -> Result<Self> {
        let StepShape { micro_batch_count, sequence_count, prompt_length, completion_length, request_count } = shape;
        let rollout_byte_count =
            if request_count > 0 { rollout.plan_scratch(request_count.min(MAX_WAVE_SIZE))? } else { 0 };
        let free_byte_count = distiller.device.get_plannable_byte_count()?;
        // The router loss is defined per micro-batch, so a split would change it.
        let can_split = distiller.student.decoder.config.moe.as_ref().is_none_or(|moe| moe.aux_loss_coefficient == 0.0);
        let max_pass_size = (MAX_PASS_TOKEN_COUNT / (prompt_length + completion_length)).max(1);
        anyhow::ensure!(can_split || sequence_count <= max_pass_size, "a micro-batch is too large: {MEMORY_REMEDY}");
        let mut pass_size = sequence_count.min(max_pass_size);
        let byte_count = loop {
            let pass_count = micro_batch_count * sequence_count.div_ceil(pass_size);
            let byte_count = distiller.plan_scratch(pass_count, pass_size, (prompt_length, completion_length))?;
            if byte_count <= free_byte_count || pass_size == 1 || !can_split {
                break byte_count;
            }
            pass_size = pass_size.div_ceil(2);
        };
        distiller.device.reserve_scratch(byte_count.max(rollout_byte_count).max(other_byte_count), MEMORY_REMEDY)?;
        if pass_size < sequence_count {
            print_notice(format_args!("to fit in memory, {sequence_count} sequences run in passes of {pass_size}"));
        }
        Ok(Self { distiller, rollout, max_completion_length: completion_length, pass_size })
    }

    /// Samples every request of the step in one batch, and queues the gradient of one mean over all loss tokens.
    pub fn accumulate_gradient(&self, micro_batches: &[MicroBatch]) -> Result<QueuedStep> {
        let on_policy_batches = micro_batches.iter().filter_map(|micro_batch| match micro_batch {
            MicroBatch::OnPolicy(requests) => Some(requests),
            MicroBatch::OffPolicy(_) => None,
        });
        let on_policy_fraction = on_policy_batches.clone().count() as f64 / micro_batches.len() as f64;
        let requests: Vec<Request> = on_policy_batches.flatten().copied().collect();
        let start = Instant::now();
        let completions = self.rollout.generate(&requests)?;
        let rollout_seconds = if requests.is_empty() { 0.0 } else { start.elapsed().as_secs_f64() };

        let mut rollouts = join_completions(&requests, &completions);
        let sequences = micro_batches.iter().map(|micro_batch| match micro_batch {
            MicroBatch::OnPolicy(requests) => rollouts.by_ref().take(requests.len()).collect(),
            MicroBatch::OffPolicy(sequences) => sequences.clone(),
        });
        let sequences: Vec<Vec<Sequence>> = sequences.collect();
        let passes: Vec<_> = sequences.iter().flat_map(|sequences| sequences.chunks(self.pass_size)).collect();
        let metrics = self.distiller.accumulate_gradient(&passes)?;
        drop(rollouts);
        let truncated_count = completions.iter().filter(|tokens| tokens.len() == self.max_completion_length).count();
        Ok(QueuedStep { metrics, on_policy_fraction, rollout_seconds, completions, truncated_count })
    }

    /// Returns the divergence, both KLs and the top-1 agreement, as means over the loss tokens of `sequences`.
    pub fn evaluate(&self, sequences: &[Sequence]) -> Result<[f64; 4]> {
        let loss_token_count: usize = sequences.iter().map(|sequence| sequence.completion.len()).sum();
        let mut means = [0.0; 4];
        for pass in sequences.chunks(self.pass_size) {
            let metrics = self.distiller.evaluate(&[pass])?;
            let values = [metrics.divergence, metrics.forward_kl, metrics.reverse_kl, metrics.top1_agreement];
            for (mean, value) in means.iter_mut().zip(values) {
                *mean += value * metrics.loss_token_count as f64 / loss_token_count as f64;
            }
        }
        Ok(means)
    }
}

impl QueuedStep {
    /// Queue the optimizer first: `train::finish_step` does.
    pub fn wait(self) -> Result<StepMetrics> {
        let LossMetrics {
            divergence,
            router_loss,
            forward_kl,
            reverse_kl,
            entropy,
            top1_agreement,
            loss_token_count,
            token_count,
        } = self.metrics.wait()?;
        let job_metrics = create_metrics([
            ("gkd_loss", divergence.into()),
            ("aux_loss", router_loss.into()),
            ("forward_kl", forward_kl.into()),
            ("reverse_kl", reverse_kl.into()),
            ("top1_agreement", top1_agreement.into()),
            ("valid_tokens", loss_token_count.into()),
            ("on_policy", self.on_policy_fraction.into()),
            ("entropy", entropy.into()),
            ("truncated_fraction", (self.truncated_count as f64 / self.completions.len().max(1) as f64).into()),
            ("rollout_seconds", self.rollout_seconds.into()),
        ]);
        Ok(StepMetrics { loss: divergence + router_loss, token_count, job_metrics, sample: None })
    }
}

pub fn join_completions<'a>(
    requests: &'a [Request<'a>],
    completions: &'a [Vec<u32>],
) -> impl Iterator<Item = Sequence<'a>> {
    requests.iter().zip(completions).map(|(request, completion)| Sequence { prompt: request.prompt, completion })
}
