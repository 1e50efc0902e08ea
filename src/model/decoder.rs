//! The decoder on a device: its parameters, and the forward and backward passes up to the output head.

use std::cell::Cell;

use anyhow::Result;

use super::adaptation::Adaptation;
use super::attention::{self, AttentionActivations, AttentionSettings};
use super::batch::PackedBatch;
use super::config::DecoderConfig;
use super::dropout::NoiseSource;
use super::head::OutputHead;
use super::layout::{Parameter, ParameterLayout};
use super::linear;
use super::mlp::{self, MlpActivations};
use super::offload::OffloadedLayers;
use super::parameters::{TrainableParameters, load_operands};
use super::residual::{NormLayer, Residual, create_residual_gradient};
use super::zoo::{Mode, NetworkActivations};
use crate::backend::DType::F32;
use crate::backend::decode::{DecoderWeights, LayerCache, LayerWeights};
use crate::backend::operations::{AttentionMask, GateKind, NormKind, RopeInputs, RouterLoss};
use crate::backend::{Device, ModelSizes, Tensor};

/// A decoder that can run forward.
pub struct Decoder {
    pub config: DecoderConfig,
    pub layout: ParameterLayout,
    /// All parameters in the operand dtype, as one row.
    pub operands: Tensor,
    pub weights: DecoderWeights,
    pub rope_table: Tensor,
    /// If present, a layer's `weights` are valid only during its turn in a forward pass, so the decoder cannot decode.
    pub(super) offloaded_layers: Option<OffloadedLayers>,
}

/// Receives what a prompt leaves for decoding, each with its index in the model.
#[derive(Clone, Copy)]
pub struct PrefillSink<'a> {
    /// The queries, keys and values of an attention layer, after RoPE.
    pub store_qkv: &'a dyn Fn(usize, &Tensor) -> Result<()>,
    /// A float32 row with room for the largest recurrent state of every sequence.
    pub state_buffer: &'a Tensor,
    /// A recurrent state: a float32 row for each sequence.
    pub store_state: &'a dyn Fn(usize, &Tensor) -> Result<()>,
}

struct LayerActivations {
    attention_residual: Tensor,
    attention: AttentionActivations,
    mlp_residual: Tensor,
    mlp: MlpActivations,
}

fn check_sizes(device: &Device, config: &DecoderConfig) -> Result<()> {
    let mut mlp_sizes = vec![("intermediate_size", config.intermediate_size)];
    mlp_sizes.extend(config.network.iter().flat_map(|network| network.row_sizes.iter().copied()));
    mlp_sizes.extend(config.moe.as_ref().map(|moe| ("moe_intermediate_size", moe.intermediate_size)));
    let expert_counts = config.moe.as_ref().map(|moe| (moe.expert_count, moe.top_k));
    config.get_scans().iter().try_for_each(|&sizes| device.backend().check_scan_sizes(sizes))?;
    let has_attention = config.get_cache_count() > 0;
    let (hidden_size, head_dim) = (config.hidden_size, has_attention.then_some(config.heads.head_dim));
    device.backend().check_model_sizes(&ModelSizes { hidden_size, head_dim, mlp_sizes, expert_counts })
}

impl Decoder {
    /// Loads a decoder for sequences of up to `max_length` tokens, one parameter at a time.
    pub fn load(
        device: &Device,
        config: &DecoderConfig,
        max_length: usize,
        read_parameter: impl FnMut(&Parameter) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        check_sizes(device, config)?;
        let layout = ParameterLayout::new(config);
        let operands = load_operands(device, &layout, read_parameter)?;
        Self::new(device, config, max_length, layout, operands)
    }

    /// As `load`, but the layers stay in host memory.
    pub fn load_offloaded(
        device: &Device,
        config: &DecoderConfig,
        max_length: usize,
        read_parameter: impl FnMut(&Parameter) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        check_sizes(device, config)?;
        let (layers, operands, layout) = OffloadedLayers::load(device, config, read_parameter)?;
        Ok(Self { offloaded_layers: Some(layers), ..Self::new(device, config, max_length, layout, operands)? })
    }

    pub fn get_offloaded_byte_count(&self) -> usize {
        self.offloaded_layers.as_ref().map_or(0, |layers| layers.host_byte_count)
    }

