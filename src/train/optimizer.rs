//! The optimizers: their settings, their state, and one update of a model's flat parameter buffer.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::specification::{EPSILON, FLAG, FRACTION, define_choices};
use crate::backend::DType::F32;
use crate::backend::operations::{SquaredNorm, UpdateParameters, UpdateRule};
use crate::backend::{Device, Tensor};
use crate::model::parameters::{TrainableParameters, allocate_zeros};

const DEFAULT_EPSILON: f32 = 1e-8;

define_choices! {
    OptimizerKind, "optimizer";
    "adamw" => AdamW { eps: f32 = DEFAULT_EPSILON => EPSILON },
    "sgd" => Sgd { dampening: f64 = 0.0 => FRACTION, nesterov: bool = false => FLAG },
}

/// Serialized fields are named after their flags.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct OptimizerSettings {
    #[serde(rename = "optimizer")]
    pub kind: OptimizerKind,
    #[serde(rename = "lr")]
    pub learning_rate: f64,
    pub embedding_lr_scale: f64,
    pub betas: [f64; 2],
    pub momentum: f64,
    pub weight_decay: f64,
    /// 0 is off.
    pub grad_clip: f64,
}

impl OptimizerSettings {
    /// Returns AdamW with PyTorch's defaults, and gradients clipped to a norm of 1.
    pub fn create_adamw(learning_rate: f64) -> Self {
        Self {
            kind: OptimizerKind::AdamW { eps: DEFAULT_EPSILON },
            learning_rate,
            embedding_lr_scale: 1.0,
            betas: [0.9, 0.999],
            momentum: 0.9,
            weight_decay: 0.01,
            grad_clip: 1.0,
        }
    }

    pub fn create_rule(&self) -> Result<UpdateRule> {
        let ([beta1, beta2], momentum) = (self.betas, self.momentum as f32);
        Ok(match self.kind {
            OptimizerKind::AdamW { eps: epsilon } => UpdateRule::AdamW { beta1, beta2, epsilon },
            OptimizerKind::Sgd { dampening, nesterov } => {
                let is_valid = !nesterov || (momentum > 0.0 && dampening == 0.0);
                ensure!(is_valid, "sgd:nesterov=true needs a --momentum above 0 and no dampening");
                UpdateRule::Sgd { momentum, dampening: dampening as f32, nesterov }
            }
        })
    }
}

pub struct Optimizer<'a> {
    pub device: &'a Device,
    pub parameters: &'a TrainableParameters,
    /// Each has the layout of the gradient.
    pub state: Vec<Tensor>,
    settings: OptimizerSettings,
    rule: UpdateRule,
    /// The trained ranges of the layout, each with its factor on the learning rate.
    segments: Vec<(Range<usize>, f64)>,
    squared_norm: Tensor,
}

/// An update that is queued on the device.
pub struct PendingUpdate(crate::backend::Download);

impl PendingUpdate {
    /// Returns the gradient's norm before clipping. If it is not finite, weights and state are unchanged.
    pub fn wait_for_gradient_norm(self) -> Result<f64> {
        Ok(f64::from(f32::from_bits((self.0)()?[0])).sqrt())
    }
}

impl<'a> Optimizer<'a> {
    pub fn new(device: &'a Device, parameters: &'a TrainableParameters, settings: OptimizerSettings) -> Result<Self> {
        let (rule, trained_range) = (settings.create_rule()?, parameters.trained_range.clone());
        let state = (0..rule.get_state_count()).map(|_| allocate_zeros(device, F32, trained_range.len()));
        let (state, squared_norm) = (state.collect::<Result<_>>()?, device.allocate(F32, 1, 1)?);
        let mut optimizer =
            Self { device, parameters, state, settings, rule, segments: vec![(trained_range, 1.0)], squared_norm };
        if settings.embedding_lr_scale != 1.0 || parameters.embedding_usage.is_some() {
            optimizer.scale_learning_rate(parameters.layout.get_embedding_range(), settings.embedding_lr_scale);
        }
        Ok(optimizer)
    }

    /// Multiplies the learning rate of the trained parameters in `range` of the layout by `factor`.
    pub fn scale_learning_rate(&mut self, range: Range<usize>, factor: f64) {
        let segments = self.segments.iter().flat_map(|&(Range { start, end }, scale)| {
            let [first, last] = [range.start, range.end].map(|offset| offset.clamp(start, end));
            [(start..first, scale), (first..last, scale * factor), (last..end, scale)]
        });
        self.segments = segments.filter(|(range, _)| !range.is_empty()).collect();
    }

    /// Queues clipping, the update of `step` (from 1) and the zeroing of the gradient. Does not wait.
    /// `beta1` replaces AdamW's first beta in this step, in the bias correction too, or SGD's momentum if it has one.
    pub fn start_update(&self, step: usize, learning_rate: f64, beta1: Option<f64>) -> Result<PendingUpdate> {
        let Self { device, parameters, settings, squared_norm, .. } = self;
        let rule = match (self.rule, beta1) {
            (UpdateRule::AdamW { beta2, epsilon, .. }, Some(beta1)) => UpdateRule::AdamW { beta1, beta2, epsilon },
            (UpdateRule::Sgd { momentum, dampening, nesterov }, Some(beta1)) if momentum > 0.0 => {
                UpdateRule::Sgd { momentum: beta1 as f32, dampening, nesterov }
            }
            (rule, _) => rule,
        };
        let used_rows = parameters.embedding_usage.as_ref().map(|usage| usage.upload(device)).transpose()?;
        device.compute_squared_norm(&SquaredNorm { output: squared_norm, input: &parameters.gradient })?;
        for (range, scale) in &self.segments {
            let first_trained = parameters.trained_range.start;
            let slice = |tensor: &Tensor| tensor.slice_columns(range.clone());
            let slice_trained =
                |tensor: &Tensor| tensor.slice_columns(range.start - first_trained..range.end - first_trained);
            device.update_parameters(&UpdateParameters {
                parameters: &slice(&parameters.master),
                operand_copy: parameters.get_operand_copy().map(slice).as_ref(),
                state: &self.state.iter().map(slice_trained).collect::<Vec<_>>(),
                gradient: &slice_trained(&parameters.gradient),
                squared_norm,
                max_norm: if settings.grad_clip > 0.0 { settings.grad_clip as f32 } else { f32::INFINITY },
                rule,
                learning_rate: (learning_rate * scale) as f32,
                weight_decay: settings.weight_decay as f32,
                step: step as u32,
                used_rows: used_rows.filter(|_| *range == parameters.layout.get_embedding_range()),
            })?;
        }
        device.start_download(squared_norm).map(PendingUpdate)
    }
}
