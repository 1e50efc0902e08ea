//! Timed steps of on-policy distillation, through the code that `retort opd` runs.

use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;

use super::measurement::{
    MemoryMeter, OperationReport, Role, RunSettings, check_step, compute_median, generate_parameter, sort_profile,
};
use super::workloads::OpdWorkload;
use crate::backend::Device;
use crate::jobs::opd::distiller::Distiller;
use crate::jobs::opd::step::{MicroBatch, StepShape, Stepper};
use crate::model::config_file::parse_config;
use crate::model::decoder::{Decoder, TrainableDecoder};
use crate::random::{Purpose, RandomKey};
use crate::rollout::{Request, Rollout, RolloutSettings, Sampling};
use crate::train::finish_step;
use crate::train::optimizer::{Optimizer, OptimizerSettings};

#[derive(Debug, Serialize)]
pub struct StepReport {
    pub seconds: f64,
    pub rollout_seconds: f64,
    pub loss: f64,
    pub gradient_norm: f64,
    /// Each prompt with its completion.
    #[serde(skip)]
    pub token_ids: Vec<Vec<u32>>,
}

/// Times are medians of the steps after the warm-up.
#[derive(Debug, Serialize)]
pub struct OpdReport {
    pub workload: OpdWorkload,
    pub step_seconds: f64,
    /// Prefill and decoding.
    pub rollout_seconds: f64,
    /// The teacher, the student's forward and backward passes, and the optimizer.
    pub training_seconds: f64,
    /// Of prompts and completions.
    pub tokens_per_second: f64,
    /// For one token of every row, from a separate rollout.
    pub decode_microseconds_per_token: f64,
    /// Of the weights and the mean live cache.
    pub decode_bytes_per_second: f64,
    pub decode_bandwidth_share: Option<f64>,
    /// As `MemoryMeter::read_peak`.
    pub peak_bytes: Option<usize>,
    pub warmup_step_count: usize,
    /// Warm-up included.
    pub steps: Vec<StepReport>,
    /// By descending time; empty unless the run is profiled.
    pub profile: Vec<OperationReport>,
}

pub fn measure_workload(device: &Device, workload: &OpdWorkload, settings: RunSettings) -> Result<OpdReport> {
    let &OpdWorkload { batch_size, prompt_length, completion_length, beta, learning_rate, .. } = workload;
    let RunSettings { warmup_step_count, step_count, is_profiled, seed } = settings;
    let meter = MemoryMeter::start(device)?;

    let length = prompt_length + completion_length;
    let student = &TrainableDecoder::load(device, &parse_config(&workload.student)?, length, |parameter| {
        Ok(generate_parameter(seed, Role::Student, parameter))
    })?;
    let teacher = &Decoder::load(device, &parse_config(&workload.teacher)?, length, |parameter| {
        Ok(generate_parameter(seed, Role::Teacher, parameter))
    })?;
    let optimizer = Optimizer::new(device, &student.parameters, OptimizerSettings::create_adamw(learning_rate))?;
    let sampling = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0 };
    let rollout_settings =
        RolloutSettings { sampling, max_prompt_length: prompt_length, max_completion_length: completion_length };
    let stepper = Stepper::new(
        Distiller { device, student, teacher, beta, temperature: 1.0 },
        Rollout::new(device, &student.decoder, rollout_settings, |_| true, &[])?,
        StepShape {
            micro_batch_count: 1,
            sequence_count: batch_size,
            prompt_length,
            completion_length,
            request_count: batch_size,
        },
        0,
    )?;

    let prompt_key = RandomKey::derive(seed, Purpose::Synthetic, u32::MAX, 0, 0);
    let create_token =
        |index| (prompt_key.generate_bits(index as u64) % student.decoder.config.vocab_size as u64) as u32;
    let prompts: Vec<u32> = (0..batch_size * prompt_length).map(create_token).collect();
    let create_requests = |step: usize| {
        let rows = prompts.chunks(prompt_length).zip(0..);
        rows.map(|(prompt, row)| Request {
            prompt,
            key: RandomKey::derive(seed, Purpose::Rollout, step as u32, row, 0),
        })
        .collect::<Vec<_>>()
    };
    let run_step = |step: usize| {
        let start = Instant::now();
        let queued = stepper.accumulate_gradient(&[MicroBatch::OnPolicy(create_requests(step))])?;
        let rows = prompts.chunks(prompt_length).zip(&queued.completions);
        let token_ids = rows.map(|(prompt, completion)| [prompt, completion].concat()).collect();
        let (metrics, gradient_norm) = finish_step(&optimizer, Box::new(|| queued.wait()), step, learning_rate, None)?;
        let seconds = start.elapsed().as_secs_f64();
        let rollout_seconds =
            metrics.job_metrics["rollout_seconds"].as_f64().context("rollout_seconds is not a number")?;
        check_step(step, metrics.loss, gradient_norm)?;
        Ok(StepReport { seconds, rollout_seconds, loss: metrics.loss, gradient_norm, token_ids })
    };
    let steps = (1..=warmup_step_count + step_count).map(run_step).collect::<Result<Vec<_>>>()?;
    let profile = device.profile(|| match is_profiled {
        true => run_step(steps.len() + 1).map(drop),
        false => stepper.rollout.generate(&create_requests(steps.len() + 1)).map(drop),
    })?;

    let get_median = |get_seconds: fn(&StepReport) -> f64| {
        compute_median(steps[warmup_step_count..].iter().map(get_seconds).collect())
    };
    let step_seconds = get_median(|step| step.seconds);
    let token_seconds = profile["decode_tokens"].seconds / completion_length as f64;
    let decode_bytes_per_second = count_decode_bytes(&student.decoder, workload) as f64 / token_seconds;
    let info = device.backend().get_info();
    Ok(OpdReport {
        workload: workload.clone(),
        step_seconds,
        rollout_seconds: get_median(|step| step.rollout_seconds),
        training_seconds: get_median(|step| step.seconds - step.rollout_seconds),
        tokens_per_second: (batch_size * length) as f64 / step_seconds,
        decode_microseconds_per_token: token_seconds * 1e6,
        decode_bytes_per_second,
        decode_bandwidth_share: info.memory_bandwidth.map(|bandwidth| decode_bytes_per_second / bandwidth),
        peak_bytes: meter.read_peak()?,
        warmup_step_count,
        steps,
        profile: if is_profiled { sort_profile(profile) } else { Vec::new() },
    })
}

/// Returns the mean bytes that one token of every row must read, for a dense student with a tied head.
fn count_decode_bytes(student: &Decoder, workload: &OpdWorkload) -> usize {
    let (config, position_count) = (&student.config, workload.prompt_length + workload.completion_length / 2);
    let position_size = config.layer_count * 2 * config.heads.kv_head_count * config.heads.head_dim;
    (student.layout.element_count + workload.batch_size * position_count * position_size)
        * student.operands.dtype().get_size()
}