    fn new(
        device: &Device,
        config: &DecoderConfig,
        max_length: usize,
        layout: ParameterLayout,
        operands: Tensor,
    ) -> Result<Self> {
        let (weights, rope_table) =
            (layout.create_views(config, &operands), config.rope.upload_table(device, max_length)?);
        Ok(Self { config: config.clone(), layout, operands, weights, rope_table, offloaded_layers: None })
    }

    /// Returns the same model on other views. It may not be offloaded.
    pub(super) fn replace_weights(&self, weights: DecoderWeights) -> Self {
        let Self { config, layout, operands, rope_table, .. } = self;
        let (config, layout, operands, rope_table) =
            (config.clone(), layout.clone(), operands.clone(), rope_table.clone());
        Self { config, layout, operands, weights, rope_table, offloaded_layers: None }
    }

    /// Returns each token's hidden state after the final norm.
    pub fn forward(&self, device: &Device, batch: &PackedBatch) -> Result<Tensor> {
        if let Some(network) = &self.config.network {
            return network.run_inference(device, self, batch, Mode::Inference);
        }
        let residual = self.run_layers(device, batch, None, false, |_, _| Ok(()))?;
        Ok(self.get_norm(&self.weights.final_norm).forward(device, residual)?.1)
    }

    pub fn get_head(&self) -> OutputHead<'_> {
        OutputHead { weight: &self.weights.head, gradient: None }
    }

    /// Runs the layers only for what decoding continues from.
    pub fn prefill(&self, device: &Device, batch: &PackedBatch, sink: PrefillSink) -> Result<()> {
        match &self.config.network {
            Some(network) => network.run_inference(device, self, batch, Mode::Prefill(sink)).map(drop),
            None => {
                let store = |index, layer: LayerActivations| (sink.store_qkv)(index, &layer.attention.heads.qkv);
                self.run_layers(device, batch, None, false, store).map(drop)
            }
        }
    }

    /// As `forward`, for sequences of one token that continue from their rows of `caches` and `states`.
    pub fn continue_sequences(
        &self,
        device: &Device,
        batch: &PackedBatch,
        caches: &[LayerCache],
        states: &[Tensor],
    ) -> Result<Tensor> {
        if let Some(network) = &self.config.network {
            return network.run_inference(device, self, batch, Mode::Decode { caches, states });
        }
        let mut residual = Residual { stream: batch.embed(device, &self.weights.embedding)?, branch: None };
        for (layer, cache) in self.weights.layers.iter().zip(caches) {
            let (stream, input) = self.get_norm(&layer.attention_norm).forward(device, residual)?;
            let qkv = &linear::forward(device, &layer.qkv, &input, None)?;
            let context = &attention::continue_heads(device, self.get_rope(batch, layer.qk_norm.as_ref()), qkv, cache)?;
            let branch = Some(linear::forward(device, &layer.output, context, None)?);
            let (stream, input) = self.get_norm(&layer.mlp_norm).forward(device, Residual { stream, branch })?;
            residual = Residual { stream, branch: Some(mlp::forward(device, layer, GateKind::Silu, input, None)?.0) };
        }
        Ok(self.get_norm(&self.weights.final_norm).forward(device, residual)?.1)
    }

    fn run_layers(
        &self,
        device: &Device,
        batch: &PackedBatch,
        router_statistics: Option<&Tensor>,
        is_training: bool,
        mut consume_activations: impl FnMut(usize, LayerActivations) -> Result<()>,
    ) -> Result<Residual> {
        let mut residual = Residual { stream: batch.embed(device, &self.weights.embedding)?, branch: None };
        for index in 0..self.config.layer_count {
            self.offloaded_layers.as_ref().map_or(Ok(()), |layers| layers.fetch_layer(device, index))?;
            let statistics = router_statistics.and_then(|statistics| self.get_moe_row(statistics, index));
            let (branch, activations) =
                self.run_layer(device, batch, index, residual, statistics.as_ref(), is_training)?;
            residual = Residual { stream: activations.mlp_residual.clone(), branch: Some(branch) };
            consume_activations(index, activations)?;
        }
        Ok(residual)
    }

    /// Returns the output of the layer's MLP, which the next norm adds to `mlp_residual`.
    fn run_layer(
        &self,
        device: &Device,
        batch: &PackedBatch,
        index: usize,
        residual: Residual,
        router_statistics: Option<&Tensor>,
        is_training: bool,
    ) -> Result<(Tensor, LayerActivations)> {
        let layer = &self.weights.layers[index];
        let (attention_residual, input) = self.get_norm(&layer.attention_norm).forward(device, residual)?;
        let (branch, attention) =
            attention::forward(device, layer, self.get_attention(layer, batch), input, is_training)?;
        let residual = Residual { stream: attention_residual.clone(), branch: Some(branch) };
        let (mlp_residual, input) = self.get_norm(&layer.mlp_norm).forward(device, residual)?;
        let (branch, mlp) = mlp::forward(device, layer, GateKind::Silu, input, router_statistics)?;
        Ok((branch, LayerActivations { attention_residual, attention, mlp_residual, mlp }))
    }

    fn get_norm<'a>(&self, weight: &'a Tensor) -> NormLayer<'a> {
        NormLayer::new(NormKind::Rms, weight, self.config.norm_epsilon)
    }

    pub(super) fn get_rope<'a>(&'a self, batch: &'a PackedBatch, norm_weights: Option<&'a Tensor>) -> RopeInputs<'a> {
        let DecoderConfig { heads, norm_epsilon: epsilon, .. } = self.config;
        RopeInputs { heads, sequences: &batch.sequences, table: &self.rope_table, norm_weights, epsilon }
    }

    fn get_attention<'a>(&'a self, layer: &'a LayerWeights, batch: &'a PackedBatch) -> AttentionSettings<'a> {
        AttentionSettings::with_rope(self.get_rope(batch, layer.qk_norm.as_ref()), AttentionMask::Causal)
    }

    /// Returns this layer's row of a tensor that has a row for each layer with experts.
    fn get_moe_row(&self, tensor: &Tensor, layer_index: usize) -> Option<Tensor> {
        let row = self.config.moe.as_ref()?.layer_indices.binary_search(&layer_index).ok()?;
        Some(tensor.slice_rows(row..row + 1))
    }
}

