//! Cases for zero fill, gather, scatter and biases.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::DType::F32;
use crate::backend::operations::{AddBias, BiasGradient, FillZero, GatherRows, NO_ROW, ScatterAddRows};

pub(super) fn add_cases(table: &mut CaseTable) {
    for (purpose, row_count, size) in
        [(Check, 1, 8), (Check, 1031, 40), (Check, 131, 576), (Check, 9, 2048), (Benchmark, 32768, 1024)]
    {
        let shape = format!("{row_count}x{size}");
        table.add(purpose, format!("fill_zero/{shape}"), move |harness| run_fill_zero(harness, row_count * size));
        table.add(purpose, format!("gather_rows/{shape}"), move |harness| run_gather(harness, row_count, size));
        table.add(purpose, format!("scatter_add_rows/{shape}"), move |harness| run_scatter(harness, row_count, size));
        table.add(purpose, format!("bias/{shape}"), move |harness| run_bias(harness, row_count, size));
    }
}

/// The elements on both sides must stay.
fn run_fill_zero(harness: &Harness, count: usize) -> Result<()> {
    let buffer = harness.create_operand(1, count + 16)?;
    let output = &buffer.slice_columns(8..count + 11);
    harness.run("fill_zero", Cost::count_bytes([output]), &|device| device.fill_zero(&FillZero { output }))?;
    harness.record("buffer", &buffer, Tolerance::EXACT)
}

fn run_gather(harness: &Harness, row_count: usize, size: usize) -> Result<()> {
    let input = &harness.create_operand(row_count + 5, size)?;
    let mut indices = harness.generate_indices(row_count, input.row_count());
    indices.iter_mut().skip(2).step_by(29).for_each(|index| *index = NO_ROW);
    let indices = &harness.device.upload_rows(&indices)?;
    for (name, dtype) in [("gather_rows", input.dtype()), ("gather_rows to float32", F32)] {
        let output = &harness.device.allocate(dtype, row_count, size)?;
        let cost = Cost::count_bytes([output, input]);
        harness.run(name, cost, &|device| device.gather_rows(&GatherRows { output, input, indices }))?;
        harness.record(name, output, Tolerance::EXACT)?;
    }
    Ok(())
}

fn run_scatter(harness: &Harness, row_count: usize, size: usize) -> Result<()> {
    let output = &harness.create_random(F32, row_count / 2 + 3, size, 1.0)?;
    let input = &harness.create_random(F32, row_count, size, 1.0)?;
    // One frequent target, as a frequent token gives; others get few rows or none.
    let targets = harness.generate_indices(row_count, output.row_count()).into_iter().zip(0..);
    let mut pairs: Vec<[u32; 2]> = targets.map(|(target, row)| [if row % 16 == 1 { 2 } else { target }, row]).collect();
    pairs.sort_unstable();
    let pairs = &harness.device.upload_rows(&pairs)?;
    let cost = Cost::count_bytes([output, output, input]);
    harness
        .run("scatter_add_rows", cost, &|device| device.scatter_add_rows(&ScatterAddRows { output, input, pairs }))?;
    harness.record("output", output, Tolerance::for_sum(row_count))
}

fn run_bias(harness: &Harness, row_count: usize, size: usize) -> Result<()> {
    let (rows, bias) = (&harness.create_operand(row_count, size)?, &harness.create_operand(1, size)?);
    harness.run("add_bias", Cost::count_bytes([rows, rows]), &|device| device.add_bias(&AddBias { rows, bias }))?;
    harness.record("rows", rows, Tolerance::ELEMENTWISE)?;

    let bias_gradient = &harness.create_random(F32, 1, size, 1.0)?;
    let output_gradient = &harness.create_operand(row_count, size)?;
    harness.run("accumulate_bias_gradient", Cost::count_bytes([output_gradient]), &|device| {
        device.accumulate_bias_gradient(&BiasGradient { bias_gradient, output_gradient })
    })?;
    harness.record("bias_gradient", bias_gradient, Tolerance::for_sum(row_count))
}
