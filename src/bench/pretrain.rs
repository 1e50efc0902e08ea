//! Timed steps of pretraining, through the code that `retort pretrain` runs.

use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use super::measurement::{
    MemoryMeter, OperationReport, Role, RunSettings, check_step, compute_median, generate_parameter, sort_profile,
};
use super::rlcd::StepReport;
use super::workloads::PretrainWorkload;
use crate::backend::Device;
use crate::data::token_file::Token;
use crate::jobs::supervised::memory::MemoryPlanner;
use crate::jobs::supervised::step::Example;
use crate::model::config_file::parse_config;
use crate::model::layout::Parameter;
use crate::random::{Purpose, RandomKey};
use crate::train::finish_step;
use crate::train::optimizer::{Optimizer, OptimizerSettings};

#[derive(Debug, Serialize)]
pub struct PretrainReport {
    pub workload: PretrainWorkload,
    /// The median of the steps after the warm-up.
    pub step_seconds: f64,
    pub tokens_per_second: f64,
    /// Of the linear layers' and the head's products, over the whole step.
    pub teraflops_per_second: f64,
    /// As `MemoryMeter::read_peak`.
    pub peak_bytes: Option<usize>,
    pub warmup_step_count: usize,
    /// Warm-up included.
    pub steps: Vec<StepReport>,
    /// Empty unless the run is profiled.
    pub profile: Vec<OperationReport>,
}

pub fn measure_workload(device: &Device, workload: &PretrainWorkload, settings: RunSettings) -> Result<PretrainReport> {
    let &PretrainWorkload { batch_size, block_size, learning_rate, .. } = workload;
    let RunSettings { warmup_step_count, step_count, is_profiled, seed } = settings;
    let (meter, config) = (MemoryMeter::start(device)?, &parse_config(&workload.model)?);
    let planner = MemoryPlanner {
        config,
        adapter: None,
        teacher: None,
        optimizer: OptimizerSettings::create_adamw(learning_rate),
        dpo_beta: None,
        micro_batch_count: 1,
        batch_size,
        max_length: block_size + 1,
    };
    let (plan, read_parameter) =
        (planner.create_plan(device)?, |parameter: &Parameter| Ok(generate_parameter(seed, Role::Student, parameter)));
    let models @ (model, _) = &planner.load_models(device, read_parameter, read_parameter)?;
    let (optimizer, stepper) =
        (Optimizer::new(device, &model.parameters, planner.optimizer)?, planner.create_stepper(device, models));
    device.allocate_arena(plan.scratch_bytes)?;

    let run_step = |step: usize| {
        let generate_window = |row: usize| {
            let key = RandomKey::derive(seed, Purpose::Synthetic, u32::MAX - step as u32, row as u32, 0);
            (0..=block_size as u64)
                .map(|position| (key.generate_bits(position) % config.vocab_size as u64) as u32)
                .collect()
        };
        let token_ids: Vec<Vec<u32>> = (0..batch_size).map(generate_window).collect();
        let tokens: Vec<_> = token_ids.iter().flatten().map(|&id| Token::new(id, true)).collect();
        let start = Instant::now();
        let examples: Vec<_> =
            tokens.chunks(block_size + 1).map(|tokens| Example { tokens, partner: None, is_window: true }).collect();
        let pending = stepper.accumulate_gradient(&Vec::from_iter(examples.chunks(plan.pass_size)))?;
        let (metrics, gradient_norm) = finish_step(&optimizer, pending, step, learning_rate, None)?;
        check_step(step, metrics.loss, gradient_norm)?;
        Ok(StepReport { seconds: start.elapsed().as_secs_f64(), loss: metrics.loss, gradient_norm, token_ids })
    };
    let steps = (1..=warmup_step_count + step_count).map(run_step).collect::<Result<Vec<_>>>()?;
    let profile = is_profiled.then(|| device.profile(|| run_step(steps.len() + 1).map(drop))).transpose()?;
    let step_seconds = compute_median(steps[warmup_step_count..].iter().map(|step| step.seconds).collect());
    let tokens_per_second = (batch_size * block_size) as f64 / step_seconds;
    // The tied embedding counts as the head. Each use of a weight takes two operations in each of three products.
    let matrices = model.decoder.layout.parameters.iter().filter(|parameter| parameter.shape.len() == 2);
    let weight_count: usize = matrices.map(|parameter| parameter.range.len()).sum();
    Ok(PretrainReport {
        workload: workload.clone(),
        step_seconds,
        tokens_per_second,
        teraflops_per_second: 6.0 * weight_count as f64 * tokens_per_second / 1e12,
        peak_bytes: meter.read_peak()?,
        warmup_step_count,
        steps,
        profile: profile.map_or_default(sort_profile),
    })
}
