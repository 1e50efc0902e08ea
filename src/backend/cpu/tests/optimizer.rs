use super::*;

const ADAMW: UpdateRule = UpdateRule::AdamW { beta1: 0.9, beta2: 0.99, epsilon: 1e-8 };

struct Optimizer {
    fixture: Fixture,
    parameters: Tensor,
    operand_copy: Tensor,
    state: Vec<Tensor>,
    rule: UpdateRule,
    learning_rate: f32,
    weight_decay: f32,
}

impl Optimizer {
    const MAX_NORM: f32 = 2.0;

    /// All parameters start at 1.
    fn new(rule: UpdateRule, count: usize, learning_rate: f32, weight_decay: f32) -> Self {
        let fixture = Fixture::new(Bf16);
        let [parameters, operand_copy] = [F32, Bf16].map(|dtype| fixture.upload(dtype, &vec![1.0; count], count));
        let state = (0..rule.get_state_count()).map(|_| fixture.upload(F32, &vec![0.0; count], count)).collect();
        Self { fixture, parameters, operand_copy, state, rule, learning_rate, weight_decay }
    }

    fn apply_gradient(&self, values: &[f32], step: u32) -> Result<()> {
        let Self { ref fixture, ref parameters, ref state, rule, learning_rate, weight_decay, .. } = *self;
        let (gradient, squared_norm) = (&fixture.upload(F32, values, values.len()), &fixture.allocate(F32, 1, 1));
        fixture.device.compute_squared_norm(&SquaredNorm { output: squared_norm, input: gradient })?;
        let (operand_copy, max_norm) = (Some(&self.operand_copy), Self::MAX_NORM);
        fixture.device.update_parameters(&UpdateParameters {
            used_rows: None,
            parameters,
            operand_copy,
            state,
            gradient,
            squared_norm,
            max_norm,
            rule,
            learning_rate,
            weight_decay,
            step,
        })?;
        assert!(fixture.download(gradient).iter().all(|&value| value == 0.0), "the gradient is not zeroed");
        Ok(())
    }
}

#[test]
fn updates_match_their_formulas() -> Result<()> {
    let (count, learning_rate, weight_decay) = (20_008, 0.125, 0.25);
    let create_sgd = |momentum, dampening, nesterov| UpdateRule::Sgd { momentum, dampening, nesterov };
    for rule in [ADAMW, create_sgd(0.0, 0.0, false), create_sgd(0.75, 0.25, false), create_sgd(0.75, 0.0, true)] {
        let optimizer = Optimizer::new(rule, count, learning_rate as f32, weight_decay as f32);
        let (mut parameters, mut states) = (vec![1.0; count], vec![(0.0, 0.0); count]);
        for (step, amplitude) in [(1, 1.0), (2, 0.01), (3, 50.0)] {
            let gradient = RandomKey([step, 0]).generate_values(count, amplitude);
            optimizer.apply_gradient(&gradient, step)?;
            let norm = gradient.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
            for ((parameter, (first, second)), gradient) in parameters.iter_mut().zip(&mut states).zip(gradient) {
                let gradient = f64::from(gradient) * (f64::from(Optimizer::MAX_NORM) / (norm + 1e-6)).min(1.0);
                *parameter -= learning_rate
                    * match rule {
                        UpdateRule::AdamW { beta1, beta2, epsilon } => {
                            *first = beta1 * *first + (1.0 - beta1) * gradient;
                            *second = beta2 * *second + (1.0 - beta2) * gradient * gradient;
                            let denominator = (*second / (1.0 - beta2.powi(step as i32))).sqrt() + f64::from(epsilon);
                            weight_decay * *parameter + *first / (1.0 - beta1.powi(step as i32)) / denominator
                        }
                        UpdateRule::Sgd { momentum, dampening, nesterov } => {
                            let gradient = gradient + weight_decay * *parameter;
                            *first = f64::from(momentum) * *first
                                + if step == 1 { gradient } else { f64::from(1.0 - dampening) * gradient };
                            if nesterov { gradient + f64::from(momentum) * *first } else { *first }
                        }
                    };
            }
            optimizer.fixture.assert_matches(&optimizer.parameters, &parameters);
            optimizer.fixture.assert_matches(&optimizer.operand_copy, &parameters);
        }
    }
    Ok(())
}

#[test]
fn updates_below_bfloat16_resolution_accumulate() -> Result<()> {
    let optimizer = Optimizer::new(ADAMW, 8, 1e-4, 0.0);
    (1..=200).try_for_each(|step| optimizer.apply_gradient(&[0.5; 8], step))?;
    optimizer.fixture.assert_matches(&optimizer.parameters, &[0.98; 8]);
    optimizer.fixture.assert_matches(&optimizer.operand_copy, &[0.98; 8]);
    Ok(())
}

#[test]
fn non_finite_norm_changes_neither_parameters_nor_state() -> Result<()> {
    let optimizer = Optimizer::new(ADAMW, 8, 0.1, 0.1);
    optimizer.apply_gradient(&[0.5; 8], 1)?;
    let download_all = || {
        let tensors = optimizer.state.iter().chain([&optimizer.parameters, &optimizer.operand_copy]);
        tensors.map(|tensor| optimizer.fixture.download(tensor)).collect::<Vec<_>>()
    };
    let expected = download_all();
    for value in [f32::NAN, f32::INFINITY, 1e30] {
        optimizer.apply_gradient(&[0.5, 0.5, value, 0.5, 0.5, 0.5, 0.5, 0.5], 2)?;
        assert_eq!(download_all(), expected);
    }
    Ok(())
}
