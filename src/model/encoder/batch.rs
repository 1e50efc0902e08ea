//! Items, packed on the device.

use std::iter::repeat_n;

use anyhow::Result;

use super::config::QUESTION_TYPE_COUNT;
use crate::backend::operations::{Dropout, DropoutRow, Sequences};
use crate::backend::{Device, Tensor};
use crate::model::batch::{PackedBatch, RowSelection};
use crate::random::RandomKey;

/// The sequence of one record and one question.
#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    /// Each below the vocabulary size.
    pub token_ids: &'a [u32],
    /// The position of each option's marker in `token_ids`; at least one.
    pub marker_positions: &'a [u32],
    /// 0 for choice, 1 for score, 2 for noul.
    pub question_type: usize,
    /// A probability for each option. Only training reads this and `key`.
    pub target: &'a [f32],
    /// Of the item's dropout masks and noise.
    pub key: RandomKey,
}

pub struct ItemBatch {
    pub(super) tokens: PackedBatch,
    pub(super) host_types: Vec<u32>,
    pub(super) markers: RowSelection,
    /// The markers of each item.
    pub options: Sequences,
    /// The probability, and a `DropoutRow` for each token and for each marker.
    dropout: Option<(f32, [Tensor; 2])>,
}

impl ItemBatch {
    pub fn upload(device: &Device, items: &[Item], dropout_probability: f32) -> Result<Self> {
        let (mut token_ids, mut host_types, mut marker_rows) = (Vec::new(), Vec::new(), Vec::new());
        for &Item { token_ids: ids, marker_positions, question_type, .. } in items {
            assert!(question_type < QUESTION_TYPE_COUNT, "question_type {question_type} is unknown");
            assert!(
                marker_positions.iter().all(|&position| (position as usize) < ids.len()),
                "a marker is past its item"
            );
            marker_rows.extend(marker_positions.iter().map(|position| token_ids.len() as u32 + position));
            host_types.extend(repeat_n(question_type as u32, ids.len()));
            token_ids.extend(ids);
        }
        let (count_tokens, count_markers) =
            (|item: &Item| item.token_ids.len(), |item: &Item| item.marker_positions.len());
        let upload_dropout_rows = |count_rows: fn(&Item) -> usize| {
            let rows = items.iter().flat_map(|item| {
                (0..count_rows(item) as u32).map(|position| DropoutRow { key: item.key, position, padding: 0 })
            });
            device.upload_rows(&rows.collect::<Vec<_>>())
        };
        let mut dropout = None;
        if dropout_probability > 0.0 {
            dropout =
                Some((dropout_probability, [upload_dropout_rows(count_tokens)?, upload_dropout_rows(count_markers)?]));
        }
        Ok(Self {
            markers: RowSelection::upload(device, &marker_rows, token_ids.len())?,
            options: Sequences::upload(device, items.iter().map(count_markers))?,
            tokens: PackedBatch::upload(device, token_ids, items.iter().map(count_tokens))?,
            host_types,
            dropout,
        })
    }

    pub(super) fn get_dropout(&self, site: usize, has_only_markers: bool) -> Option<Dropout<'_>> {
        let (probability, rows) = self.dropout.as_ref()?;
        Some(Dropout { rows: &rows[usize::from(has_only_markers)], probability: *probability, site: site as u32 })
    }
}
