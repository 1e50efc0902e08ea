//! Cases for the activations.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::dropout::{create_dropout, upload_rows};
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::operations::{
    Activation, ActivationGradient, ActivationInputs, ActivationKind, GateKind, GatedActivation,
    GatedActivationGradient,
};

pub(super) fn add_cases(table: &mut CaseTable) {
    let shapes = [
        (Check, 1, 8, 4.0),
        (Check, 131, 16, 4.0),
        (Check, 37, 2432, 8.0),
        (Check, 5, 1536, 200.0),
        (Check, 3, 6144, 1e12),
        (Benchmark, 922, 2432, 4.0),
        (Benchmark, 29504, 2432, 4.0),
    ];
    for (purpose, row_count, size, amplitude) in shapes {
        for (family, kind) in [("swiglu", GateKind::Silu), ("geglu", GateKind::Gelu)] {
            let name = format!("{family}/{row_count}x{size}-amplitude{amplitude:e}");
            table.add(purpose, name, move |harness| run_gate(harness, kind, row_count, size, amplitude));
        }
    }
    table.add(Check, "activation/identity-131x40-dropout", |harness| {
        run_activation(harness, ActivationKind::Identity, (131, 40), 4.0, true)
    });
    let shapes = [
        (Check, 1, 8, 2.0),
        (Check, 131, 40, 4.0),
        (Check, 37, 3072, 4.0),
        (Check, 5, 768, 1e12),
        (Benchmark, 26976, 3072, 4.0),
    ];
    for (purpose, row_count, size, amplitude) in shapes {
        for (name, kind) in [("relu", ActivationKind::Relu), ("gelu", ActivationKind::Gelu)] {
            for (suffix, has_dropout) in [("", false), ("-dropout", true)] {
                table.add(purpose, format!("activation/{name}-{row_count}x{size}{suffix}"), move |harness| {
                    run_activation(harness, kind, (row_count, size), amplitude, has_dropout)
                });
            }
        }
    }
}

fn run_activation(
    harness: &Harness,
    kind: ActivationKind,
    (row_count, size): (usize, usize),
    amplitude: f32,
    has_dropout: bool,
) -> Result<()> {
    let input = &harness.create_random(harness.device.dtype(), row_count, size, amplitude)?;
    let (bias, rows) = (&harness.create_operand(1, size)?, &upload_rows(harness, row_count)?);
    let inputs = ActivationInputs { input, bias, kind, dropout: has_dropout.then(|| create_dropout(rows)) };
    let output = &harness.device.allocate_activation(row_count, size)?;
    harness.run("forward", Cost::count_bytes([output, input]), &|device| {
        device.apply_activation(&Activation { output, inputs })
    })?;
    harness.record("output", output, Tolerance::ELEMENTWISE)?;

    let gradient = &harness.create_operand(row_count, size)?;
    harness.run("backward", Cost::count_bytes([gradient, gradient, input]), &|device| {
        device.backpropagate_activation(&ActivationGradient { gradient, inputs })
    })?;
    harness.record("gradient", gradient, Tolerance::ELEMENTWISE)
}

fn run_gate(harness: &Harness, kind: GateKind, row_count: usize, size: usize, amplitude: f32) -> Result<()> {
    let gate_up = &harness.create_random(harness.device.dtype(), row_count, 2 * size, amplitude)?;
    let output = &harness.device.allocate_activation(row_count, size)?;
    harness.run("forward", Cost::count_bytes([output, gate_up]), &|device| {
        device.apply_gate(&GatedActivation { output, gate_up, kind })
    })?;
    harness.record("output", output, Tolerance::ELEMENTWISE)?;

    let output_gradient = &harness.create_operand(row_count, size)?;
    harness.run("backward", Cost::count_bytes([gate_up, gate_up, output_gradient]), &|device| {
        device.backpropagate_gate(&GatedActivationGradient { gate_up, output_gradient, kind })
    })?;
    harness.record_columns("gate gradient", gate_up, 0..size, Tolerance::ELEMENTWISE)?;
    harness.record_columns("up gradient", gate_up, size..2 * size, Tolerance::ELEMENTWISE)
}
