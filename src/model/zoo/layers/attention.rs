//! Causal self-attention with rotary embeddings.

use anyhow::Result;

use crate::backend::Tensor;
use crate::backend::operations::AttentionMask;
use crate::model::attention::{self, AttentionSettings, HeadActivations};
use crate::model::config_file::{Family, parse_heads};
use crate::model::rope_scaling::parse_rope;
use crate::model::zoo::builder::Builder;
use crate::model::zoo::pass::{Backward, Branch, LinearId, Mode, Pass, attach_backward};

/// The part of attention between its projections, with its KV cache.
#[derive(Clone, Copy)]
pub struct AttentionHeads {
    cache_index: usize,
}

impl AttentionHeads {
    pub fn new(builder: &mut Builder) -> Self {
        Self { cache_index: builder.add_cache() }
    }

    /// Returns the heads' outputs, and their activations unless the pass decodes.
    pub fn forward(
        self,
        pass: &Pass,
        qkv: Tensor,
        norm_weights: Option<&Tensor>,
    ) -> Result<(Tensor, Option<HeadActivations>)> {
        let (device, inputs) = (pass.device, pass.decoder.get_rope(pass.batch, norm_weights));
        if let Mode::Decode { caches, .. } = pass.mode {
            return Ok((attention::continue_heads(device, inputs, &qkv, &caches[self.cache_index])?, None));
        }
        let settings = AttentionSettings::with_rope(inputs, AttentionMask::Causal);
        let saved = attention::run_heads(device, settings, qkv, None, pass.is_training())?;
        if let Mode::Prefill(sink) = pass.mode {
            (sink.store_qkv)(self.cache_index, &saved.qkv)?;
        }
        Ok((saved.context.clone(), Some(saved)))
    }

    /// Returns the gradient of `qkv`. `norm` has the weights of QK-norm, then their gradient.
    pub fn backward(
        pass: &Pass,
        saved: Option<HeadActivations>,
        gradient: &Tensor,
        norm: Option<(&Tensor, &Tensor)>,
    ) -> Result<Tensor> {
        let (saved, (weights, weight_gradients)) = (saved.expect("a training pass does not decode"), norm.unzip());
        let settings = AttentionSettings::with_rope(pass.decoder.get_rope(pass.batch, weights), AttentionMask::Causal);
        Ok(attention::backpropagate_heads(pass.device, settings, &saved, gradient, weight_gradients)?.0)
    }
}

/// The default token mixer.
#[derive(Clone, Copy)]
pub struct Attention {
    qkv: LinearId,
    heads: AttentionHeads,
    output: LinearId,
}

impl Attention {
    pub fn new(builder: &mut Builder) -> Result<Self> {
        let (fields, config) = (builder.fields, &mut builder.config);
        let (hidden_size, heads) = (config.hidden_size, parse_heads(fields, Family::Llama, config.hidden_size)?);
        let (has_bias, (theta, scaling)) =
            (fields.get_flag("attention_bias", false)?, parse_rope(fields, Family::Llama)?);
        (config.heads, config.rope) = (heads, scaling.create_rope(theta, heads.head_dim));
        (config.has_qkv_bias, config.has_output_bias) = (has_bias, has_bias);
        let kv_size = heads.kv_head_count * heads.head_dim;
        let qkv = [("q_proj", heads.query_size()), ("k_proj", kv_size), ("v_proj", kv_size)];
        Ok(Self {
            qkv: builder.add_linear(&qkv, hidden_size, has_bias),
            heads: AttentionHeads::new(builder),
            output: builder.add_linear(&[("o_proj", hidden_size)], heads.query_size(), has_bias),
        })
    }
}

impl Branch for Attention {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let Self { qkv, heads, output } = *self;
        let (context, saved) = heads.forward(pass, pass.project(qkv, &input)?, None)?;
        attach_backward(pass.project(output, &context)?, move |pass, gradient| {
            let gradient = pass.backpropagate_projections(&context, &[(output, &gradient)])?;
            pass.backpropagate_projection(qkv, input, &AttentionHeads::backward(pass, saved, &gradient, None)?)
        })
    }
}
