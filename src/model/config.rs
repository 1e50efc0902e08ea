//! The sizes and options that distinguish the members of the decoder family.

use std::sync::Arc;

use anyhow::Result;

use super::layout::HEAD_NAME;
use super::zoo::Network;
use crate::backend::operations::{HeadLayout, ScanSizes};
use crate::backend::{DType, Device, Tensor};

#[derive(Clone, Debug, PartialEq)]
pub struct DecoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub layer_count: usize,
    pub heads: HeadLayout,
    pub intermediate_size: usize,
    pub norm_epsilon: f32,
    pub has_qk_norm: bool,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    pub has_mlp_bias: bool,
    pub is_tied: bool,
    pub rope: RopeConfig,
    pub moe: Option<MoeConfig>,
    /// What every tensor name but the head's starts with, unless `network` is present.
    pub name_prefix: &'static str,
    /// The layers of a zoo model, which replace the decoder's. Sizes that they do not use are 0.
    pub network: Option<Arc<Network>>,
}

/// The rotary embedding, with any scaling already applied.
#[derive(Clone, Debug, PartialEq)]
pub struct RopeConfig {
    /// Radians per position, for each of the `head_dim / 2` pairs.
    pub frequencies: Vec<f64>,
    /// The factor on both cosine and sine.
    pub amplitude: f64,
}

impl RopeConfig {
    pub fn create_unscaled(theta: f64, head_dim: usize) -> Self {
        let frequencies = (0..head_dim / 2).map(|index| theta.powf(-2.0 * index as f64 / head_dim as f64)).collect();
        Self { frequencies, amplitude: 1.0 }
    }

    /// Returns a row of (cos, sin) pairs for each position.
    pub fn create_table(&self, position_count: usize) -> Vec<f32> {
        let angles = (0..position_count).flat_map(|position| self.frequencies.iter().map(move |f| f * position as f64));
        angles.flat_map(|angle| [angle.cos(), angle.sin()].map(|value| (value * self.amplitude) as f32)).collect()
    }

    pub fn upload_table(&self, device: &Device, position_count: usize) -> Result<Tensor> {
        let table = device.allocate(DType::F32, position_count, 2 * self.frequencies.len())?;
        if !self.frequencies.is_empty() {
            device.upload(&table, &self.create_table(position_count))?;
        }
        Ok(table)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct MoeConfig {
    pub expert_count: usize,
    pub top_k: usize,
    pub intermediate_size: usize,
    /// `norm_topk_prob`.
    pub is_normalized: bool,
    pub aux_loss_coefficient: f32,
    /// Only in a zoo model.
    pub z_loss_coefficient: f32,
    /// Qwen3-MoE averages the routing statistics over layers; MiniMind sums a loss per layer.
    pub is_aux_loss_pooled: bool,
    /// The layers that have experts, ascending and not empty.
    pub layer_indices: Vec<usize>,
}

impl DecoderConfig {
    /// Returns the number of attention layers, each of which has a KV cache.
    pub fn get_cache_count(&self) -> usize {
        self.network.as_ref().map_or(self.layer_count, |network| network.cache_count)
    }

    /// Returns the operations that carry a recurrent state.
    pub fn get_scans(&self) -> &[ScanSizes] {
        self.network.as_ref().map_or(&[], |network| &network.scans)
    }

    pub fn get_head_name(&self) -> &'static str {
        self.network.as_ref().map_or(HEAD_NAME, |network| network.definition.names.head)
    }

    /// Returns the MoE settings if this layer has experts.
    pub fn get_layer_moe(&self, layer_index: usize) -> Option<&MoeConfig> {
        self.moe.as_ref().filter(|moe| moe.layer_indices.contains(&layer_index))
    }
}
