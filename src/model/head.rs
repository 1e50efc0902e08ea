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
    pub fn get_chunk_size(vocab_size: usize) -> usize {
        (CHUNK_ELEMENT_COUNT / vocab_size).next_multiple_of(MIN_CHUNK_ROW_COUNT).max(MIN_CHUNK_ROW_COUNT)
    }

    pub fn list_chunks(row_count: usize, vocab_size: usize) -> impl Iterator<Item = Range<usize>> {
        let size = Self::get_chunk_size(vocab_size);
        (0..row_count).step_by(size).map(move |start| start..row_count.min(start + size))
    }

    /// Rows are padded as the losses need them.
    pub fn allocate_logits(device: &Device, row_count: usize, vocab_size: usize) -> Result<Tensor> {
        Ok(device.allocate_activation(row_count, vocab_size.next_multiple_of(8))?.slice_columns(0..vocab_size))
    }

    /// Returns the first `vocab_size` logits of each row.
    pub fn compute_logits(&self, device: &Device, hidden: &Tensor, vocab_size: usize) -> Result<Tensor> {
        self.write_logits(device, &Self::allocate_logits(device, hidden.row_count(), vocab_size)?, hidden)
    }

    /// As `compute_logits`, into the first rows of `buffer`.
    pub fn write_logits(&self, device: &Device, buffer: &Tensor, hidden: &Tensor) -> Result<Tensor> {
        let (logits, weight) =
            (buffer.slice_rows(0..hidden.row_count()), &self.weight.slice_rows(0..buffer.column_count()));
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
