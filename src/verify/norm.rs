//! Cases for RMSNorm.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::DType::F32;
use crate::backend::operations::{Norm, NormGradient, NormKind};

const EPSILON: f32 = 1e-6;

pub(super) fn add_cases(table: &mut CaseTable) {
    let shapes = [
        (Check, 1, 8, 1.0),
        // More rows than the persistent grid of the backward pass holds at once.
        (Check, 4301, 40, 1.0),
        (Check, 37, 576, 1.0),
        (Check, 131, 768, 1.0),
        // Small enough for epsilon to matter.
        (Check, 17, 960, 1e-3),
        (Check, 9, 1024, 1e12),
        (Check, 19, 2048, 1.0),
        (Check, 3, 4096, 1.0),
        (Check, 3, 5120, 1.0),
        (Check, 2, 8192, 1.0),
        (Benchmark, 922, 768, 1.0),
        (Benchmark, 29504, 768, 1.0),
        (Benchmark, 16384, 2048, 1.0),
    ];
    for (purpose, row_count, size, amplitude) in shapes {
        let name = format!("rms_norm/{row_count}x{size}-amplitude{amplitude:e}");
        table.add(purpose, name, move |harness| run_norm(harness, row_count, size, amplitude));
    }
}

fn run_norm(harness: &Harness, row_count: usize, size: usize, amplitude: f32) -> Result<()> {
    let (device, tolerance) = (harness.device, Tolerance::for_sum(size));
    let residual = &harness.create_random(F32, row_count, size, amplitude)?;
    let branch = &harness.create_random(device.dtype(), row_count, size, amplitude)?;
    let (weight, sum) = (&harness.create_operand(1, size)?, &device.allocate(F32, row_count, size)?);
    for (name, sum_and_branch) in [("norm", None), ("residual and norm", Some((sum, branch)))] {
        let output = &device.allocate_activation(row_count, size)?;
        let cost = Cost::count_bytes(
            [output, residual].into_iter().chain(sum_and_branch.into_iter().flat_map(<[_; 2]>::from)),
        );
        harness.run(name, cost, &|device| {
            device.apply_norm(&Norm {
                dropout: None,
                bias: None,
                kind: NormKind::Rms,
                output,
                sum_and_branch,
                residual,
                weight,
                epsilon: EPSILON,
            })
        })?;
        harness.record(name, output, tolerance)?;
    }
    harness.record("sum", sum, Tolerance::EXACT)?;

    // Of the size of the norm's input gradient, so that neither hides the other.
    let residual_gradient = &harness.create_random(F32, row_count, size, amplitude.recip())?;
    let (gradient, weight_gradient) =
        (&harness.create_operand(row_count, size)?, &harness.create_random(F32, 1, size, 1.0)?);
    let arguments = NormGradient {
        bias_gradient: None,
        dropout: None,
        kind: NormKind::Rms,
        residual_gradient,
        gradient,
        weight_gradient,
        input: residual,
        weight,
        epsilon: EPSILON,
    };
    let cost = Cost::count_bytes([residual_gradient, residual_gradient, gradient, gradient, residual]);
    harness.run("backward", cost, &|device| device.backpropagate_norm(&arguments))?;
    harness.record("residual_gradient", residual_gradient, tolerance)?;
    harness.record("gradient", gradient, tolerance)?;
    harness.record("weight_gradient", weight_gradient, Tolerance::for_sum(size.max(row_count)))
}
