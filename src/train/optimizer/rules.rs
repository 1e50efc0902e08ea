//! The scalars of each update, and the elementwise optimizers as formulas of the backend.

use super::{OptimizerKind, OptimizerSettings};
use crate::backend::operations::{UpdateFormula, UpdateRule};
use crate::train::specification::RareFlag;

/// A function of the schedule, so a checkpoint does not store it.
#[derive(Clone, Copy)]
pub struct StepScalars {
    /// Counts the updates, from 1.
    pub step: usize,
    pub learning_rate: f64,
    pub weight_decay: f64,
    pub betas: [f64; 2],
    pub momentum: f64,
    /// Of nadam's momenta so far.
    momentum_product: f64,
    max_learning_rate: f64,
    /// Of schedulefree's weights so far.
    weight_sum: f64,
}

impl StepScalars {
    /// Returns the scalars before the first update.
    pub fn new(settings: &OptimizerSettings) -> Self {
        let OptimizerSettings { learning_rate, weight_decay, betas, momentum, .. } = *settings;
        Self {
            step: 0,
            learning_rate,
            weight_decay,
            betas,
            momentum,
            momentum_product: 1.0,
            max_learning_rate: 0.0,
            weight_sum: 0.0,
        }
    }

    /// `beta1` replaces the first beta, in the bias correction too, or else a momentum that is not 0.
    pub fn advance(mut self, kind: OptimizerKind, step: usize, learning_rate: f64, beta1: Option<f64>) -> Self {
        match beta1 {
            Some(beta1) if kind.uses_betas() => self.betas[0] = beta1,
            Some(momentum) if self.momentum > 0.0 => self.momentum = momentum,
            _ => {}
        }
        if let OptimizerKind::Nadam { momentum_decay, .. } = kind {
            self.momentum_product *= self.get_nadam_momentum(step, momentum_decay);
        }
        self.max_learning_rate = self.max_learning_rate.max(learning_rate);
        self.weight_sum += self.max_learning_rate.powi(2);
        Self { step, learning_rate, ..self }
    }

    pub fn scale_learning_rate(self, factor: f64) -> Self {
        Self { learning_rate: self.learning_rate * factor, ..self }
    }

    /// Returns what corrects the bias of a moving average.
    pub fn get_correction(self, beta: f64) -> f64 {
        (1.0 - beta.powf(self.step as f64)).recip()
    }

    /// Returns the factor of decoupled weight decay.
    pub fn get_decay(self) -> f64 {
        1.0 - self.learning_rate * self.weight_decay
    }

    fn get_nadam_momentum(self, step: usize, momentum_decay: f64) -> f64 {
        self.betas[0] * (1.0 - 0.5 * 0.96_f64.powf(step as f64 * momentum_decay))
    }

    /// Returns `None` for an optimizer that needs whole tensors.
    pub fn create_rule(self, kind: OptimizerKind) -> Option<UpdateRule> {
        use UpdateFormula as Formula;
        let Self { step, learning_rate, weight_decay, betas: [beta1, beta2], momentum, .. } = self;
        let (decay, first_rate, second_rate) = (self.get_decay(), 1.0 - beta1, 1.0 - beta2);
        let (first_step, correction) = (learning_rate * self.get_correction(beta1), self.get_correction(beta2).sqrt());
        let create_adam = |formula, [decay, l2]: [f64; 2], [first_step, gradient_step]: [f64; 2], epsilon: f32| {
            let coefficients =
                [decay, l2, first_step, gradient_step, first_rate, beta2, second_rate, correction, epsilon.into()];
            UpdateRule::new(formula, &coefficients)
        };
        let select_adam = |RareFlag(amsgrad)| if amsgrad { Formula::Amsgrad } else { Formula::Adam };
        Some(match kind {
            OptimizerKind::Sgd { .. } if momentum == 0.0 => {
                UpdateRule::new(Formula::Sgd, &[learning_rate, weight_decay])
            }
            OptimizerKind::Sgd { dampening, nesterov } => {
                let (state_decay, gain) = if step == 1 { (0.0, 1.0) } else { (momentum, 1.0 - dampening) };
                let (gradient_weight, state_weight) = if nesterov { (1.0, momentum) } else { (0.0, 1.0) };
                UpdateRule::new(
                    Formula::MomentumSgd,
                    &[learning_rate, weight_decay, state_decay, gain, gradient_weight, state_weight],
                )
            }
            OptimizerKind::AdamW { eps, amsgrad } => {
                create_adam(select_adam(amsgrad), [decay, 0.0], [first_step, 0.0], eps)
            }
            OptimizerKind::Adam { eps, amsgrad } => {
                create_adam(select_adam(amsgrad), [1.0, weight_decay], [first_step, 0.0], eps)
            }
            OptimizerKind::Kahan { eps } => {
                create_adam(Formula::Kahan, [learning_rate * weight_decay, 0.0], [first_step, 0.0], eps)
            }
            OptimizerKind::Nadam { eps, momentum_decay } => {
                let [current, next] = [step, step + 1].map(|step| self.get_nadam_momentum(step, momentum_decay));
                let weights =
                    [next / (1.0 - self.momentum_product * next), (1.0 - current) / (1.0 - self.momentum_product)];
                create_adam(Formula::Adam, [1.0, weight_decay], weights.map(|weight| learning_rate * weight), eps)
            }
            OptimizerKind::Adamax { eps } => {
                UpdateRule::new(Formula::Adamax, &[first_step, weight_decay, first_rate, beta2, eps.into()])
            }
            OptimizerKind::Adagrad { eps, initial_accumulator_value, lr_decay } => {
                let step_size = learning_rate / (1.0 + (step as f64 - 1.0) * lr_decay);
                UpdateRule::new(Formula::Adagrad, &[step_size, weight_decay, initial_accumulator_value, eps.into()])
            }
            OptimizerKind::RmsProp { eps, alpha, centered } => {
                let formula = if centered || momentum > 0.0 { Formula::MomentumRmsProp } else { Formula::RmsProp };
                let mean_rate = if centered { 1.0 - alpha } else { 0.0 };
                UpdateRule::new(formula, &[learning_rate, weight_decay, 1.0 - alpha, mean_rate, momentum, eps.into()])
            }
            OptimizerKind::Lion => UpdateRule::new(Formula::Lion, &[decay, learning_rate, first_rate, second_rate]),
            OptimizerKind::Adan { eps, beta3 } => {
                let steps = [
                    (1.0 + learning_rate * weight_decay).recip(),
                    first_step,
                    learning_rate * beta2 * self.get_correction(beta2),
                ];
                let others = [self.get_correction(beta3).sqrt(), eps.into(), f64::from(step > 1)];
                UpdateRule::new(Formula::Adan, [steps, [first_rate, second_rate, 1.0 - beta3], others].as_flattened())
            }
            OptimizerKind::Sophia { rho, .. } => {
                UpdateRule::new(Formula::Sophia, &[decay, learning_rate, first_rate, rho])
            }
            OptimizerKind::ScheduleFree { eps } => {
                let average_rate = self.max_learning_rate.powi(2) / self.weight_sum.max(f64::MIN_POSITIVE);
                let coefficients =
                    [learning_rate, weight_decay, second_rate, correction, eps.into(), average_rate, beta1];
                UpdateRule::new(Formula::ScheduleFree, &coefficients)
            }
            OptimizerKind::Lamb { .. }
            | OptimizerKind::Adafactor { .. }
            | OptimizerKind::Muon { .. }
            | OptimizerKind::Shampoo { .. } => return None,
        })
    }
}
