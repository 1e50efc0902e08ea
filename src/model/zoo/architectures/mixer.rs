//! A causal MLP-Mixer: a depthwise convolution mixes tokens, and a GELU MLP mixes channels.

use super::prelude::*;

const DEFAULTS: &str = r#"{"token_kernel": 5, "channel_mlp_hidden": 2048, "mixer_dropout": 0.0}"#;

pub static MIXER: Definition = Definition::new("agron_mixer", DEFAULTS, |builder, _| {
    builder.add_branch("norm1", "", |builder| {
        Ok(CausalConvolution::new(builder, "token_conv", builder.config.hidden_size, "token_kernel", true)?
            .remove_silu())
    })?;
    builder.add_branch("norm2", "channel_mlp.", ChannelMlp::new)
});

#[derive(Clone, Copy)]
struct ChannelMlp {
    up: LinearId,
    down: LinearId,
    dropout: DropoutSite,
}

impl ChannelMlp {
    fn new(builder: &mut Builder) -> Result<Self> {
        let (hidden_size, size) = (builder.config.hidden_size, builder.read_row_size("channel_mlp_hidden", None)?);
        Ok(Self {
            up: builder.add_linear(&[("0", size)], hidden_size, true),
            down: builder.add_linear(&[("2", hidden_size)], size, true),
            dropout: builder.add_dropout("mixer_dropout")?,
        })
    }
}

impl Branch for ChannelMlp {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let Self { up, down, dropout } = *self;
        let (hidden, activation) = pass.apply_map(Gelu, pass.project(up, &input)?, None)?;
        attach_backward(pass.apply_dropout(dropout, pass.project(down, &hidden)?)?, move |pass, gradient| {
            let gradient = pass.backpropagate_projection(down, hidden, &pass.apply_dropout(dropout, gradient)?)?;
            pass.backpropagate_projection(up, input, &activation.backpropagate(pass, &gradient)?)
        })
    }
}
