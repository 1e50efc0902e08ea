//! Cases for causal attention over packed sequences.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::rope::format_shape;
use super::{CaseTable, Cost, Harness, Tolerance, create_reference_device};
use crate::backend::DType::F32;
use crate::backend::operations::{Attention, AttentionGradient, AttentionMask, HeadLayout, Sequences};
use crate::backend::{Device, Tensor};

/// Gives scores a standard deviation of 1.3, so that the softmax is far from uniform.
const AMPLITUDE: f32 = 2.0;
/// Gives scores beyond 88, where an exponential overflows unless the maximum is subtracted.
const HUGE_AMPLITUDE: f32 = 12.0;

pub(super) fn add_cases(table: &mut CaseTable) {
    let mut shapes = Vec::new();
    for head_dim in [32, 64, 96, 128] {
        shapes.extend([
            (Check, (1, 1, head_dim), vec![257, 1, 17], AMPLITUDE),
            (Check, (4, 2, head_dim), vec![17, 131], AMPLITUDE),
            (Check, (3, 1, head_dim), vec![64, 1, 65], AMPLITUDE),
            (Check, (7, 1, head_dim), vec![1, 33, 2], AMPLITUDE),
        ]);
    }
    shapes.extend([
        (Check, (2, 1, 64), vec![128, 71], HUGE_AMPLITUDE),
        // Enough rows for the wide tiles of a GPU with 132 multiprocessors.
        (Check, (75, 75, 64), vec![165, 1, 64, 30, 63, 61, 69], AMPLITUDE),
        (Check, (80, 8, 96), vec![133, 1, 64, 30, 63, 61, 40, 33], AMPLITUDE),
        (Check, (80, 40, 128), vec![133, 1, 64, 30, 63, 61, 40, 33], AMPLITUDE),
        (Benchmark, (32, 32, 64), vec![512; 32], AMPLITUDE),
        (Benchmark, (16, 8, 128), vec![512; 32], AMPLITUDE),
        (Benchmark, (8, 4, 96), vec![461; 2], AMPLITUDE),
        (Benchmark, (8, 4, 96), vec![461; 64], AMPLITUDE),
    ]);
    for (purpose, (head_count, kv_head_count, head_dim), lengths, amplitude) in shapes {
        let heads = HeadLayout { head_count, kv_head_count, head_dim };
        let name =
            format!("attention/{}{}", format_shape(heads, &lengths), if amplitude > AMPLITUDE { "-huge" } else { "" });
        table.add(purpose, name, move |harness| run_attention(harness, heads, &lengths, amplitude));
    }
}

fn run_attention(harness: &Harness, heads: HeadLayout, lengths: &[usize], amplitude: f32) -> Result<()> {
    let device = harness.device;
    let sequences = &Sequences::upload(device, lengths.iter().copied())?;
    let token_count = sequences.token_count();
    let forward = Attention {
        output: &device.allocate_activation(token_count, heads.query_size())?,
        log_sum_exp: &device.allocate(F32, heads.head_count, token_count)?,
        qkv: &harness.create_random(device.dtype(), token_count, heads.qkv_size(), amplitude)?,
        heads,
        sequences,
        queries: None,
        mask: AttentionMask::Causal,
        dropout: None,
    };
    // Two products over the causal half of the scores, and five in the backward pass, as FlashAttention counts them.
    let product_flop_count = heads.query_size() * lengths.iter().map(|length| length * length).sum::<usize>();
    // Scores have a standard deviation of amplitude^2 / 3, and the greatest is about 4 times that.
    let exponent_magnitude = f64::from(4.0 * amplitude * amplitude / 3.0);
    let tolerance =
        Tolerance { exponent_magnitude, ..Tolerance::for_sum(sequences.get_max_length().max(heads.head_dim)) };
    harness.run("forward", Cost::Flops(2 * product_flop_count), &|device| device.apply_attention(&forward))?;
    // Probabilities are rounded, relative to a maximum that depends on the tiles.
    harness.record("output", forward.output, Tolerance { operand_rounding_count: 1, ..tolerance })?;
    harness.record("log_sum_exp", forward.log_sum_exp, tolerance)?;

    // Errors in the output are amplified where the softmax saturates, so both devices get the same one.
    if !harness.is_timed() {
        device.upload_floats(forward.output, &compute_reference_output(device, forward, lengths)?)?;
    }
    let backward = AttentionGradient {
        query_gradient: None,
        qkv_gradient: &device.allocate_activation(token_count, heads.qkv_size())?,
        row_dots: &device.allocate(F32, heads.head_count, token_count)?,
        output_gradient: &harness.create_operand(token_count, heads.query_size())?,
        forward,
    };
    harness
        .run("backward", Cost::Flops(5 * product_flop_count), &|device| device.backpropagate_attention(&backward))?;
    // The probabilities and the score gradients are rounded.
    let tolerance = Tolerance { operand_rounding_count: 2, ..tolerance };
    let gradient = backward.qkv_gradient;
    harness.record_columns("query gradient", gradient, 0..heads.query_size(), tolerance)?;
    harness.record_columns("key gradient", gradient, heads.query_size()..heads.qk_size(), tolerance)?;
    harness.record_columns("value gradient", gradient, heads.qk_size()..heads.qkv_size(), tolerance)
}

fn compute_reference_output(device: &Device, forward: Attention, lengths: &[usize]) -> Result<Vec<f32>> {
    let reference = create_reference_device(device.dtype());
    let allocate_like = |tensor: &Tensor| reference.allocate(tensor.dtype(), tensor.row_count(), tensor.column_count());
    let (output, qkv) = (&allocate_like(forward.output)?, &allocate_like(forward.qkv)?);
    reference.upload_floats(qkv, &device.download_floats(forward.qkv)?)?;
    let (log_sum_exp, sequences) =
        (&allocate_like(forward.log_sum_exp)?, &Sequences::upload(&reference, lengths.iter().copied())?);
    reference.apply_attention(&Attention {
        output,
        log_sum_exp,
        qkv,
        heads: forward.heads,
        sequences,
        queries: None,
        mask: AttentionMask::Causal,
        dropout: None,
    })?;
    reference.download_floats(output)
}
