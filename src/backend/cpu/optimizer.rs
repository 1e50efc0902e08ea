//! Gradient clipping and the parameter update.

use anyhow::Result;
use half::bf16;

use super::memory::Access;
use super::parallel::{TASK_SIZE, run_rows, run_tasks};
use super::rows::fill_zero;
use super::vector::{compute_dot, convert, scale_values, vectorize};
use crate::backend::operations::{FillZero, PowerSum, SquaredNorm, UpdateFormula, UpdateParameters, UpdateRule};

pub fn compute_squared_norm(access: &Access, arguments: &SquaredNorm) -> Result<()> {
    let chunks = access.read::<f32>(arguments.input).chunks(TASK_SIZE);
    let mut partial_sums = vec![0.0; chunks.len()];
    run_tasks(partial_sums.iter_mut().zip(chunks), |(sum, chunk)| *sum = f64::from(compute_dot(chunk, chunk)));
    access.write(arguments.output)[0] = partial_sums.iter().sum::<f64>() as f32;
    Ok(())
}

pub fn compute_power_sum(access: &Access, &PowerSum { output, input, exponent }: &PowerSum) -> Result<()> {
    let magnitudes = access.read::<f32>(input).iter().map(|value| value.abs());
    access.write(output)[0] = match exponent {
        f32::INFINITY => magnitudes.fold(0.0, f32::max),
        _ => magnitudes.map(|magnitude| f64::from(magnitude.powf(exponent))).sum::<f64>() as f32,
    };
    Ok(())
}

pub fn update_parameters(access: &Access, arguments: &UpdateParameters) -> Result<()> {
    let norm = access.read::<f32>(arguments.squared_norm)[0].sqrt();
    if !norm.is_finite() {
        return fill_zero(access, &FillZero { output: arguments.gradient });
    }
    let (rule, clip_factor) = (arguments.rule, (arguments.max_norm / (norm + 1e-6)).min(1.0));
    let used_bits = arguments.used_rows.map(|rows| access.read::<u32>(rows.bits));
    let chunk_size = arguments.used_rows.map_or(TASK_SIZE, |rows| rows.row_size);

    let mut states = [0, 1, 2, 3].map(|index| {
        arguments.state.get(index).map_or_default(|state| access.write::<f32>(state)).chunks_mut(chunk_size)
    });
    let mut copies = arguments.operand_copy.map_or_default(|copy| access.write::<bf16>(copy)).chunks_mut(chunk_size);
    let gradients = access.write::<f32>(arguments.gradient).chunks_mut(chunk_size);
    let chunks = access.write::<f32>(arguments.parameters).chunks_mut(chunk_size).zip(gradients);
    let tasks =
        chunks.map(|chunk| (chunk, states.each_mut().map(|state| state.next().unwrap_or_default()), copies.next()));
    run_rows(tasks.enumerate(), chunk_size, |(index, ((parameters, gradient), states, copy))| {
        if used_bits.is_some_and(|bits| bits[index / 32] >> (index % 32) & 1 == 0) {
            let [decay, ..] = rule.coefficients;
            scale_values(parameters, decay);
        } else {
            Chunk { parameters, gradient, states, clip_factor }.apply_rule(rule);
            gradient.fill(0.0);
        }
        if let Some(copy) = copy {
            convert(copy, parameters);
        }
    });
    Ok(())
}

struct Chunk<'a> {
    parameters: &'a mut [f32],
    gradient: &'a [f32],
    /// Those that the formula does not have are empty.
    states: [&'a mut [f32]; 4],
    clip_factor: f32,
}