/// A decoder with float32 master parameters and a gradient.
pub struct TrainableDecoder {
    pub decoder: Decoder,
    pub parameters: TrainableParameters,
    pub gradients: DecoderWeights,
    /// `forward` keeps only each layer's input, and `backward` runs the layer again.
    pub recomputes_layers: bool,
    /// Present if `parameters` are those of adapters, and `decoder` is frozen.
    pub(super) adaptation: Option<Adaptation>,
    /// `None` turns off all dropout and router jitter.
    pub(super) noise_source: Cell<Option<NoiseSource>>,
}

enum SavedLayer {
    Activations(Box<LayerActivations>),
    Input(Tensor),
}

/// What `TrainableDecoder::backward` needs from the forward pass.
pub struct Activations {
    /// The decoder with the dropout masks of this pass, if it has any.
    masked: Option<Decoder>,
    saved: SavedPass,
}

enum SavedPass {
    Decoder(DecoderActivations),
    Network(NetworkActivations),
}

struct DecoderActivations {
    layers: Vec<SavedLayer>,
    final_residual: Tensor,
    probability_gradients: Option<Tensor>,
}

impl TrainableDecoder {
    /// As `Decoder::load`. The gradient starts at zero.
    pub fn load(
        device: &Device,
        config: &DecoderConfig,
        max_length: usize,
        read_parameter: impl FnMut(&Parameter) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        check_sizes(device, config)?;
        let layout = ParameterLayout::new(config);
        let parameters = TrainableParameters::load(device, layout.clone(), 0..layout.element_count, read_parameter)?;
        let gradients = layout.create_views(config, &parameters.gradient);
        let decoder = Decoder::new(device, config, max_length, layout, parameters.operands.clone())?;
        let noise_source = Cell::new(Some(NoiseSource::default()));
        Ok(Self { decoder, parameters, gradients, recomputes_layers: false, adaptation: None, noise_source })
    }

    /// Selects the dropout masks and the noise of the next passes.
    pub fn start_step(&self, seed: u64, step: usize) {
        self.noise_source.update(|source| source.map(|_| NoiseSource { seed, step: step as u32 }));
    }

