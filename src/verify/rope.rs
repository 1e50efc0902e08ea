//! Cases for QK-norm and RoPE.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::DType::F32;
use crate::backend::operations::{HeadLayout, Rope, RopeGradient, RopeInputs, Sequences};
use crate::model::config::RopeConfig;

pub(super) fn add_cases(table: &mut CaseTable) {
    let shapes = [
        (Check, (2, 1, 32), vec![1, 1601, 17], 1.0),
        (Check, (9, 3, 64), vec![17, 1, 40], 1.0),
        (Check, (8, 4, 96), vec![5, 64], 1.0),
        (Check, (7, 1, 128), vec![3, 18], 1e6),
        (Check, (16, 8, 128), vec![1], 1e-3),
        (Check, (4, 1, 256), vec![9, 1, 30], 1.0),
        (Benchmark, (8, 4, 96), vec![461; 64], 1.0),
        (Benchmark, (16, 8, 128), vec![512; 32], 1.0),
    ];
    for (purpose, (head_count, kv_head_count, head_dim), lengths, amplitude) in shapes {
        for has_norm in [false, true] {
            let (heads, lengths) = (HeadLayout { head_count, kv_head_count, head_dim }, lengths.clone());
            let name = format!("rope/{}{}", format_shape(heads, &lengths), if has_norm { "-norm" } else { "" });
            table.add(purpose, name, move |harness| run_rope(harness, heads, &lengths, has_norm, amplitude));
        }
    }
}

pub(super) fn format_shape(heads: HeadLayout, lengths: &[usize]) -> String {
    let HeadLayout { head_count, kv_head_count, head_dim } = heads;
    format!("dim{head_dim}-heads{head_count}-kv{kv_head_count}-tokens{}", lengths.iter().sum::<usize>())
}

fn run_rope(harness: &Harness, heads: HeadLayout, lengths: &[usize], has_norm: bool, amplitude: f32) -> Result<()> {
    let (device, head_dim) = (harness.device, heads.head_dim);
    let sequences = &Sequences::upload(device, lengths.iter().copied())?;
    let token_count = sequences.token_count();
    // Qwen3.5's heads rotate a quarter of their channels.
    let rotary_dim = if head_dim == 256 { 64 } else { head_dim };
    let rope = RopeConfig { amplitude: 1.25, ..RopeConfig::create_unscaled(1e4, rotary_dim) };
    let table = &harness.upload(F32, &rope.create_table(sequences.get_max_length()), rotary_dim)?;
    let norm_weights = has_norm.then(|| harness.create_operand(2, head_dim)).transpose()?;
    let inputs = RopeInputs { heads, sequences, table, norm_weights: norm_weights.as_ref(), epsilon: 1e-6 };
    let raw_qk = has_norm.then(|| device.allocate_activation(token_count, heads.qk_size())).transpose()?;
    let raw_qk = raw_qk.as_ref();
    let qk_byte_count = token_count * heads.qk_size() * device.dtype().get_size();
    let get_cost = |raw_qk: Option<_>| Cost::Bytes((2 + usize::from(raw_qk.is_some())) * qk_byte_count);
    let record_qkv = |name: &str, tensor| {
        harness.record_columns(&format!("{name} qk"), &tensor, 0..heads.qk_size(), Tolerance::for_sum(head_dim))?;
        harness.record_columns(&format!("{name} v"), &tensor, heads.qk_size()..heads.qkv_size(), Tolerance::EXACT)
    };

    for (name, raw_qk) in [("forward", None)].into_iter().chain(raw_qk.map(|raw_qk| ("training forward", Some(raw_qk))))
    {
        let qkv = harness.create_random(device.dtype(), token_count, heads.qkv_size(), amplitude)?;
        harness.run(name, get_cost(raw_qk), &|device| device.apply_rope(&Rope { qkv: &qkv, raw_qk, inputs }))?;
        record_qkv(name, qkv)?;
    }
    raw_qk.map(|raw_qk| harness.record("raw_qk", raw_qk, Tolerance::EXACT)).transpose()?;

    let gradient = harness.create_operand(token_count, heads.qkv_size())?;
    let weight_gradients = has_norm.then(|| harness.create_random(F32, 2, head_dim, 1.0)).transpose()?;
    let arguments =
        RopeGradient { qkv_gradient: &gradient, norm_weight_gradients: weight_gradients.as_ref(), raw_qk, inputs };
    harness.run("backward", get_cost(raw_qk), &|device| device.backpropagate_rope(&arguments))?;
    record_qkv("gradient", gradient)?;
    let tolerance = Tolerance::for_sum(head_dim.max(token_count * heads.head_count));
    weight_gradients.map_or(Ok(()), |gradients| harness.record("norm_weight_gradients", &gradients, tolerance))
}
