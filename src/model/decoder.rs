//! The decoder on a device: its parameters, and the forward and backward passes up to the output head.

use anyhow::Result;

use super::attention::{self, AttentionActivations};
use super::config::DecoderConfig;
use super::layout::{Parameter, ParameterLayout};
use super::mlp::{self, MlpActivations};
use crate::backend::DType::F32;
use crate::backend::decode::{DecoderWeights, LayerWeights};
use crate::backend::operations::{
    FillZero, GatherRows, Norm, NormGradient, NormKind, RopeInputs, RouterLoss, ScatterAddRows, Sequences,
};
use crate::backend::{DType, Device, ModelSizes, Tensor};

/// Returns a flat buffer: one row of zeros, outside the arena.
pub fn allocate_zeros(device: &Device, dtype: DType, element_count: usize) -> Result<Tensor> {
    let output = device.allocate(dtype, 1, element_count)?;
    device.fill_zero(&FillZero { output: &output }).map(|()| output)
}

/// Token sequences, packed on the device.
pub struct PackedBatch {
    host_token_ids: Vec<u32>,
    token_ids: Tensor,
    sequences: Sequences,
}

impl PackedBatch {
    /// `token_ids` is the concatenation of sequences with these lengths. Every id must be in the vocabulary.
    pub fn upload(device: &Device, token_ids: Vec<u32>, lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        let sequences = Sequences::upload(device, lengths)?;
        assert_eq!(token_ids.len(), sequences.token_count(), "lengths do not add up to the number of tokens");
        Ok(Self { token_ids: device.upload_rows(&token_ids)?, host_token_ids: token_ids, sequences })
    }

    pub fn token_count(&self) -> usize {
        self.host_token_ids.len()
    }
}

/// A decoder that can run forward.
pub struct Decoder {
    pub config: DecoderConfig,
    pub layout: ParameterLayout,
    /// All parameters in the operand dtype, as one row.
    pub operands: Tensor,
    pub weights: DecoderWeights,
    pub rope_table: Tensor,
}

/// The float32 residual stream, and the last branch, which the next norm adds to it.
struct Residual {
    stream: Tensor,
    branch: Option<Tensor>,
}

struct LayerActivations {
    attention_residual: Tensor,
    attention: AttentionActivations,
    mlp_residual: Tensor,
    mlp: MlpActivations,
}

impl Decoder {
    /// Loads a decoder for sequences of up to `max_length` tokens, one parameter at a time.
    pub fn load(
        device: &Device,
        config: &DecoderConfig,
        max_length: usize,
        mut read_parameter: impl FnMut(&Parameter) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        let mut mlp_sizes = vec![("intermediate_size", config.intermediate_size)];
        mlp_sizes.extend(config.moe.as_ref().map(|moe| ("moe_intermediate_size", moe.intermediate_size)));
        let expert_counts = config.moe.as_ref().map(|moe| (moe.expert_count, moe.top_k));
        let (hidden_size, head_dim) = (config.hidden_size, config.heads.head_dim);
        device.backend().check_model_sizes(&ModelSizes { hidden_size, head_dim, mlp_sizes, expert_counts })?;
        let layout = ParameterLayout::new(config);
        let operands = allocate_zeros(device, device.dtype(), layout.element_count)?;
        for parameter in &layout.parameters {
            device.upload_floats(&operands.slice_columns(parameter.range.clone()), &read_parameter(parameter)?)?;
        }
        let rope_table = device.allocate(F32, max_length, config.heads.head_dim)?;
        device.upload(&rope_table, &config.rope.create_table(max_length))?;
        Ok(Self {
            weights: layout.create_views(config, &operands),
            config: config.clone(),
            layout,
            operands,
            rope_table,
        })
    }

    /// Returns each token's hidden state after the final norm.
    pub fn forward(&self, device: &Device, batch: &PackedBatch) -> Result<Tensor> {
        let residual = self.run_layers(device, batch, None, false, |_, _| Ok(()))?;
        Ok(self.normalize(device, residual, &self.weights.final_norm)?.1)
    }

    /// Calls `visit_qkv` with each layer's index and its queries, keys and values after RoPE.
    pub fn prefill(
        &self,
        device: &Device,
        batch: &PackedBatch,
        mut visit_qkv: impl FnMut(usize, &Tensor) -> Result<()>,
    ) -> Result<()> {
        self.run_layers(device, batch, None, false, |index, layer| visit_qkv(index, &layer.attention.qkv)).map(drop)
    }

