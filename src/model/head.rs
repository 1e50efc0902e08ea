//! The output head, whose logits exist for one chunk of rows at a time.

use std::ops::Range;

use anyhow::Result;

use super::linear::multiply;
use crate::backend::operations::{Matmul, MatmulForm};
use crate::backend::{Device, Tensor};

/// A chunk has this many logits, but enough rows for an efficient GEMM.
const CHUNK_ELEMENT_COUNT: usize = 32 << 20;
const MIN_CHUNK_ROW_COUNT: usize = 1024;

pub struct OutputHead<'a> {
    pub weight: &'a Tensor,
    /// `None` if the head is frozen.
    pub gradient: Option<&'a Tensor>,
}

impl OutputHead<'_> {
    pub fn list_chunks(row_count: usize, vocab_size: usize) -> impl Iterator<Item = Range<usize>> {
        let size = (CHUNK_ELEMENT_COUNT / vocab_size).next_multiple_of(MIN_CHUNK_ROW_COUNT).max(MIN_CHUNK_ROW_COUNT);
        (0..row_count).step_by(size).map(move |start| start..row_count.min(start + size))
    }

    /// Returns the first `vocab_size` logits of each row, padded as the losses need them.
    pub fn compute_logits(&self, device: &Device, hidden: &Tensor, vocab_size: usize) -> Result<Tensor> {
        let padded = device.allocate_activation(hidden.row_count(), vocab_size.next_multiple_of(8))?;
        let (logits, weight) = (padded.slice_columns(0..vocab_size), &self.weight.slice_rows(0..vocab_size));
        multiply(device, &logits, (hidden, weight), MatmulForm::Forward, None).map(|()| logits)
    }

    /// Takes the logits' gradient under each term of a loss, and overwrites `hidden` with the gradient of their sum.
    pub fn backward(&self, device: &Device, hidden: &Tensor, logit_gradients: &[Tensor]) -> Result<()> {
        let slice = |head: &Tensor, logits: &Tensor| head.slice_rows(0..logits.column_count());
        if let Some(gradient) = self.gradient {
            for left in logit_gradients {
                multiply(device, &slice(gradient, left), (left, hidden), MatmulForm::WeightGradient, None)?;
            }
        }
        logit_gradients.iter().enumerate().try_for_each(|(index, left)| {
            let (right, form) = (&slice(self.weight, left), MatmulForm::InputGradient);
            device.multiply_matrices(&Matmul { output: hidden, left, right, form, accumulate: index > 0 })
        })
    }
}
