//! Gradient clipping and the parameter update.

use anyhow::Result;
use half::bf16;

use super::memory::Access;
use super::parallel::{TASK_SIZE, run_rows, run_tasks};
use super::rows::fill_zero;
use super::vector::{add_scaled, compute_dot, convert, scale_values, vectorize};
use crate::backend::operations::{FillZero, SquaredNorm, UpdateParameters, UpdateRule};

pub fn compute_squared_norm(access: &Access, arguments: &SquaredNorm) -> Result<()> {
    let chunks = access.read::<f32>(arguments.input).chunks(TASK_SIZE);
    let mut partial_sums = vec![0.0; chunks.len()];
    run_tasks(partial_sums.iter_mut().zip(chunks), |(sum, chunk)| *sum = f64::from(compute_dot(chunk, chunk)));
    access.write(arguments.output)[0] = partial_sums.iter().sum::<f64>() as f32;
    Ok(())
}

pub fn update_parameters(access: &Access, arguments: &UpdateParameters) -> Result<()> {
    let &UpdateParameters { rule, learning_rate, weight_decay, step, .. } = arguments;
    let norm = access.read::<f32>(arguments.squared_norm)[0].sqrt();
    if !norm.is_finite() {
        return fill_zero(access, &FillZero { output: arguments.gradient });
    }
    let clip_factor = (arguments.max_norm / (norm + 1e-6)).min(1.0);
    let settings = StepSettings { learning_rate, weight_decay, step };
    let used_bits = arguments.used_rows.map(|rows| access.read::<u32>(rows.bits));
    let chunk_size = arguments.used_rows.map_or(TASK_SIZE, |rows| rows.row_size);

    let mut states = [0, 1].map(|index| {
        arguments.state.get(index).map_or_default(|state| access.write::<f32>(state)).chunks_mut(chunk_size)
    });
    let mut copies = arguments.operand_copy.map_or_default(|copy| access.write::<bf16>(copy)).chunks_mut(chunk_size);
    let gradients = access.write::<f32>(arguments.gradient).chunks_mut(chunk_size);
    let chunks = access.write::<f32>(arguments.parameters).chunks_mut(chunk_size).zip(gradients);
    let tasks =
        chunks.map(|chunk| (chunk, states.each_mut().map(|state| state.next().unwrap_or_default()), copies.next()));
    run_rows(tasks.enumerate(), chunk_size, |(index, ((parameters, gradient), state, copy))| {
        let is_unused = used_bits.is_some_and(|bits| bits[index / 32] >> (index % 32) & 1 == 0);
        match rule {
            UpdateRule::AdamW { .. } if is_unused => scale_values(parameters, settings.get_decay_factor()),
            UpdateRule::AdamW { beta1, beta2, epsilon } => {
                settings.apply_adamw(parameters, state, gradient, clip_factor, [beta1, beta2], epsilon);
                gradient.fill(0.0);
            }
            UpdateRule::Sgd { momentum, dampening, nesterov } => {
                scale_values(gradient, clip_factor);
                settings.apply_sgd(parameters, state[0], gradient, momentum, dampening, nesterov);
                gradient.fill(0.0);
            }
        }
        if let Some(copy) = copy {
            convert(copy, parameters);
        }
    });
    Ok(())
}

#[derive(Clone, Copy)]
struct StepSettings {
    learning_rate: f32,
    weight_decay: f32,
    step: u32,
}

impl StepSettings {
    fn get_decay_factor(self) -> f32 {
        (1.0 - f64::from(self.learning_rate) * f64::from(self.weight_decay)) as f32
    }

    fn apply_adamw(
        self,
        parameters: &mut [f32],
        moments: [&mut [f32]; 2],
        gradient: &[f32],
        clip_factor: f32,
        betas: [f64; 2],
        epsilon: f32,
    ) {
        let learning_rate = f64::from(self.learning_rate);
        let [first_correction, second_correction] = betas.map(|beta| 1.0 - beta.powf(self.step.into()));
        let (step_size, inverse_root_correction) =
            ((learning_rate / first_correction) as f32, second_correction.sqrt().recip() as f32);
        let decay_factor = self.get_decay_factor();
        let ([first_rate, second_rate], beta2) = (betas.map(|beta| (1.0 - beta) as f32), betas[1] as f32);
        let [first_moments, second_moments] = moments;
        let elements = parameters.iter_mut().zip(gradient).zip(first_moments).zip(second_moments);
        vectorize!({
            for (((parameter, gradient), first), second) in elements {
                let gradient = gradient * clip_factor;
                *first += first_rate * (gradient - *first);
                *second = beta2 * *second + second_rate * gradient * gradient;
                *parameter = *parameter * decay_factor
                    - step_size * *first / (second.sqrt() * inverse_root_correction + epsilon);
            }
        });
    }

    /// Overwrites `gradient` with the update direction.
    fn apply_sgd(
        self,
        parameters: &mut [f32],
        buffer: &mut [f32],
        gradient: &mut [f32],
        momentum: f32,
        dampening: f32,
        nesterov: bool,
    ) {
        add_scaled(gradient, parameters, self.weight_decay);
        for (buffer, gradient) in buffer.iter_mut().zip(gradient.iter_mut()) {
            *buffer = if self.step == 1 { *gradient } else { momentum * *buffer + (1.0 - dampening) * *gradient };
            *gradient = if nesterov { *gradient + momentum * *buffer } else { *buffer };
        }
        add_scaled(parameters, gradient, -self.learning_rate);
    }
}