    fn run_layers(
        &self,
        device: &Device,
        batch: &PackedBatch,
        router_statistics: Option<&Tensor>,
        is_training: bool,
        mut consume_activations: impl FnMut(usize, LayerActivations) -> Result<()>,
    ) -> Result<Residual> {
        let vocab_size = self.config.vocab_size;
        assert!(batch.host_token_ids.iter().all(|&id| (id as usize) < vocab_size), "a token id exceeds {vocab_size}");
        let stream = device.allocate_scratch(F32, batch.token_count(), self.config.hidden_size)?;
        device.gather_rows(&GatherRows {
            output: &stream,
            input: &self.weights.embedding,
            indices: &batch.token_ids,
        })?;
        let mut residual = Residual { stream, branch: None };
        for (index, layer) in self.weights.layers.iter().enumerate() {
            let (attention_residual, input) = self.normalize(device, residual, &layer.attention_norm)?;
            let rope = self.get_rope_inputs(layer, batch);
            let (branch, attention) = attention::forward(device, layer, rope, input, is_training)?;
            residual = Residual { stream: attention_residual.clone(), branch: Some(branch) };
            let (mlp_residual, input) = self.normalize(device, residual, &layer.mlp_norm)?;
            let statistics = router_statistics.and_then(|statistics| self.get_moe_row(statistics, index));
            let (branch, mlp) = mlp::forward(device, layer, input, statistics.as_ref())?;
            residual = Residual { stream: mlp_residual.clone(), branch: Some(branch) };
            consume_activations(index, LayerActivations { attention_residual, attention, mlp_residual, mlp })?;
        }
        Ok(residual)
    }

    /// Returns the residual stream with its branch added, and the norm of that.
    fn normalize(&self, device: &Device, residual: Residual, weight: &Tensor) -> Result<(Tensor, Tensor)> {
        let Residual { stream, branch } = residual;
        let (row_count, hidden_size) = (stream.row_count(), stream.column_count());
        let sum = if branch.is_some() { device.allocate_scratch(F32, row_count, hidden_size)? } else { stream.clone() };
        let output = device.allocate_activation(row_count, hidden_size)?;
        device.apply_norm(&Norm {
            dropout: None,
            bias: None,
            kind: NormKind::Rms,
            output: &output,
            sum_and_branch: branch.as_ref().map(|branch| (&sum, branch)),
            residual: &stream,
            weight,
            epsilon: self.config.norm_epsilon,
        })?;
        Ok((sum, output))
    }

    fn get_rope_inputs<'a>(&'a self, layer: &'a LayerWeights, batch: &'a PackedBatch) -> RopeInputs<'a> {
        RopeInputs {
            heads: self.config.heads,
            sequences: &batch.sequences,
            table: &self.rope_table,
            norm_weights: layer.qk_norm.as_ref(),
            epsilon: self.config.norm_epsilon,
        }
    }

    /// Returns this layer's row of a tensor that has a row for each layer with experts.
    fn get_moe_row(&self, tensor: &Tensor, layer_index: usize) -> Option<Tensor> {
        let row = self.config.moe.as_ref()?.layer_indices.binary_search(&layer_index).ok()?;
        Some(tensor.slice_rows(row..row + 1))
    }
}

/// A decoder with float32 master parameters and a gradient, each one row in the decoder's layout.
pub struct TrainableDecoder {
    pub decoder: Decoder,
    /// In float32, the same memory as `decoder.operands`.
    pub parameters: Tensor,
    pub gradient: Tensor,
    pub gradients: DecoderWeights,
}

/// What `TrainableDecoder::backward` needs from the forward pass.
pub struct Activations {
    layers: Vec<LayerActivations>,
    final_residual: Tensor,
    probability_gradients: Option<Tensor>,
}

impl TrainableDecoder {
    /// As `Decoder::load`. The gradient starts at zero.
    pub fn load(
        device: &Device,
        config: &DecoderConfig,
        max_length: usize,
        mut read_parameter: impl FnMut(&Parameter) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        let element_count = ParameterLayout::new(config).element_count;
        let master_copy = (device.dtype() != F32).then(|| allocate_zeros(device, F32, element_count)).transpose()?;
        let decoder = Decoder::load(device, config, max_length, |parameter| {
            let values = read_parameter(parameter)?;
            if let Some(master_copy) = &master_copy {
                device.upload(&master_copy.slice_columns(parameter.range.clone()), &values)?;
            }
            Ok(values)
        })?;
        let gradient = allocate_zeros(device, F32, element_count)?;
        let gradients = decoder.layout.create_views(config, &gradient);
        Ok(Self { parameters: master_copy.unwrap_or_else(|| decoder.operands.clone()), decoder, gradient, gradients })
    }

