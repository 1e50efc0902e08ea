//! The masks of `Dropout`.

use std::ops::Range;

use super::memory::Access;
use super::vector::vectorize;
use crate::backend::operations::{Dropout, DropoutRow};

/// Elements of a row whose random bits are generated at once, which vectorizes.
const BLOCK_SIZE: usize = 256;

#[derive(Clone, Copy)]
pub struct DropoutMasks<'a> {
    rows: &'a [DropoutRow],
    threshold: u32,
    pub scale: f32,
    site: u32,
}

impl<'a> DropoutMasks<'a> {
    pub fn read(access: &'a Access, dropout: Option<Dropout>) -> Option<Self> {
        let dropout @ Dropout { rows, site, .. } = dropout?;
        Some(Self { rows: access.read(rows), threshold: dropout.get_threshold(), scale: dropout.get_scale(), site })
    }

    /// Masks and scales the values of row `row`.
    pub fn apply_to_row(&self, values: &mut [f32], row: usize) {
        let DropoutRow { key, position, .. } = self.rows[row];
        let mut words = [[0; 4]; BLOCK_SIZE / 8];
        vectorize!({
            for (block, first_index) in values.chunks_mut(BLOCK_SIZE).zip((0..).step_by(BLOCK_SIZE / 8)) {
                for (index, words) in words.iter_mut().enumerate() {
                    *words = key.generate_words([first_index + index as u32, position, self.site, 0]).map(u32::to_le);
                }
                for (value, &bits) in block.iter_mut().zip(bytemuck::cast_slice::<_, u16>(&words)) {
                    *value *= if u32::from(u16::from_le(bits)) < self.threshold { 0.0 } else { self.scale };
                }
            }
        });
    }

    /// Stores 0 or 1 in `mask` for each of `queries` and each key, in the sequence whose first query is `first_row`.
    /// `queries` starts at a multiple of 16.
    pub fn fill_attention_mask(
        &self,
        mask: &mut Vec<f32>,
        first_row: usize,
        head: usize,
        queries: Range<usize>,
        key_count: usize,
    ) {
        let random_key = self.rows[first_row].key;
        mask.resize(queries.len() * key_count, 0.0);
        for query in queries.clone().filter(|query| query & 8 == 0) {
            for key in (0..key_count).filter(|key| key & 8 == 0) {
                let words = random_key.generate_words([key as u32, query as u32, self.site, head as u32]);
                for (index, word) in words.into_iter().enumerate() {
                    let (query, key) = (query + 8 * (index / 2), key + 8 * (index % 2));
                    if query < queries.end && key < key_count {
                        mask[(query - queries.start) * key_count + key] = f32::from(word & 0xffff >= self.threshold);
                    }
                }
            }
        }
    }
}
