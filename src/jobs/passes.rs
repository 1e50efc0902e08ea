//! Splits a decoder's micro-batch into forward passes that fit the memory.

use anyhow::{Result, ensure};

use crate::backend::Device;
use crate::model::config::DecoderConfig;

/// Bounds the host's work in planning; no device holds the activations of more tokens.
const MAX_PASS_TOKEN_COUNT: usize = 1 << 21;

/// The router loss is defined per micro-batch, so a split would change it.
pub fn is_splittable(config: &DecoderConfig) -> bool {
    config.moe.as_ref().is_none_or(|moe| moe.aux_loss_coefficient == 0.0)
}

/// As `Device::split_to_fit`, for `count` sequences of `length` tokens. `batch_flags` are the flags that set `count`.
pub fn plan_passes(
    device: &Device,
    config: &DecoderConfig,
    (count, length): (usize, usize),
    batch_flags: &str,
    mut measure: impl FnMut(usize) -> Result<usize>,
) -> Result<(usize, usize)> {
    let max_pass_size = (MAX_PASS_TOKEN_COUNT / length).max(1);
    if is_splittable(config) {
        return device.split_to_fit(count.min(max_pass_size), measure);
    }
    ensure!(count <= max_pass_size, "a micro-batch is too large: lower {batch_flags}");
    Ok((count, measure(count)?))
}
