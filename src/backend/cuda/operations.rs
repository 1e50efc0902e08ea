//! Maps each operation to its launcher.

use anyhow::Result;
use cudarc::driver::result;

use super::CudaBackend;
use crate::backend::Operations;
use crate::backend::decode::{DecodeTokens, StoreKv};
use crate::backend::operations::*;

impl Operations for CudaBackend {
    fn fill_zero(&self, FillZero { output }: &FillZero) -> Result<()> {
        // SAFETY: the tensor is contiguous and has this size.
        Ok(unsafe { result::memset_d8_async(output.address(), 0, output.byte_count(), self.context.stream) }?)
    }

    fn multiply_matrices(&self, arguments: &Matmul) -> Result<()> {
        self.blas.multiply(arguments)
    }

    fn gather_rows(&self, _arguments: &GatherRows) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn scatter_add_rows(&self, _arguments: &ScatterAddRows) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn add_bias(&self, _arguments: &AddBias) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn accumulate_bias_gradient(&self, _arguments: &BiasGradient) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn apply_rms_norm(&self, _arguments: &RmsNorm) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn backpropagate_rms_norm(&self, _arguments: &RmsNormGradient) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn apply_rope(&self, _arguments: &Rope) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn backpropagate_rope(&self, _arguments: &RopeGradient) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn apply_attention(&self, _arguments: &Attention) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn backpropagate_attention(&self, _arguments: &AttentionGradient) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn apply_swiglu(&self, _arguments: &Swiglu) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn backpropagate_swiglu(&self, _arguments: &SwigluGradient) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn route_tokens(&self, _arguments: &RouteTokens) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn dispatch_tokens(&self, _arguments: &DispatchTokens) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn combine_experts(&self, _arguments: &CombineExperts) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn multiply_grouped(&self, _arguments: &GroupedMatmul) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn compute_router_loss(&self, _arguments: &RouterLoss) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn backpropagate_router(&self, _arguments: &RouterGradient) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn compute_divergence(&self, _arguments: &Divergence) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn compute_squared_norm(&self, _arguments: &SquaredNorm) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn update_parameters(&self, _arguments: &UpdateParameters) -> Result<()> {
        anyhow::bail!("no kernel")
    }

    fn store_kv(&self, arguments: &StoreKv) -> Result<()> {
        self.launch_store_kv(arguments)
    }

    fn decode_tokens(&self, arguments: &DecodeTokens) -> Result<()> {
        self.launch_decode(arguments)
    }
}
