//! The sizes and options of a ModernBERT encoder with Laya's head.

use crate::backend::operations::HeadLayout;

/// Choice, score and noul, in the order of `type_emb`.
pub const QUESTION_TYPE_COUNT: usize = 3;
/// The question type whose options are ordinal.
pub const SCORE_TYPE: usize = 1;

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct EncoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub layer_count: usize,
    /// `num_attention_heads`, which divides `hidden_size`.
    pub head_count: usize,
    pub intermediate_size: usize,
    pub norm_epsilon: f32,
    /// The row of the embedding that gets no gradient.
    pub pad_token_id: Option<u32>,
    /// For each layer, whether it attends to its whole sequence.
    pub is_layer_global: Vec<bool>,
    /// `local_attention / 2`: the greatest distance between a query and a key in the other layers.
    pub window_radius: usize,
    pub global_rope_theta: f64,
    pub local_rope_theta: f64,
    /// The transformer layers of Laya's head.
    pub head_layer_count: usize,
    /// The outputs of the act head, which is stored and never run.
    pub action_count: usize,
}

impl EncoderConfig {
    pub fn get_encoder_heads(&self) -> HeadLayout {
        self.split_heads(self.head_count)
    }

    /// The attention heads of Laya's head.
    pub fn get_decision_heads(&self) -> HeadLayout {
        self.split_heads((self.hidden_size / 64).max(1))
    }

    fn split_heads(&self, head_count: usize) -> HeadLayout {
        HeadLayout { head_count, kv_head_count: head_count, head_dim: self.hidden_size / head_count }
    }
}
