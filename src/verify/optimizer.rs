//! Cases for the gradient norm and the parameter update.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::DType::{Bf16, F32};
use crate::backend::operations::{
    FillZero, MapElements, PowerSum, SquaredNorm, UpdateFormula, UpdateParameters, UsedRows,
};
use crate::train::optimizer::rules::StepScalars;
use crate::train::optimizer::{OptimizerKind, OptimizerSettings};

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
    for (exponent, count) in [(1.0, 1003), (3.5, 70_001), (f32::INFINITY, 1003), (f32::INFINITY, 70_001)] {
        table.add(Check, format!("power_sum/{count}-exponent{exponent}"), move |harness| {
            let (output, input) = (&harness.device.allocate(F32, 1, 1)?, &harness.create_random(F32, 1, count, 3.0)?);
            harness.device.compute_power_sum(&PowerSum { output, input, exponent })?;
            harness.record("output", output, Tolerance::for_sum(count.isqrt()))
        });
    }
    // A name, `--optimizer`, `--momentum`, the length and `max_norm`.
    let rules = [
        (Check, "adamw", "adamw", 0.0, 8, 1.0),
        (Check, "adamw", "adamw", 0.0, 70_008, 1.0),
        (Check, "adamw-unclipped", "adamw", 0.0, 1000, f32::INFINITY),
        (Check, "sgd", "sgd", 0.0, 1000, 1.0),
        (Check, "sgd-dampened", "sgd:dampening=0.25", 0.9, 20_008, 1.0),
        (Check, "sgd-nesterov", "sgd:nesterov=true", 0.9, 1000, 1.0),
        (Check, "amsgrad", "adamw:amsgrad=true", 0.0, 3080, 1.0),
        (Check, "rmsprop-centered", "rmsprop:centered=true", 0.5, 3080, 1.0),
        (Check, "adagrad", "adagrad:initial_accumulator_value=1e-3", 0.0, 3080, 1.0),
        (Benchmark, "adamw", "adamw", 0.0, 1 << 26, 1.0),
    ];
    let others = ["kahan", "nadam", "adamax", "rmsprop", "lion", "adan", "sophia", "schedulefree"];
    for (purpose, name, text, momentum, count, max_norm) in
        rules.into_iter().chain(others.map(|name| (Check, name, name, 0.0, 3080, 1.0)))
    {
        table.add(purpose, format!("optimizer/{name}-{count}"), move |harness| {
            run_steps(harness, OptimizerKind::parse(text)?, momentum, count, max_norm, None)
        });
    }
    for (purpose, row_size, count) in [(Check, 40, 2816), (Check, 768, 67 * 768), (Benchmark, 768, 768 << 16)] {
        table.add(purpose, format!("optimizer/adamw-rows{row_size}-{count}"), move |harness| {
            run_steps(harness, OptimizerKind::parse("adamw")?, 0.0, count, 1.0, Some(row_size))
        });
    }
}

/// With `row_size`, only every fifth row has a gradient.
fn run_steps(
    harness: &Harness,
    kind: OptimizerKind,
    momentum: f64,
    count: usize,
    max_norm: f32,
    row_size: Option<usize>,
) -> Result<()> {
    let device = harness.device;
    let mut scalars =
        StepScalars::new(&OptimizerSettings { momentum, weight_decay: 0.1, ..OptimizerSettings::new(kind) });
    let create_rule = |scalars: StepScalars| scalars.create_rule(kind).expect("the optimizer is elementwise");
    let formula = create_rule(scalars).formula;
    // Kahan's carry is only comparable while it holds whole updates, which are too small to change a parameter.
    let learning_rate = if formula == UpdateFormula::Kahan { 1e-14 } else { 0.05 };
    // Not much larger than an update, so that a wrong update shows.
    let parameters = &harness.create_random(F32, 1, count, 0.25)?;
    let operand_copy = (device.dtype() == Bf16).then(|| device.allocate(Bf16, 1, count)).transpose()?;
    let state = (0..formula.get_state_count()).map(|_| device.allocate(F32, 1, count)).collect::<Result<Vec<_>>>()?;
    state.iter().try_for_each(|output| device.fill_zero(&FillZero { output }))?;
    if formula == UpdateFormula::Sophia {
        let root = &harness.create_random(F32, 1, count, 0.3)?;
        MapElements::new(&state[1], 1.0, &[root, root]).run(device)?;
    }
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
        scalars = scalars.advance(kind, step, learning_rate, None);
        let arguments = UpdateParameters {
            used_rows: row_size.map(|row_size| UsedRows { bits, row_size }),
            parameters,
            operand_copy: operand_copy.as_ref(),
            state: &state,
            gradient,
            squared_norm: &harness.upload(F32, &[amplitude * amplitude * count as f32 / 3.0], 1)?,
            max_norm,
            rule: create_rule(scalars),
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
        let tolerance = Tolerance::for_sum(step);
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
