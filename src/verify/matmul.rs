//! Cases for dense and grouped matrix products.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::DType::F32;
use crate::backend::operations::MatmulForm::{Forward, InputGradient, WeightGradient};
use crate::backend::operations::{GroupedMatmul, Matmul};

/// A linear layer's sizes. Its three products are run.
#[derive(Clone, Copy)]
struct LayerShape {
    input_size: usize,
    output_size: usize,
}

pub(super) fn add_cases(table: &mut CaseTable) {
    let dense_shapes = [
        (Check, 1, 8, 3, false),
        (Check, 37, 576, 331, true),
        (Check, 131, 96, 1030, false),
        (Check, 530, 40, 72, true),
        (Check, 5, 2048, 4, false),
        (Benchmark, 922, 768, 4864, false),
        (Benchmark, 4096, 4096, 4096, false),
    ];
    for (purpose, row_count, input_size, output_size, is_strided) in dense_shapes {
        let name =
            format!("matmul/{row_count}x{input_size}-to-{output_size}{}", if is_strided { "-strided" } else { "" });
        let shape = LayerShape { input_size, output_size };
        table.add(purpose, name, move |harness| run_dense(harness, row_count, shape, is_strided));
    }

    let many_experts: Vec<u32> = (0..128).map(|expert| expert * 7 % 11 * (expert % 3 / 2)).collect();
    let grouped_shapes = [
        (Check, vec![0, 5, 1], 32, 32),
        (Check, vec![17, 0, 0], 16, 40),
        (Check, vec![64, 131, 0, 257], 72, 136),
        (Check, many_experts, 32, 32),
        (Check, vec![3, 0, 20, 1], 64, 4864),
        (Check, vec![0, 9, 0, 33], 2432, 96),
        (Check, vec![0, 7, 0], 768, 264),
        // Enough blocks for the large tiles of a GPU with 132 multiprocessors.
        (Check, [[300, 0, 128, 129].as_slice(), &[57; 32]].concat(), 264, 328),
        // The teacher of the `opd` and `opd-wide` workloads.
        (Benchmark, vec![200, 262, 215, 245], 768, 4864),
        (Benchmark, vec![200, 262, 215, 245], 2432, 768),
        (Benchmark, vec![6400, 8384, 6880, 7840], 768, 4864),
        (Benchmark, vec![6400, 8384, 6880, 7840], 2432, 768),
    ];
    for (purpose, slot_counts, input_size, output_size) in grouped_shapes {
        let (expert_count, slot_count) = (slot_counts.len(), slot_counts.iter().sum::<u32>());
        let name = format!("grouped_matmul/experts{expert_count}-{slot_count}x{input_size}-to-{output_size}");
        table.add(purpose, name, move |harness| {
            run_grouped(harness, &slot_counts, LayerShape { input_size, output_size })
        });
    }
}

fn run_dense(harness: &Harness, row_count: usize, shape: LayerShape, is_strided: bool) -> Result<()> {
    let LayerShape { input_size, output_size } = shape;
    let dtype = harness.device.dtype();
    // Returns a buffer and the matrix in it. A product must neither use nor change the gaps between rows.
    let create_matrix = |dtype, row_count, column_count: usize| {
        let row_stride = if is_strided { (column_count + 1).next_multiple_of(8) } else { column_count };
        let buffer = harness.create_random(dtype, row_count, row_stride, 1.0)?;
        anyhow::Ok((buffer.slice_columns(0..column_count), buffer))
    };
    let (input, _) = &create_matrix(dtype, row_count, input_size)?;
    let (weight, _) = &create_matrix(dtype, output_size, input_size)?;
    let (gradient, _) = &create_matrix(dtype, row_count, output_size)?;
    let products = [
        ("forward", Forward, input, weight, dtype, false),
        ("input gradient", InputGradient, gradient, weight, dtype, false),
        ("weight gradient", WeightGradient, gradient, input, F32, true),
        ("forward to float32", Forward, input, weight, F32, false),
        ("accumulated input gradient", InputGradient, gradient, weight, dtype, true),
    ];
    for (name, form, left, right, output_dtype, accumulate) in
        products.into_iter().take(if harness.is_timed() { 3 } else { 5 })
    {
        let (m, n, k) =
            form.get_sizes((left.row_count(), left.column_count()), (right.row_count(), right.column_count()));
        let (output, buffer) = &create_matrix(output_dtype, m, n)?;
        harness.run(name, Cost::Flops(2 * m * n * k), &|device| {
            device.multiply_matrices(&Matmul { output, left, right, form, accumulate })
        })?;
        harness.record(name, buffer, Tolerance::for_sum(k))?;
    }
    Ok(())
}

fn run_grouped(harness: &Harness, slot_counts: &[u32], shape: LayerShape) -> Result<()> {
    let LayerShape { input_size, output_size } = shape;
    let offsets: Vec<u32> = (0..=slot_counts.len()).map(|expert| slot_counts[..expert].iter().sum()).collect();
    let (slot_count, weight_row_count) = (offsets[slot_counts.len()] as usize, slot_counts.len() * output_size);
    let expert_offsets = &harness.device.upload_rows(&offsets)?;
    let input = &harness.create_operand(slot_count, input_size)?;
    let weight = &harness.create_operand(weight_row_count, input_size)?;
    let gradient = &harness.create_operand(slot_count, output_size)?;
    let weight_gradient = harness.create_random(F32, weight_row_count, input_size, 1.0)?;
    let allocate_output = |size| harness.device.allocate_activation(slot_count, size);
    let products = [
        ("forward", Forward, &allocate_output(output_size)?, input, weight, input_size),
        ("input gradient", InputGradient, &allocate_output(input_size)?, gradient, weight, output_size),
        ("weight gradient", WeightGradient, &weight_gradient, gradient, input, slot_count),
    ];
    for (name, form, output, left, right, term_count) in products {
        harness.run(name, Cost::Flops(2 * slot_count * input_size * output_size), &|device| {
            device.multiply_grouped(&GroupedMatmul { output, left, right, form, expert_offsets })
        })?;
        harness.record(name, output, Tolerance::for_sum(term_count))?;
    }
    Ok(())
}
