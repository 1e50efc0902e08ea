//! The memory plan, made on a planning device before any weight is read.

use anyhow::{Result, ensure};

use super::step::{Example, Objective, Partner, Stepper};
use crate::backend::{Device, format_gibibytes};
use crate::data::token_file::Token;
use crate::model::config::DecoderConfig;
use crate::model::decoder::TrainableDecoder;
use crate::train::optimizer::{Optimizer, OptimizerSettings};

/// Bounds the host's work in planning; no device holds the activations of more tokens.
const MAX_PASS_TOKEN_COUNT: usize = 1 << 21;
const MEMORY_REMEDY: &str = "lower --batch-size, and --block-size or --max-seq-len";

pub struct MemoryPlanner<'a> {
    pub config: &'a DecoderConfig,
    pub optimizer: OptimizerSettings,
    pub objective: Objective,
    pub micro_batch_count: usize,
    /// Examples per micro-batch.
    pub batch_size: usize,
    pub max_length: usize,
}

pub struct MemoryPlan {
    /// Everything that retort allocates on the device.
    pub peak_bytes: usize,
    pub scratch_bytes: usize,
    /// The most examples in one forward pass.
    pub pass_size: usize,
}

impl MemoryPlanner<'_> {
    pub fn create_plan(&self, device: &Device) -> Result<MemoryPlan> {
        let Self { config, objective, micro_batch_count, batch_size, max_length, .. } = *self;
        let device = &device.create_planner(device.backend().get_free_byte_count()?);
        let (free_byte_count, info) = (device.get_plannable_byte_count()?, device.backend().get_info());
        let model = &TrainableDecoder::load(device, config, max_length, |_| {
            unreachable!("a planning device reads no parameter")
        })?;
        let _optimizer = Optimizer::new(device, &model.parameters, self.optimizer)?;
        ensure!(
            device.get_planned_byte_count() <= free_byte_count,
            "the weights and the optimizer need {}, but {} has {} free: use a smaller model or --optimizer sgd",
            format_gibibytes(device.get_planned_byte_count()),
            info.identifier,
            format_gibibytes(free_byte_count),
        );

        let tokens = &vec![Token::new(0, true); max_length];
        let partner =
            matches!(objective, Objective::Preference { .. }).then_some(Partner::Rejected { tokens, reference: 0.0 });
        let measure = |pass_size: usize| {
            let pass = vec![Example { tokens, partner, is_window: false }; pass_size];
            Stepper { device, model, objective }.plan_scratch(&pass, micro_batch_count * batch_size.div_ceil(pass_size))
        };
        let max_pass_size = (MAX_PASS_TOKEN_COUNT / max_length).max(1);
        // The router loss is defined per micro-batch, so a split would change it.
        let (pass_size, scratch_bytes) = if config.moe.as_ref().is_none_or(|moe| moe.aux_loss_coefficient == 0.0) {
            device.split_to_fit(batch_size.min(max_pass_size), measure)?
        } else {
            ensure!(batch_size <= max_pass_size, "a micro-batch is too large: {MEMORY_REMEDY}");
            (batch_size, measure(batch_size)?)
        };
        device.reserve_scratch(scratch_bytes, MEMORY_REMEDY)?;
        Ok(MemoryPlan {
            peak_bytes: device.get_planned_byte_count() + info.workspace_byte_count,
            scratch_bytes,
            pass_size,
        })
    }
}
