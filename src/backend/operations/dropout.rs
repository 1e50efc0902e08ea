//! Inverted dropout. A mask is a function of a sequence's key and of positions in it, so it does not depend on
//! batching, and the backward pass draws it again.

use crate::backend::DType::U32;
use crate::backend::Tensor;
use crate::random::RandomKey;

#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct DropoutRow {
    /// The same for all rows of a sequence.
    pub key: RandomKey,
    /// The row's index in its sequence.
    pub position: u32,
    pub padding: u32,
}

/// An element becomes 0 if its 16 random bits are below `get_threshold`, and is otherwise multiplied by `get_scale`.
///
/// Column c of a row has the bits `words[c % 8 / 2] >> 16 * (c % 2) & 0xffff`, with
/// `words = key.generate_words([c / 8, position, site, 0])`.
///
/// In attention, query i and key j of a sequence, both from 0, have the bits
/// `words[2 * (i / 8 % 2) + j / 8 % 2] & 0xffff`, with `words = key.generate_words([j & !8, i & !8, site, head])`.
/// A thread holds all four of those elements in a tensor-core fragment, whether or not it is transposed.
#[derive(Clone, Copy)]
pub struct Dropout<'a> {
    /// A `DropoutRow` for each row; in attention, for each query.
    pub rows: &'a Tensor,
    pub probability: f32,
    /// Separates the masks of one model. Below `NOISE_SITE`.
    pub site: u32,
}

impl Dropout<'_> {
    pub fn get_threshold(&self) -> u32 {
        ((self.probability * 65536.0).round() as u32).min(65535)
    }

    pub fn get_scale(&self) -> f32 {
        65536.0 / (65536 - self.get_threshold()) as f32
    }

    pub(super) fn check(&self, row_count: usize) {
        assert!((0.0..1.0).contains(&self.probability), "dropout probability {} is outside [0, 1)", self.probability);
        self.rows.check(U32, row_count, size_of::<DropoutRow>() / 4);
    }
}