impl Chunk<'_> {
    /// `update` takes a parameter, its gradient and its state, and returns the new parameter.
    #[inline(always)]
    fn update_elements<const N: usize>(self, update: impl Fn(f32, f32, &mut [f32; N]) -> f32) {
        vectorize!({
            // The loop vectorizes only over local copies: a store could change what a closure borrows.
            let (chunk, update) = (self, update);
            let (Self { parameters, gradient, states, clip_factor }, mut buffers) =
                (chunk, [(); N].map(|()| &mut [][..]));
            let (length, gradient) = (parameters.len(), &gradient[..parameters.len()]);
            buffers.iter_mut().zip(states).for_each(|(buffer, values)| *buffer = &mut values[..length]);
            for index in 0..length {
                let mut state = std::array::from_fn(|buffer| buffers[buffer][index]);
                parameters[index] = update(parameters[index], clip_factor * gradient[index], &mut state);
                buffers.iter_mut().zip(state).for_each(|(values, value)| values[index] = value);
            }
        });
    }

    /// `decay` multiplies the parameter, `l2` times the parameter joins the gradient, and a rate is 1 - beta.
    fn apply_rule(self, UpdateRule { formula, coefficients }: UpdateRule) {
        match formula {
            UpdateFormula::Sgd => {
                let [step_size, l2, ..] = coefficients;
                self.update_elements(move |parameter, gradient, []| {
                    parameter - step_size * (gradient + l2 * parameter)
                });
            }
            UpdateFormula::MomentumSgd => {
                let [step_size, l2, state_decay, state_gain, gradient_weight, state_weight, ..] = coefficients;
                self.update_elements(move |parameter, gradient, [buffer]| {
                    let gradient = gradient + l2 * parameter;
                    *buffer = state_decay * *buffer + state_gain * gradient;
                    parameter - step_size * (gradient_weight * gradient + state_weight * *buffer)
                });
            }
            UpdateFormula::Adam => self.update_elements(move |parameter, gradient, [first, second]| {
                coefficients[0] * parameter
                    - compute_adam_step(coefficients, parameter, gradient, [first, second], |value| value)
            }),
            UpdateFormula::Amsgrad => self.update_elements(move |parameter, gradient, [first, second, maximum]| {
                let select_moment = |value: f32| {
                    *maximum = value.max(*maximum);
                    *maximum
                };
                coefficients[0] * parameter
                    - compute_adam_step(coefficients, parameter, gradient, [first, second], select_moment)
            }),
            UpdateFormula::Kahan => self.update_elements(move |parameter, gradient, [first, second, carry]| {
                // The first coefficient is 1 - decay here, since decay itself would round to 1.
                let step = compute_adam_step(coefficients, parameter, gradient, [first, second], |value| value);
                let change = *carry - (coefficients[0] * parameter + step);
                *carry = change - ((parameter + change) - parameter);
                parameter + change
            }),
            UpdateFormula::Adamax => {
                let [step_size, l2, first_rate, beta2, epsilon, ..] = coefficients;
                self.update_elements(move |parameter, gradient, [first, maximum]| {
                    let gradient = gradient + l2 * parameter;
                    *first += first_rate * (gradient - *first);
                    *maximum = (beta2 * *maximum).max(gradient.abs() + epsilon);
                    parameter - step_size * *first / *maximum
                });
            }
            UpdateFormula::Adagrad => {
                let [step_size, l2, initial_sum, epsilon, ..] = coefficients;
                self.update_elements(move |parameter, gradient, [sum]| {
                    let gradient = gradient + l2 * parameter;
                    *sum += gradient * gradient;
                    parameter - step_size * gradient / ((initial_sum + *sum).sqrt() + epsilon)
                });
            }
            UpdateFormula::RmsProp => self.update_elements(move |parameter, gradient, [second]| {
                apply_rmsprop(coefficients, parameter, gradient, [second, &mut 0.0, &mut 0.0])
            }),
            UpdateFormula::MomentumRmsProp => self.update_elements(move |parameter, gradient, state| {
                apply_rmsprop(coefficients, parameter, gradient, state.each_mut())
            }),
            UpdateFormula::Lion => {
                let [decay, step_size, first_rate, second_rate, ..] = coefficients;
                self.update_elements(move |parameter, gradient, [mean]| {
                    let direction = *mean + first_rate * (gradient - *mean);
                    *mean += second_rate * (gradient - *mean);
                    decay * parameter - step_size * (f32::from(direction > 0.0) - f32::from(direction < 0.0))
                });
            }
            UpdateFormula::Adan => {
                let [
                    decay,
                    first_step,
                    difference_step,
                    first_rate,
                    second_rate,
                    third_rate,
                    correction,
                    epsilon,
                    has_previous,
                    ..,
                ] = coefficients;
                self.update_elements(move |parameter, gradient, [first, mean_difference, second, previous]| {
                    let difference = has_previous * (gradient - std::mem::replace(previous, gradient));
                    let extrapolated = gradient + (1.0 - second_rate) * difference;
                    *first += first_rate * (gradient - *first);
                    *mean_difference += second_rate * (difference - *mean_difference);
                    *second += third_rate * (extrapolated * extrapolated - *second);
                    let step = first_step * *first + difference_step * *mean_difference;
                    decay * (parameter - step / (second.sqrt() * correction + epsilon))
                });
            }
            UpdateFormula::Sophia => {
                let [decay, step_size, first_rate, rho, ..] = coefficients;
                self.update_elements(move |parameter, gradient, [first, hessian]| {
                    *first += first_rate * (gradient - *first);
                    decay * parameter - step_size * (*first / (rho * *hessian + 1e-15)).clamp(-1.0, 1.0)
                });
            }
            UpdateFormula::ScheduleFree => {
                let [step_size, weight_decay, second_rate, correction, epsilon, average_rate, beta1, ..] = coefficients;
                self.update_elements(move |parameter, gradient, [second, iterate, average]| {
                    *second += second_rate * (gradient * gradient - *second);
                    *iterate -=
                        step_size * (gradient / (second.sqrt() * correction + epsilon) + weight_decay * parameter);
                    *average += average_rate * (*iterate - *average);
                    *iterate + beta1 * (*average - *iterate)
                });
            }
        }
    }
}

/// Updates both moments. `select_moment` maps the second to the value under the root.
#[inline(always)]
fn compute_adam_step(
    coefficients: [f32; 11],
    parameter: f32,
    gradient: f32,
    [first, second]: [&mut f32; 2],
    select_moment: impl FnOnce(f32) -> f32,
) -> f32 {
    let [_, l2, first_step, gradient_step, first_rate, beta2, second_rate, correction, epsilon, ..] = coefficients;
    let gradient = gradient + l2 * parameter;
    *first += first_rate * (gradient - *first);
    *second = beta2 * *second + second_rate * gradient * gradient;
    (first_step * *first + gradient_step * gradient) / (select_moment(*second).sqrt() * correction + epsilon)
}

#[inline(always)]
fn apply_rmsprop(coefficients: [f32; 11], parameter: f32, gradient: f32, [second, mean, buffer]: [&mut f32; 3]) -> f32 {
    let [step_size, l2, second_rate, mean_rate, momentum, epsilon, ..] = coefficients;
    let gradient = gradient + l2 * parameter;
    *second += second_rate * (gradient * gradient - *second);
    *mean += mean_rate * (gradient - *mean);
    *buffer = momentum * *buffer + gradient / ((*second - *mean * *mean).max(0.0).sqrt() + epsilon);
    parameter - step_size * *buffer
}