    /// Returns the bfloat16 copy that must follow every change of `parameters`, if there is one.
    pub fn get_operand_copy(&self) -> Option<&Tensor> {
        Some(&self.decoder.operands).filter(|operands| operands.dtype() != F32)
    }

    /// Returns each token's hidden state after the final norm. A model with experts writes its router loss times
    /// `router_loss_weight` to the [1, 1] tensor `router_loss`, and `backward` includes that term's gradient.
    pub fn forward(
        &self,
        device: &Device,
        batch: &PackedBatch,
        router_loss: &Tensor,
        router_loss_weight: f32,
    ) -> Result<(Tensor, Activations)> {
        let decoder = &self.decoder;
        let moe = decoder.config.moe.as_ref();
        let statistics = moe.map(|moe| device.allocate_scratch(F32, moe.layer_indices.len(), 2 * moe.expert_count));
        let statistics = statistics.transpose()?;
        let mut layers = Vec::with_capacity(decoder.config.layer_count);
        let residual = decoder.run_layers(device, batch, statistics.as_ref(), true, |_, activations| {
            layers.push(activations);
            Ok(())
        })?;
        let (final_residual, hidden) = decoder.normalize(device, residual, &decoder.weights.final_norm)?;
        let mut probability_gradients = None;
        if let Some((moe, statistics)) = moe.zip(statistics.as_ref()) {
            let gradients = device.allocate_scratch(F32, moe.layer_indices.len(), moe.expert_count)?;
            device.compute_router_loss(&RouterLoss {
                loss: router_loss,
                probability_gradients: probability_gradients.insert(gradients),
                statistics,
                scale: router_loss_weight * moe.aux_loss_coefficient * moe.expert_count as f32,
                is_pooled: moe.is_aux_loss_pooled,
            })?;
        }
        Ok((hidden, Activations { layers, final_residual, probability_gradients }))
    }

    /// Accumulates the gradient of every parameter below the output head.
    pub fn backward(
        &self,
        device: &Device,
        batch: &PackedBatch,
        activations: Activations,
        hidden_gradient: Tensor,
    ) -> Result<()> {
        let Self { decoder, gradients, .. } = self;
        let Activations { layers, final_residual, probability_gradients } = activations;
        let residual_gradient = &device.allocate_scratch(F32, batch.token_count(), decoder.config.hidden_size)?;
        device.fill_zero(&FillZero { output: residual_gradient })?;
        // Turns the gradient of a norm's output into that of the residual stream before the norm.
        let backpropagate_norm = |gradient: Tensor, input: Tensor, weight, weight_gradient| {
            device.backpropagate_norm(&NormGradient {
                bias_gradient: None,
                dropout: None,
                kind: NormKind::Rms,
                residual_gradient,
                gradient: &gradient,
                weight_gradient,
                input: &input,
                weight,
                epsilon: decoder.config.norm_epsilon,
            })?;
            anyhow::Ok(gradient)
        };
        let mut gradient =
            backpropagate_norm(hidden_gradient, final_residual, &decoder.weights.final_norm, &gradients.final_norm)?;
        for (index, saved) in layers.into_iter().enumerate().rev() {
            let pair @ (layer, gradients) = (&decoder.weights.layers[index], &gradients.layers[index]);
            let probability_gradient = probability_gradients.as_ref().and_then(|rows| decoder.get_moe_row(rows, index));
            gradient = mlp::backward(device, pair, saved.mlp, &gradient, probability_gradient.as_ref())?;
            gradient = backpropagate_norm(gradient, saved.mlp_residual, &layer.mlp_norm, &gradients.mlp_norm)?;
            let rope = decoder.get_rope_inputs(layer, batch);
            gradient = attention::backward(device, pair, rope, saved.attention, &gradient)?;
            gradient = backpropagate_norm(
                gradient,
                saved.attention_residual,
                &layer.attention_norm,
                &gradients.attention_norm,
            )?;
        }
        let mut pairs: Vec<[u32; 2]> = batch.host_token_ids.iter().zip(0..).map(|(&id, row)| [id, row]).collect();
        pairs.sort_unstable();
        let pairs = &device.upload_rows(&pairs)?;
        device.scatter_add_rows(&ScatterAddRows { output: &gradients.embedding, input: residual_gradient, pairs })
    }
}