    pub fn get_head(&self) -> OutputHead<'_> {
        OutputHead { gradient: self.adaptation.is_none().then_some(&self.gradients.head), ..self.decoder.get_head() }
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
        let masked = self.add_dropout(device, batch)?;
        let decoder = masked.as_ref().unwrap_or(&self.decoder);
        if let Some(network) = &decoder.config.network {
            let (hidden, saved) = network.forward(device, (self, decoder), batch, router_loss, router_loss_weight)?;
            return Ok((hidden, Activations { masked, saved: SavedPass::Network(saved) }));
        }
        let moe = decoder.config.moe.as_ref();
        let statistics = moe.map(|moe| device.allocate_scratch(F32, moe.layer_indices.len(), 2 * moe.expert_count));
        let statistics = statistics.transpose()?;
        let mut layers = Vec::with_capacity(decoder.config.layer_count);
        let residual = decoder.run_layers(device, batch, statistics.as_ref(), true, |_, activations| {
            layers.push(match self.recomputes_layers {
                true => SavedLayer::Input(activations.attention_residual),
                false => SavedLayer::Activations(Box::new(activations)),
            });
            Ok(())
        })?;
        let (final_residual, hidden) = decoder.get_norm(&decoder.weights.final_norm).forward(device, residual)?;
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
        let saved = SavedPass::Decoder(DecoderActivations { layers, final_residual, probability_gradients });
        Ok((hidden, Activations { masked, saved }))
    }

    /// Accumulates the gradient of every parameter below the output head.
    pub fn backward(
        &self,
        device: &Device,
        batch: &PackedBatch,
        activations: Activations,
        hidden_gradient: Tensor,
    ) -> Result<()> {
        let decoder = activations.masked.as_ref().unwrap_or(&self.decoder);
        let residual_gradient = &create_residual_gradient(device, &hidden_gradient)?;
        let gradients = (hidden_gradient, residual_gradient);
        match activations.saved {
            SavedPass::Decoder(saved) => self.backpropagate_layers(device, decoder, batch, saved, gradients)?,
            SavedPass::Network(saved) => saved.backpropagate(device, (self, decoder), batch, gradients)?,
        }
        if self.adaptation.is_some() {
            Ok(())
        } else {
            batch.backpropagate(device, &self.gradients.embedding, residual_gradient)
        }
    }

    /// Leaves the gradient of the embeddings in `residual_gradient`.
    fn backpropagate_layers(
        &self,
        device: &Device,
        decoder: &Decoder,
        batch: &PackedBatch,
        DecoderActivations { layers, final_residual, probability_gradients }: DecoderActivations,
        (hidden_gradient, residual_gradient): (Tensor, &Tensor),
    ) -> Result<()> {
        let gradients = &self.gradients;
        let backpropagate_norm = |gradient, sum, weight, weight_gradient| {
            decoder.get_norm(weight).backward(device, residual_gradient, (weight_gradient, None), sum, gradient)
        };
        let mut gradient =
            backpropagate_norm(hidden_gradient, final_residual, &decoder.weights.final_norm, &gradients.final_norm)?;
        for (index, saved) in layers.into_iter().enumerate().rev() {
            let saved = match saved {
                SavedLayer::Activations(activations) => *activations,
                SavedLayer::Input(stream) => {
                    decoder.run_layer(device, batch, index, Residual { stream, branch: None }, None, true)?.1
                }
            };
            let pair @ (layer, gradients) = (&decoder.weights.layers[index], &gradients.layers[index]);
            let probability_gradient = probability_gradients.as_ref().and_then(|rows| decoder.get_moe_row(rows, index));
            gradient = mlp::backward(device, pair, saved.mlp, &gradient, probability_gradient.as_ref())?;
            gradient = backpropagate_norm(gradient, saved.mlp_residual, &layer.mlp_norm, &gradients.mlp_norm)?;
            let settings = decoder.get_attention(layer, batch);
            gradient = attention::backward(device, pair, settings, saved.attention, gradient, false)?;
            gradient = backpropagate_norm(
                gradient,
                saved.attention_residual,
                &layer.attention_norm,
                &gradients.attention_norm,
            )?;
            self.parameters.report_final_gradients(device, &gradients.attention_norm)?;
        }
        Ok(())
    }
}
