//! Cases for the gated activation.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::operations::{GateKind, GatedActivation, GatedActivationGradient};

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
        let name = format!("swiglu/{row_count}x{size}-amplitude{amplitude:e}");
        table.add(purpose, name, move |harness| run_swiglu(harness, row_count, size, amplitude));
    }
}

fn run_swiglu(harness: &Harness, row_count: usize, size: usize, amplitude: f32) -> Result<()> {
    let gate_up = &harness.create_random(harness.device.dtype(), row_count, 2 * size, amplitude)?;
    let output = &harness.device.allocate_activation(row_count, size)?;
    harness.run("forward", Cost::count_bytes([output, gate_up]), &|device| {
        device.apply_gate(&GatedActivation { output, gate_up, kind: GateKind::Silu })
    })?;
    harness.record("output", output, Tolerance::ELEMENTWISE)?;

    let output_gradient = &harness.create_operand(row_count, size)?;
    harness.run("backward", Cost::count_bytes([gate_up, gate_up, output_gradient]), &|device| {
        device.backpropagate_gate(&GatedActivationGradient { gate_up, output_gradient, kind: GateKind::Silu })
    })?;
    harness.record_columns("gate gradient", gate_up, 0..size, Tolerance::ELEMENTWISE)?;
    harness.record_columns("up gradient", gate_up, size..2 * size, Tolerance::ELEMENTWISE)
}
