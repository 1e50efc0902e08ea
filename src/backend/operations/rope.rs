//! QK-norm and the rotary embedding.

use super::{HeadLayout, Sequences};
use crate::backend::DType::F32;
use crate::backend::Tensor;

/// What the forward and backward passes of QK-norm and RoPE share.
#[derive(Clone, Copy)]
pub struct RopeInputs<'a> {
    pub heads: HeadLayout,
    pub sequences: &'a Sequences,
    /// Float32, a row per position: (cos, sin) for each of at most `head_dim / 2` frequencies.
    pub table: &'a Tensor,
    /// An operand of [2, head_dim]: the RMSNorm weights of queries and of keys, if the model has them.
    pub norm_weights: Option<&'a Tensor>,
    pub epsilon: f32,
}

impl RopeInputs<'_> {
    fn check(&self, qkv: &Tensor, raw_qk: Option<&Tensor>) {
        let (dtype, token_count) = (qkv.dtype(), self.sequences.token_count());
        qkv.check(dtype, token_count, self.heads.qkv_size());
        let rotary_dim = self.table.column_count().min(self.heads.head_dim);
        self.table.check(F32, self.table.row_count().max(self.sequences.get_max_length()), rotary_dim);
        self.norm_weights.inspect(|weights| weights.check(dtype, 2, self.heads.head_dim));
        raw_qk.inspect(|raw_qk| raw_qk.check(dtype, token_count, self.heads.qk_size()));
    }
}

/// Normalizes each query and key head of `qkv` in place, then rotates element i with element i + n for each of
/// the n frequencies.
pub struct Rope<'a> {
    pub qkv: &'a Tensor,
    /// Receives the queries and keys as they were, which the backward pass of the norm needs.
    pub raw_qk: Option<&'a Tensor>,
    pub inputs: RopeInputs<'a>,
}

impl Rope<'_> {
    pub(in crate::backend) fn check(&self) {
        self.inputs.check(self.qkv, self.raw_qk);
    }
}

/// The backward pass of `Rope`, in place. The two options are present exactly if `norm_weights` is.
pub struct RopeGradient<'a> {
    pub qkv_gradient: &'a Tensor,
    pub norm_weight_gradients: Option<&'a Tensor>,
    pub raw_qk: Option<&'a Tensor>,
    pub inputs: RopeInputs<'a>,
}

impl RopeGradient<'_> {
    pub(in crate::backend) fn check(&self) {
        self.inputs.check(self.qkv_gradient, self.raw_qk);
        let has_norm = self.inputs.norm_weights.is_some();
        assert!(self.raw_qk.is_some() == has_norm && self.norm_weight_gradients.is_some() == has_norm);
        self.norm_weight_gradients.inspect(|gradients| gradients.check(F32, 2, self.inputs.heads.head_dim));
    }
}
