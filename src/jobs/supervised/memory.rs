//! What a run holds on the device, and its memory plan, made on a planning device before any weight is read.

use anyhow::{Result, ensure};

use super::step::{Distillation, Example, Objective, Partner, Stepper};
use crate::backend::operations::CrossEntropyWeights;
use crate::backend::{Device, format_gibibytes};
use crate::data::token_file::Token;
use crate::jobs::passes::{is_splittable, plan_passes};
use crate::model::adaptation::AdapterUsage;
use crate::model::adapter::StoredAdapter;
use crate::model::config::DecoderConfig;
use crate::model::decoder::{Decoder, TrainableDecoder};
use crate::model::layout::Parameter;
use crate::train::algorithm::find_algorithm;
use crate::train::optimizer::{Optimizer, OptimizerSettings};

pub struct MemoryPlanner<'a> {
    pub config: &'a DecoderConfig,
    pub adapter: Option<&'a StoredAdapter>,
    /// Present for the distillation algorithm.
    pub teacher: Option<&'a DecoderConfig>,
    pub optimizer: OptimizerSettings,
    pub dpo_beta: Option<f64>,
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
    /// Returns the model and its teacher.
    pub fn load_models(
        &self,
        device: &Device,
        read_model: impl FnMut(&Parameter) -> Result<Vec<f32>>,
        read_teacher: impl FnMut(&Parameter) -> Result<Vec<f32>>,
    ) -> Result<(TrainableDecoder, Option<Decoder>)> {
        let teacher =
            self.teacher.map(|config| Decoder::load(device, config, self.max_length, read_teacher)).transpose()?;
        let adapter = (self.adapter, AdapterUsage { has_dropout: self.dpo_beta.is_none(), has_rollouts: false });
        let mut model = TrainableDecoder::load_adapted(device, self.config, self.max_length, adapter, read_model)?;
        model.recomputes_layers = self.optimizer.algorithms.has_activation_checkpointing();
        Ok((model, teacher))
    }

    pub fn create_stepper<'a>(
        &self,
        device: &'a Device,
        (model, teacher): &'a (TrainableDecoder, Option<Decoder>),
    ) -> Stepper<'a> {
        let algorithms = self.optimizer.algorithms;
        let (alpha, temperature) =
            find_algorithm!(algorithms, Distillation { alpha, temperature }).unwrap_or((0.0, 1.0));
        let smoothing = find_algorithm!(algorithms, LabelSmoothing { epsilon }).unwrap_or(0.0);
        let weights = CrossEntropyWeights {
            targets: [((1.0 - alpha) * (1.0 - smoothing)) as f32, 0.0],
            uniform: ((1.0 - alpha) * smoothing) as f32,
            z_loss: find_algorithm!(algorithms, ZLoss { weight }).unwrap_or(0.0) as f32,
        };
        let objective =
            self.dpo_beta.map_or(Objective::CrossEntropy(weights), |beta| Objective::Preference { beta: beta as f32 });
        let (weight, temperature) = ((alpha * temperature * temperature) as f32, temperature as f32);
        Stepper {
            device,
            model,
            objective,
            distillation: teacher.as_ref().map(|teacher| Distillation { teacher, temperature, weight }),
        }
    }

    pub fn create_plan(&self, device: &Device) -> Result<MemoryPlan> {
        let Self { config, micro_batch_count, batch_size, max_length, .. } = *self;
        let device = &device.create_planner(device.backend().get_free_byte_count()?);
        let (free_byte_count, info) = (device.get_plannable_byte_count()?, device.backend().get_info());
        let read_parameter = |_: &Parameter| unreachable!("a planning device reads no parameter");
        let models = &self.load_models(device, read_parameter, read_parameter)?;
        let _optimizer = Optimizer::new(device, &models.0.parameters, self.optimizer)?;
        ensure!(
            device.get_planned_byte_count() <= free_byte_count,
            "the weights and the optimizer need {}, but {} has {} free: use a smaller model or --optimizer adafactor",
            format_gibibytes(device.get_planned_byte_count()),
            info.identifier,
            format_gibibytes(free_byte_count),
        );

        let (tokens, stepper) = (&vec![Token::new(0, true); max_length], self.create_stepper(device, models));
        let mixed =
            find_algorithm!(self.optimizer.algorithms, Mixup {}).map(|()| Partner::Mixed { tokens, share: 0.5 });
        let partner = mixed.or(self.dpo_beta.map(|_| Partner::Rejected { tokens, reference: 0.0 }));
        let measure = |pass_size: usize| {
            let pass = vec![Example { tokens, partner, is_window: mixed.is_some() }; pass_size];
            stepper.plan_scratch(&pass, micro_batch_count * batch_size.div_ceil(pass_size))
        };
        let (pass_size, scratch_bytes) =
            plan_passes(device, config, (batch_size, max_length), "--batch-size", measure)?;
        let batch_flag = if is_splittable(config) { "" } else { "--batch-size, " };
        let remedy =
            format!("lower {batch_flag}--block-size or --max-seq-len, or pass --algorithm activation_checkpointing");
        device.reserve_scratch(scratch_bytes, &remedy)?;
        Ok(MemoryPlan {
            peak_bytes: device.get_planned_byte_count() + info.workspace_byte_count,
            scratch_bytes,
            pass_size,
        })
    }
}
