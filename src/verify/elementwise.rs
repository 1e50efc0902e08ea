//! Cases for elementwise maps and Gaussian noise.

use anyhow::Result;

use super::Purpose::Check;
use super::{CaseTable, Harness, Tolerance};
use crate::backend::DType::F32;
use crate::backend::operations::{AddNoise, MapElements};

pub(super) fn add_cases(table: &mut CaseTable) {
    for (row_count, column_count) in [(1, 1), (37, 5), (3, 2051)] {
        table.add(Check, format!("map_elements/{row_count}x{column_count}"), move |harness| {
            run_maps(harness, row_count, column_count)
        });
    }
    for count in [3, 9001] {
        table.add(Check, format!("noise/{count}"), move |harness| {
            let values = &harness.create_random(F32, 1, count, 0.5)?;
            harness.device.add_noise(&AddNoise { values, key: harness.create_key(), sigma: 2.0 })?;
            harness.record("values", values, Tolerance::ELEMENTWISE)
        });
    }
}

fn run_maps(harness: &Harness, row_count: usize, column_count: usize) -> Result<()> {
    let create_random = |row_count, column_count| harness.create_random(F32, row_count, column_count, 2.0);
    let (row, column, operand) = (
        &create_random(1, column_count)?,
        &create_random(row_count, 1)?,
        &harness.create_operand(row_count, column_count)?,
    );
    // Fresh memory is NaN, which an output weight of 0 must ignore.
    let copy = &harness.device.allocate(harness.device.dtype(), row_count, column_count)?;
    MapElements::new(copy, 1.0, &[row]).run(harness.device)?;
    harness.record("copy", copy, Tolerance::EXACT)?;
    for exponent in [1.0, -1.0, 0.5, -0.5, 0.25, -0.25] {
        let padded = &create_random(row_count, column_count + 3)?;
        let output = &padded.slice_columns(1..1 + column_count);
        for factors in [&[][..], &[output, column], &[operand, row]] {
            let map = MapElements::new(output, 0.75, factors).with_offset(0.5).with_bounds(0.125, 1.5);
            map.with_exponent(exponent).with_output_weight(0.25).run(harness.device)?;
        }
        harness.record(&format!("exponent {exponent}"), padded, Tolerance::ELEMENTWISE)?;
    }
    Ok(())
}
