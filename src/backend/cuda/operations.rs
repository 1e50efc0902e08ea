//! Maps each operation to its launcher.

use anyhow::Result;
use cudarc::driver::result;

use super::{
    CudaBackend, activation, attention, cached_attention, channel_scan, convolution, cross_entropy, decision,
    elementwise, grouped_gemm, head_norm, jsd, matrix_scan, moe, norm, optimizer, pointwise, recurrence, rope, rows,
    selective_scan,
};
use crate::backend::Operations;
use crate::backend::decode::{AttendToCache, DecodeTokens, SampleTokens, StoreKv};
use crate::backend::operations::*;

impl Operations for CudaBackend {
    fn fill_zero(&self, FillZero { output }: &FillZero) -> Result<()> {
        // SAFETY: the tensor is contiguous and has this size.
        Ok(unsafe { result::memset_d8_async(output.address(), 0, output.byte_count(), self.context.stream) }?)
    }

    fn multiply_matrices(&self, arguments: &Matmul) -> Result<()> {
        self.blas.multiply(arguments)
    }

    fn gather_rows(&self, arguments: &GatherRows) -> Result<()> {
        rows::gather(self, arguments)
    }

    fn scatter_add_rows(&self, arguments: &ScatterAddRows) -> Result<()> {
        rows::scatter_add(self, arguments)
    }

    fn add_bias(&self, arguments: &AddBias) -> Result<()> {
        rows::add_bias(self, arguments)
    }

    fn accumulate_bias_gradient(&self, arguments: &BiasGradient) -> Result<()> {
        rows::accumulate_bias_gradient(self, arguments)
    }

    fn apply_norm(&self, arguments: &Norm) -> Result<()> {
        norm::apply(self, arguments)
    }

    fn backpropagate_norm(&self, arguments: &NormGradient) -> Result<()> {
        norm::backpropagate(self, arguments)
    }

    fn apply_rope(&self, arguments: &Rope) -> Result<()> {
        rope::apply(self, arguments)
    }

    fn backpropagate_rope(&self, arguments: &RopeGradient) -> Result<()> {
        rope::backpropagate(self, arguments)
    }

    fn apply_attention(&self, arguments: &Attention) -> Result<()> {
        attention::apply(self, arguments)
    }

    fn backpropagate_attention(&self, arguments: &AttentionGradient) -> Result<()> {
        attention::backpropagate(self, arguments)
    }

    fn apply_gate(&self, arguments: &GatedActivation) -> Result<()> {
        activation::apply_gate(self, arguments)
    }

    fn backpropagate_gate(&self, arguments: &GatedActivationGradient) -> Result<()> {
        activation::backpropagate_gate(self, arguments)
    }

    fn apply_activation(&self, arguments: &Activation) -> Result<()> {
        activation::apply(self, arguments)
    }

    fn backpropagate_activation(&self, arguments: &ActivationGradient) -> Result<()> {
        activation::backpropagate(self, arguments)
    }

    fn apply_pointwise(&self, arguments: &Pointwise) -> Result<()> {
        pointwise::apply(self, arguments)
    }

    fn backpropagate_pointwise(&self, arguments: &PointwiseGradient) -> Result<()> {
        pointwise::backpropagate(self, arguments)
    }

    fn apply_head_norm(&self, arguments: &HeadNorm) -> Result<()> {
        head_norm::apply(self, arguments)
    }

    fn backpropagate_head_norm(&self, arguments: &HeadNormGradient) -> Result<()> {
        head_norm::backpropagate(self, arguments)
    }

    fn compute_decision_loss(&self, arguments: &DecisionLoss) -> Result<()> {
        decision::compute_loss(self, arguments)
    }

    fn apply_convolution(&self, arguments: &Convolution) -> Result<()> {
        convolution::apply_convolution(self, arguments)
    }

    fn backpropagate_convolution(&self, arguments: &ConvolutionGradient) -> Result<()> {
        convolution::backpropagate_convolution(self, arguments)
    }

    fn apply_token_shift(&self, arguments: &TokenShift) -> Result<()> {
        convolution::apply_token_shift(self, arguments)
    }

