//! Both output heads and their divergence, a chunk of rows at a time.

use anyhow::Result;

use crate::backend::operations::{Divergence, MatmulForm};
use crate::backend::{Device, Tensor};
use crate::model::linear::multiply;

/// Logits exist for one chunk of rows at a time: this many elements, but enough rows for an efficient GEMM.
const CHUNK_ELEMENT_COUNT: usize = 32 << 20;
const MIN_CHUNK_ROW_COUNT: usize = 1024;

pub struct Heads<'a> {
    pub student_weight: &'a Tensor,
    pub teacher_weight: &'a Tensor,
    pub weight_gradient: &'a Tensor,
    pub beta: f32,
    pub temperature: f32,
    /// `None` in evaluation.
    pub gradient_scale: Option<f32>,
}

impl Heads<'_> {
    /// Stores a `DivergenceRow` for each row. In training, overwrites `student_hidden` with its gradient.
    pub fn compute_divergence(
        &self,
        device: &Device,
        results: &Tensor,
        student_hidden: &Tensor,
        teacher_hidden: &Tensor,
    ) -> Result<()> {
        let Self { beta, temperature, gradient_scale, .. } = *self;
        // Models of one family may pad their vocabularies differently.
        let vocab_size = self.student_weight.row_count().min(self.teacher_weight.row_count());
        let [student_weight, teacher_weight, weight_gradient] =
            [self.student_weight, self.teacher_weight, self.weight_gradient].map(|head| head.slice_rows(0..vocab_size));
        let row_count = student_hidden.row_count();
        let chunk_size =
            (CHUNK_ELEMENT_COUNT / vocab_size).next_multiple_of(MIN_CHUNK_ROW_COUNT).max(MIN_CHUNK_ROW_COUNT);
        for first_row in (0..row_count).step_by(chunk_size) {
            let rows = first_row..row_count.min(first_row + chunk_size);
            let compute_logits = |hidden: &Tensor, weight| {
                let padded = device.allocate_activation(rows.len(), vocab_size.next_multiple_of(8))?;
                let logits = padded.slice_columns(0..vocab_size);
                multiply(device, &logits, (hidden, weight), MatmulForm::Forward, None).map(|()| logits)
            };
            let hidden = &student_hidden.slice_rows(rows.clone());
            let student_logits = &compute_logits(hidden, &student_weight)?;
            device.compute_divergence(&Divergence {
                results: &results.slice_rows(rows.clone()),
                student_logits,
                teacher_logits: &compute_logits(&teacher_hidden.slice_rows(rows.clone()), &teacher_weight)?,
                beta,
                temperature,
                gradient_scale,
            })?;
            if gradient_scale.is_some() {
                multiply(device, &weight_gradient, (student_logits, hidden), MatmulForm::WeightGradient, None)?;
                multiply(device, hidden, (student_logits, &student_weight), MatmulForm::InputGradient, None)?;
            }
        }
        Ok(())
    }
}
