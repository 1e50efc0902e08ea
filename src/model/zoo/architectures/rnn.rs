//! Stacked GRU or LSTM layers, without norms or residual connections between them.

use super::prelude::*;
use crate::backend::operations::{RecurrenceKind, RecurrenceLayout};

const DEFAULTS: &str = r#"{"rnn_dropout": 0.0}"#;

pub static GRU: Definition = Definition::new("agron_gru", DEFAULTS, |builder, index| {
    builder.add_plain_branch("rnn.", |builder| RecurrentLayer::new(builder, RecurrenceKind::Gru, index))
});
pub static LSTM: Definition = Definition::new("agron_lstm", DEFAULTS, |builder, index| {
    builder.add_plain_branch("rnn.", |builder| RecurrentLayer::new(builder, RecurrenceKind::Lstm, index))
});

#[derive(Clone, Copy)]
struct RecurrentLayer {
    /// Of the input.
    dropout: DropoutSite,
    cell: RecurrentCell,
    gates: LinearId,
}

impl RecurrentLayer {
    fn new(builder: &mut Builder, kind: RecurrenceKind, index: usize) -> Result<Self> {
        let size = builder.config.hidden_size;
        let (layout, rule) =
            (RecurrenceLayout { kind, head_count: 1, head_dim: size }, Initialization::Uniform { fan_in: size });
        let shape = vec![layout.gate_size(), size];
        let weight = builder.add_tensor(&format!("weight_hh_l{index}"), &shape, rule);
        let bias = builder.add_tensor(&format!("bias_hh_l{index}"), &shape[..1], rule);
        Ok(Self {
            dropout: if index > 0 { builder.add_dropout("rnn_dropout")? } else { DropoutSite::default() },
            cell: RecurrentCell::new(builder, layout, weight, Some(bias)),
            gates: builder.add_raw_linear(
                vec![(format!("weight_ih_l{index}"), shape)],
                vec![format!("bias_ih_l{index}")],
                [rule; 2],
            ),
        })
    }
}

impl Branch for RecurrentLayer {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let Self { dropout, cell, gates } = *self;
        let input = pass.apply_dropout(dropout, input)?;
        let (output, saved) = cell.forward(pass, &pass.project(gates, &input)?)?;
        attach_backward(output, move |pass, gradient| {
            let gradient = saved.backpropagate(pass, &gradient)?;
            pass.apply_dropout(dropout, pass.backpropagate_projection(gates, input, &gradient)?)
        })
    }
}
