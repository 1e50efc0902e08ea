//! The loss of distillation.

use super::cross_entropy::check_logit_padding;
use crate::backend::DType::F32;
use crate::backend::Tensor;

/// What `Divergence` reports for one row, at its temperature.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct DivergenceRow {
    pub loss: f32,
    pub forward_kl: f32,
    pub reverse_kl: f32,
    /// The student's.
    pub entropy: f32,
    /// 1 if both models have the same argmax (the lowest id on a tie), else 0.
    pub top1_agreement: f32,
}

impl DivergenceRow {
    pub const COLUMN_COUNT: usize = size_of::<Self>() / 4;
}

/// The generalized Jensen-Shannon divergence of each row, with teacher p, student q and m = beta p + (1 - beta) q:
/// `beta KL(p, m) + (1 - beta) KL(q, m)`; KL(p, q) at beta 0; KL(q, p) at beta 1.
pub struct Divergence<'a> {
    /// Float32, one `DivergenceRow` a row.
    pub results: &'a Tensor,
    /// Operands whose row stride is the vocabulary size rounded up to a multiple of 8, in tensors that own
    /// that padding. It holds garbage on entry and may be overwritten.
    pub student_logits: &'a Tensor,
    pub teacher_logits: &'a Tensor,
    pub beta: f32,
    pub temperature: f32,
    /// If present, `student_logits` is overwritten with its gradient times this factor.
    pub gradient_scale: Option<f32>,
}

impl Divergence<'_> {
    pub(in crate::backend) fn check(&self) {
        let (row_count, vocab_size) = (self.results.row_count(), self.student_logits.column_count());
        self.results.check(F32, row_count, DivergenceRow::COLUMN_COUNT);
        for logits in [self.student_logits, self.teacher_logits] {
            logits.check_strided(self.student_logits.dtype(), row_count, vocab_size);
            check_logit_padding(logits);
        }
    }
}
