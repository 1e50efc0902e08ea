//! Decoding of a zoo model: a token is the ordinary forward pass over sequences of length 1, which carries their state.

use anyhow::Result;

use super::{Rollout, Wave};
use crate::backend::Device;
use crate::backend::decode::{DecodeRow, SampleTokens};
use crate::backend::operations::MatmulForm;
use crate::model::batch::PackedBatch;
use crate::model::linear::multiply;
use crate::model::zoo::Mode;

pub(super) struct StepwiseDecoding {
    /// Sampling rewrites its tokens and positions on the device, so the host never waits for them.
    batch: PackedBatch,
}

impl StepwiseDecoding {
    pub fn upload(device: &Device, rows: &[DecodeRow]) -> Result<Self> {
        let batch = PackedBatch::upload(device, rows.iter().map(|row| row.token).collect(), rows.iter().map(|_| 1))?;
        device.upload(&batch.sequences.positions, &Vec::from_iter(rows.iter().map(|row| row.position)))?;
        Ok(Self { batch })
    }

    pub fn decode_token(&self, rollout: &Rollout, wave: &Wave) -> Result<()> {
        let Rollout { device, decoder, .. } = rollout;
        let (Some(network), Some(logits)) = (&decoder.config.network, &wave.logits) else {
            unreachable!("stepwise decoding has a zoo model and a logits tensor");
        };
        let mode = Mode::Decode { caches: &wave.caches, states: &wave.states };
        let hidden = network.run_inference(device, decoder, &self.batch, mode)?;
        multiply(device, logits, (&hidden, &decoder.weights.head), MatmulForm::Forward, None)?;
        device.sample_tokens(&SampleTokens {
            completions: &wave.completions,
            rows: &wave.rows,
            token_ids: &self.batch.token_ids,
            positions: &self.batch.sequences.positions,
            logits,
            token_flags: &rollout.token_flags,
            sampling: rollout.settings.sampling,
        })
    }
}
