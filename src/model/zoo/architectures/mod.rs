//! The list of architectures. Each file has the config keys and the token mixers of one, or of a few close relatives.

mod conv;
mod deltanet;
mod gla;
mod hyper;
mod mamba;
mod mamba2;
mod mixer;
mod moe;
mod qwen3_5;
mod retnet;
mod rnn;
mod rwkv;
mod transformer;
mod xlstm;

use anyhow::{Result, bail};
use serde::Serialize;

use super::definition::Definition;

/// What the architecture files have in common.
mod prelude {
    pub(super) use anyhow::{Result, ensure};

    pub(super) use crate::backend::Tensor;
    pub(super) use crate::backend::operations::PointwiseKind::{Gelu, Sigmoid, Silu, SquaredRelu};
    pub(super) use crate::model::initialization::Initialization;
    pub(super) use crate::model::zoo::builder::Builder;
    pub(super) use crate::model::zoo::definition::{Definition, TensorNames};
    pub(super) use crate::model::zoo::layers::*;
    pub(super) use crate::model::zoo::pass::*;
}

pub(super) static DEFINITIONS: [&Definition; 18] = [
    &transformer::TRANSFORMER,
    &hyper::HYPER,
    &moe::MOE,
    &moe::DEEP_MOE,
    &conv::CONV,
    &mixer::MIXER,
    &mamba::MAMBA,
    &mamba::HYBRID,
    &mamba2::MAMBA2,
    &retnet::RETNET,
    &gla::GLA,
    &deltanet::DELTANET,
    &rnn::GRU,
    &rnn::LSTM,
    &xlstm::XLSTM,
    &rwkv::RWKV,
    &qwen3_5::MULTIMODAL,
    &qwen3_5::TEXT,
];

const ENCODER_DECODER_REASON: &str = "Agron's encdec, bart and t5 are one encoder-decoder class whose encoder has no \
    positions and whose decoder gets no input, so it cannot take a training step; retort trains causal language models";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    Llama,
    Transformer,
    Hyper,
    Moe,
    Deepmoe,
    Conv,
    Mixer,
    Mamba,
    Hybrid,
    Mamba2,
    Retnet,
    Gla,
    Deltanet,
    Gru,
    Lstm,
    Xlstm,
    Rwkv,
    // These are parsed only to be rejected with the reason.
    #[value(hide = true)]
    Encdec,
    #[value(hide = true)]
    Bart,
    #[value(hide = true)]
    T5,
}

impl Architecture {
    /// Returns `None` for Llama, which is a member of the decoder family.
    pub fn get_definition(self) -> Result<Option<&'static Definition>> {
        let name = format!("{self:?}").to_lowercase();
        match find_definition(&name) {
            None if self != Self::Llama => bail!("--arch {name} is not supported: {ENCODER_DECODER_REASON}"),
            definition => Ok(definition),
        }
    }
}

/// `name` is a value of `--arch`.
fn find_definition(name: &str) -> Option<&'static Definition> {
    DEFINITIONS.into_iter().find(|definition| definition.model_type.rsplit('_').next() == Some(name))
}

/// Returns the error message for a `model_type` that no family and no definition has.
pub fn explain_rejection(model_type: &str) -> String {
    let reason = match model_type.strip_prefix("agron_") {
        Some("encdec" | "bart" | "t5") => ENCODER_DECODER_REASON.to_owned(),
        Some(name) => {
            let remedy =
                find_definition(name).map(|_| format!("; train the corrected form with pretrain --arch {name}"));
            format!("its weights belong to an incorrect formula{}", remedy.unwrap_or_default())
        }
        None => {
            let types = DEFINITIONS.map(|definition| definition.model_type).join(", ");
            format!("expected one of minimind, llama, qwen2, qwen3, qwen3_moe, {types}")
        }
    };
    format!("model_type {model_type:?} is not supported: {reason}")
}
