//! Operations that copy or add whole rows.

use anyhow::Result;

use super::memory::Access;
use super::parallel::{TASK_SIZE, run_rows, run_tasks};
use super::vector::add_scaled;
use crate::backend::operations::{AddBias, BiasGradient, FillZero, GatherRows, NO_ROW, ScatterAddRows};

pub fn fill_zero(access: &Access, arguments: &FillZero) -> Result<()> {
    run_tasks(access.write::<u8>(arguments.output).chunks_mut(16 * TASK_SIZE), |bytes| bytes.fill(0));
    Ok(())
}

pub fn gather_rows(access: &Access, arguments: &GatherRows) -> Result<()> {
    let (input, row_size) = (access.read_operand(arguments.input), arguments.input.column_count());
    let rows = access.write_floats(arguments.output)?.chunks_mut(row_size).zip(access.read::<u32>(arguments.indices));
    run_rows(rows, row_size, |(output, &index)| match index {
        NO_ROW => output.fill(0.0),
        _ => input.copy_row(output, index as usize),
    });
    Ok(())
}

pub fn scatter_add_rows(access: &Access, arguments: &ScatterAddRows) -> Result<()> {
    let (mut output, input) = (access.write_matrix(arguments.output)?, access.read_matrix(arguments.input)?);
    for &[target, source] in access.read::<[u32; 2]>(arguments.pairs) {
        add_scaled(output.row(target as usize), input.row(source as usize), 1.0);
    }
    Ok(())
}

pub fn add_bias(access: &Access, arguments: &AddBias) -> Result<()> {
    let bias = access.read_floats(arguments.bias)?;
    run_rows(access.write_floats(arguments.rows)?.chunks_mut(bias.len()), bias.len(), |row| add_scaled(row, bias, 1.0));
    Ok(())
}

pub fn accumulate_bias_gradient(access: &Access, arguments: &BiasGradient) -> Result<()> {
    accumulate_rows(access.write(arguments.bias_gradient), access.read_floats(arguments.output_gradient)?);
    Ok(())
}

/// Adds each row of `rows` to `sum`, in order.
pub fn accumulate_rows(sum: &mut [f32], rows: &[f32]) {
    for row in rows.chunks(sum.len()) {
        add_scaled(sum, row, 1.0);
    }
}
