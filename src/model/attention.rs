//! Self-attention over packed sequences: the fused projection, QK-norm and RoPE, attention, the output projection.

use anyhow::Result;

use super::linear;
use crate::backend::decode::LayerWeights;
use crate::backend::operations::{Attention, AttentionGradient, AttentionMask, Rope, RopeGradient, RopeInputs};
use crate::backend::{DType, Device, Tensor};

pub struct AttentionActivations {
    input: Tensor,
    raw_qk: Option<Tensor>,
    /// After RoPE.
    pub qkv: Tensor,
    log_sum_exp: Tensor,
    context: Tensor,
}

/// Only the activations of a pass with `is_training` can be given to `backward`.
pub fn forward(
    device: &Device,
    layer: &LayerWeights,
    rope: RopeInputs,
    input: Tensor,
    is_training: bool,
) -> Result<(Tensor, AttentionActivations)> {
    let (RopeInputs { heads, sequences, .. }, token_count) = (rope, input.row_count());
    let qkv = linear::forward(device, &layer.qkv, &input, None)?;
    let keeps_raw_qk = is_training && layer.qk_norm.is_some();
    let raw_qk = keeps_raw_qk.then(|| device.allocate_activation(token_count, heads.qk_size())).transpose()?;
    device.apply_rope(&Rope { qkv: &qkv, raw_qk: raw_qk.as_ref(), inputs: rope })?;
    let context = device.allocate_activation(token_count, heads.query_size())?;
    let log_sum_exp = device.allocate_scratch(DType::F32, heads.head_count, token_count)?;
    device.apply_attention(&Attention {
        output: &context,
        log_sum_exp: &log_sum_exp,
        qkv: &qkv,
        heads,
        sequences,
        queries: None,
        mask: AttentionMask::Causal,
        dropout: None,
    })?;
    let output = linear::forward(device, &layer.output, &context, None)?;
    Ok((output, AttentionActivations { input, raw_qk, qkv, log_sum_exp, context }))
}

/// Returns the gradient of the input.
pub fn backward(
    device: &Device,
    (layer, gradients): (&LayerWeights, &LayerWeights),
    rope: RopeInputs,
    AttentionActivations { input, raw_qk, qkv, log_sum_exp, context }: AttentionActivations,
    output_gradient: &Tensor,
) -> Result<Tensor> {
    let (RopeInputs { heads, sequences, .. }, token_count) = (rope, input.row_count());
    let context_gradient = &device.allocate_activation(token_count, heads.query_size())?;
    let output_layer = (&layer.output, &gradients.output);
    linear::backward_into(device, context_gradient, output_layer, &context, output_gradient, None)?;
    let qkv_gradient = &device.allocate_activation(token_count, heads.qkv_size())?;
    device.backpropagate_attention(&AttentionGradient {
        qkv_gradient,
        query_gradient: None,
        row_dots: &device.allocate_scratch(DType::F32, heads.head_count, token_count)?,
        output_gradient: context_gradient,
        forward: Attention {
            output: &context,
            log_sum_exp: &log_sum_exp,
            qkv: &qkv,
            heads,
            sequences,
            queries: None,
            mask: AttentionMask::Causal,
            dropout: None,
        },
    })?;
    device.backpropagate_rope(&RopeGradient {
        qkv_gradient,
        norm_weight_gradients: gradients.qk_norm.as_ref(),
        raw_qk: raw_qk.as_ref(),
        inputs: rope,
    })?;
    linear::backward(device, (&layer.qkv, &gradients.qkv), input, qkv_gradient, None)
}
