//! What changes a gradient before the update, or needs another one: clipping, noise, sam and sophia's estimate.

use anyhow::Result;

use super::{Optimizer, OptimizerKind};
use crate::backend::operations::{AddNoise, MapElements, PowerSum, SquaredNorm};
use crate::random::{Purpose, RandomKey};
use crate::train::algorithm::find_algorithm;

impl Optimizer<'_> {
    pub(super) fn get_max_norm(&self) -> f64 {
        if self.settings.grad_clip > 0.0 { self.settings.grad_clip } else { f64::INFINITY }
    }

    /// Returns the order of the norm that is clipped, and the limit of each element, which is off at 0.
    fn get_clipping(&self) -> (f64, f64) {
        find_algorithm!(self.settings.algorithms, GradientClip { norm_type, clip_values }).unwrap_or((2.0, 0.0))
    }

    /// Returns whether the gradient is only scaled to its Euclidean norm.
    pub(super) fn has_plain_clipping(&self) -> bool {
        self.get_clipping() == (2.0, 0.0) && find_algorithm!(self.settings.algorithms, GradientNoise {}).is_none()
    }

    /// Clips the gradient, whose Euclidean norm is `norm`, and adds the noise.
    pub(super) fn adjust_gradient(&self, norm: f64) -> Result<()> {
        let (Self { device, factor, settings, .. }, gradient) = (self, &self.parameters.gradient);
        let ((order, limit), max_norm) = (self.get_clipping(), self.get_max_norm());
        if order == 2.0 || max_norm == f64::INFINITY {
            MapElements::new(factor, (max_norm / (norm + 1e-6)).min(1.0), &[]).run(device)?;
        } else {
            device.compute_power_sum(&PowerSum { output: factor, input: gradient, exponent: order as f32 })?;
            MapElements::new(factor, 1.0, &[factor])
                .with_exponent(if order.is_finite() { order.recip() } else { 1.0 })
                .run(device)?;
            let ratio = MapElements::new(factor, max_norm.recip(), &[factor]).with_offset(1e-6 / max_norm);
            ratio.with_min(1.0).with_exponent(-1.0).run(device)?;
        }
        let limit = if limit > 0.0 { limit } else { f64::INFINITY };
        MapElements::new(gradient, 1.0, &[gradient, factor]).with_bounds(-limit, limit).run(device)?;
        let Some(sigma) = find_algorithm!(settings.algorithms, GradientNoise { sigma }) else { return Ok(()) };
        // One parameter at a time, so that the padding between them stays zero.
        self.parameters.create_trained_layout().parameters.into_iter().zip(0..).try_for_each(|(parameter, index)| {
            let key =
                RandomKey::derive(settings.seed, Purpose::GradientNoise, self.get_update_count() as u32, index, 0);
            device.add_noise(&AddNoise { values: &gradient.slice_columns(parameter.range), key, sigma: sigma as f32 })
        })
    }

    /// With sam, replaces the gradient by the one that `accumulate_gradient` gives at the perturbed weights.
    pub fn recompute_sharp_gradient(&self, accumulate_gradient: impl FnOnce() -> Result<()>) -> Result<()> {
        let Self { device, parameters, factor, .. } = self;
        let options = find_algorithm!(self.settings.algorithms, Sam { rho, adaptive });
        let Some(((rho, is_adaptive), saved)) = options.zip(self.unperturbed_weights.as_ref()) else { return Ok(()) };
        let (weights, gradient) = (&parameters.get_trained_weights(), &parameters.gradient);
        let scale_gradient =
            || if is_adaptive { MapElements::new(gradient, 1.0, &[gradient, weights]).run(device) } else { Ok(()) };
        scale_gradient()?;
        device.compute_squared_norm(&SquaredNorm { output: factor, input: gradient })?;
        scale_gradient()?;
        MapElements::new(factor, 1.0, &[factor]).with_min(1e-24).with_exponent(-0.5).run(device)?;
        MapElements::new(saved, 1.0, &[weights]).run(device)?;
        MapElements::new(weights, rho, &[gradient, factor]).with_output_weight(1.0).run(device)?;
        parameters.refresh_operands(device)?;
        self.zero_gradient()?;
        accumulate_gradient()?;
        MapElements::new(weights, 1.0, &[saved]).run(device)?;
        parameters.refresh_operands(device)
    }

    /// Updates sophia's estimate of the Hessian if it is due. `accumulate_gradient` takes the mean loss on targets that
    /// it samples from the model, and returns their number.
    pub fn estimate_hessian(&self, accumulate_gradient: impl FnOnce() -> Result<usize>) -> Result<()> {
        let OptimizerKind::Sophia { hessian_every, .. } = self.settings.kind else { return Ok(()) };
        if !self.get_update_count().is_multiple_of(hessian_every) {
            return Ok(());
        }
        let (target_count, gradient, [_, beta2]) =
            (accumulate_gradient()?, &self.parameters.gradient, self.settings.betas);
        let term = MapElements::new(&self.state[1], (1.0 - beta2) * target_count as f64, &[gradient, gradient]);
        term.with_output_weight(beta2).run(self.device)?;
        self.zero_gradient()
    }
}
