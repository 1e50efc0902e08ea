//! The dropout of the cases that have one.

use anyhow::Result;

use super::Harness;
use crate::backend::Tensor;
use crate::backend::operations::{Dropout, DropoutRow};

/// Returns a `DropoutRow` for each token of sequences with these lengths.
pub(super) fn create_rows(harness: &Harness, lengths: &[usize]) -> Vec<DropoutRow> {
    let rows = lengths.iter().flat_map(|&length| {
        let key = harness.create_key();
        (0..length as u32).map(move |position| DropoutRow { key, position, padding: 0 })
    });
    rows.collect()
}

/// As `create_rows`, for `row_count` tokens in two sequences.
pub(super) fn upload_rows(harness: &Harness, row_count: usize) -> Result<Tensor> {
    harness.device.upload_rows(&create_rows(harness, &[row_count / 3, row_count - row_count / 3]))
}

pub(super) fn create_dropout(rows: &Tensor) -> Dropout<'_> {
    Dropout { rows, probability: 0.1, site: 5 }
}