    fn backpropagate_token_shift(&self, arguments: &TokenShiftGradient) -> Result<()> {
        convolution::backpropagate_token_shift(self, arguments)
    }

    fn apply_selective_scan(&self, arguments: &SelectiveScan) -> Result<()> {
        selective_scan::apply(self, arguments)
    }

    fn backpropagate_selective_scan(&self, arguments: &SelectiveScanGradient) -> Result<()> {
        selective_scan::backpropagate(self, arguments)
    }

    fn apply_channel_scan(&self, arguments: &ChannelScan) -> Result<()> {
        channel_scan::apply(self, arguments)
    }

    fn backpropagate_channel_scan(&self, arguments: &ChannelScanGradient) -> Result<()> {
        channel_scan::backpropagate(self, arguments)
    }

    fn apply_matrix_scan(&self, arguments: &MatrixScan) -> Result<()> {
        matrix_scan::apply(self, arguments)
    }

    fn backpropagate_matrix_scan(&self, arguments: &MatrixScanGradient) -> Result<()> {
        matrix_scan::backpropagate(self, arguments)
    }

    fn apply_recurrence(&self, arguments: &Recurrence) -> Result<()> {
        recurrence::apply(self, arguments)
    }

    fn backpropagate_recurrence(&self, arguments: &RecurrenceGradient) -> Result<()> {
        recurrence::backpropagate(self, arguments)
    }

    fn route_tokens(&self, arguments: &RouteTokens) -> Result<()> {
        moe::route_tokens(self, arguments)
    }

    fn dispatch_tokens(&self, arguments: &DispatchTokens) -> Result<()> {
        moe::dispatch_tokens(self, arguments)
    }

    fn combine_experts(&self, arguments: &CombineExperts) -> Result<()> {
        moe::combine_experts(self, arguments)
    }

    fn multiply_grouped(&self, arguments: &GroupedMatmul) -> Result<()> {
        grouped_gemm::multiply(self, arguments)
    }

    fn compute_router_loss(&self, arguments: &RouterLoss) -> Result<()> {
        moe::compute_router_loss(self, arguments)
    }

    fn backpropagate_router(&self, arguments: &RouterGradient) -> Result<()> {
        moe::backpropagate_router(self, arguments)
    }

    fn compute_divergence(&self, arguments: &Divergence) -> Result<()> {
        jsd::compute_divergence(self, arguments)
    }

    fn compute_cross_entropy(&self, arguments: &CrossEntropy) -> Result<()> {
        cross_entropy::compute_cross_entropy(self, arguments)
    }

    fn compute_preference_loss(&self, arguments: &PreferenceLoss) -> Result<()> {
        cross_entropy::compute_preference_loss(self, arguments)
    }

    fn compute_power_sum(&self, arguments: &PowerSum) -> Result<()> {
        optimizer::compute_power_sum(self, arguments)
    }

    fn map_elements(&self, arguments: &MapElements) -> Result<()> {
        elementwise::map_elements(self, arguments)
    }

    fn add_noise(&self, arguments: &AddNoise) -> Result<()> {
        elementwise::add_noise(self, arguments)
    }

    fn sample_targets(&self, arguments: &SampleTargets) -> Result<()> {
        cross_entropy::sample_targets(self, arguments)
    }

    fn compute_squared_norm(&self, arguments: &SquaredNorm) -> Result<()> {
        optimizer::compute_squared_norm(self, arguments)
    }

    fn update_parameters(&self, arguments: &UpdateParameters) -> Result<()> {
        optimizer::update_parameters(self, arguments)
    }

    fn store_kv(&self, arguments: &StoreKv) -> Result<()> {
        self.launch_store_kv(arguments)
    }

    fn attend_to_cache(&self, arguments: &AttendToCache) -> Result<()> {
        cached_attention::attend(self, arguments)
    }

    fn sample_tokens(&self, arguments: &SampleTokens) -> Result<()> {
        self.launch_sampling(arguments)
    }

    fn decode_tokens(&self, arguments: &DecodeTokens) -> Result<()> {
        self.launch_decode(arguments)
    }
}
