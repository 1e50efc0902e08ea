//! Cases for the gradient norm and the parameter update.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::DType::{Bf16, F32};
use crate::backend::operations::{FillZero, SquaredNorm, UpdateParameters, UpdateRule, UsedRows};

const ADAMW: UpdateRule = UpdateRule::AdamW { beta1: 0.9, beta2: 0.999, epsilon: 1e-8 };
/// The gradient's amplitude in each step: clipped, not clipped, skipped twice, and as small as Adam's epsilon.
const GRADIENT_AMPLITUDES: [f32; 6] = [1.0, 1e-3, f32::NAN, 1e30, 1e-8, 1e3];

pub(super) fn add_cases(table: &mut CaseTable) {
    for (purpose, count) in [(Check, 8), (Check, 1003), (Check, 1_000_008), (Benchmark, 1 << 26)] {
        table.add(purpose, format!("squared_norm/{count}"), move |harness| {
            let (output, input) = (&harness.device.allocate(F32, 1, 1)?, &harness.create_random(F32, 1, count, 3.0)?);
            harness.run("compute_squared_norm", Cost::count_bytes([input]), &|device| {
                device.compute_squared_norm(&SquaredNorm { output, input })
            })?;
            // Any fast implementation sums in a tree, whose chains are short.
            harness.record("output", output, Tolerance::for_sum(count.isqrt()))
        });
    }
    let create_sgd = |momentum, dampening, nesterov| UpdateRule::Sgd { momentum, dampening, nesterov };
    let rules = [
        (Check, "adamw", ADAMW, 8, 1.0),
        (Check, "adamw", ADAMW, 70_008, 1.0),
        (Check, "adamw-unclipped", ADAMW, 1000, f32::INFINITY),
        (Check, "sgd", create_sgd(0.0, 0.0, false), 1000, 1.0),
        (Check, "sgd-dampened", create_sgd(0.9, 0.25, false), 20_008, 1.0),
        (Check, "sgd-nesterov", create_sgd(0.9, 0.0, true), 1000, 1.0),
        (Benchmark, "adamw", ADAMW, 1 << 26, 1.0),
    ];
    for (purpose, name, rule, count, max_norm) in rules {
        table.add(purpose, format!("optimizer/{name}-{count}"), move |harness| {
            run_steps(harness, rule, count, max_norm, None)
        });
    }
    for (purpose, row_size, count) in [(Check, 40, 2816), (Check, 768, 67 * 768), (Benchmark, 768, 768 << 16)] {
        table.add(purpose, format!("optimizer/adamw-rows{row_size}-{count}"), move |harness| {
            run_steps(harness, ADAMW, count, 1.0, Some(row_size))
        });
    }
}

/// With `row_size`, only every fifth row has a gradient.
fn run_steps(harness: &Harness, rule: UpdateRule, count: usize, max_norm: f32, row_size: Option<usize>) -> Result<()> {
    let device = harness.device;
    // Not much larger than an update, so that a wrong update shows.
    let parameters = &harness.create_random(F32, 1, count, 0.25)?;
    let operand_copy = (device.dtype() == Bf16).then(|| device.allocate(Bf16, 1, count)).transpose()?;
    let state = (0..rule.get_state_count()).map(|_| device.allocate(F32, 1, count)).collect::<Result<Vec<_>>>()?;
    state.iter().try_for_each(|output| device.fill_zero(&FillZero { output }))?;
    let step_count = if harness.is_timed() { 1 } else { GRADIENT_AMPLITUDES.len() };
    for (step, amplitude) in (1..).zip(&GRADIENT_AMPLITUDES[..step_count]) {
        let gradient = &harness.create_random(F32, 1, count, *amplitude)?;
        let mut words = vec![0_u32; count.div_ceil(row_size.unwrap_or(count)).div_ceil(32)];
        for (row, start) in (0..count).step_by(row_size.unwrap_or(count)).enumerate() {
            match row_size.filter(|_| row % 5 != 0) {
                Some(size) => {
                    device.fill_zero(&FillZero { output: &gradient.slice_columns(start..count.min(start + size)) })?
                }
                None => words[row / 32] |= 1 << (row % 32),
            }
        }
        let bits = &device.upload_rows(&words)?.reshape(1, words.len());
        let arguments = UpdateParameters {
            used_rows: row_size.map(|row_size| UsedRows { bits, row_size }),
            parameters,
            operand_copy: operand_copy.as_ref(),
            state: &state,
            gradient,
            squared_norm: &harness.upload(F32, &[amplitude * amplitude * count as f32 / 3.0], 1)?,
            max_norm,
            rule,
            learning_rate: 0.05,
            weight_decay: 0.1,
            step,
        };
        let updated_tensors = state.iter().chain([parameters, gradient]);
        let cost = match row_size {
            None => Cost::count_bytes(updated_tensors.clone().chain(updated_tensors).chain(&operand_copy)),
            Some(_) => Cost::Bytes(
                2 * (parameters.byte_count() + (1 + state.len()) * gradient.byte_count() / 5)
                    + operand_copy.as_ref().map_or(0, |copy| copy.byte_count()),
            ),
        };
        harness.run("update_parameters", cost, &|device| device.update_parameters(&arguments))?;
        let tolerance = Tolerance::for_sum(step as usize);
        harness.record(&format!("step {step} parameters"), parameters, tolerance)?;
        harness.record(&format!("step {step} gradient"), gradient, Tolerance::EXACT)?;
        for (index, buffer) in state.iter().enumerate() {
            harness.record(&format!("step {step} state {index}"), buffer, tolerance)?;
        }
        if let Some(copy) = &operand_copy {
            harness.record(&format!("step {step} operand_copy"), copy, tolerance)?;
        }
    }
    Ok(())
}
