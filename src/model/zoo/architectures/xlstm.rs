//! xLSTM's scalar cell: exponential input gates, and recurrent weights within each head.

use super::prelude::*;
use crate::backend::operations::{RecurrenceKind, RecurrenceLayout};

pub static XLSTM: Definition =
    Definition::new("zoo_xlstm", r#"{"conv_kernel": 4}"#, |builder, _| builder.add_block("cell.", Xlstm::new));

#[derive(Clone, Copy)]
struct Xlstm {
    convolution: CausalConvolution,
    /// These two read the convolution's output.
    input_gate: LinearId,
    forget_gate: LinearId,
    /// `z_proj` and `o_proj`.
    direct_gates: LinearId,
    cell: RecurrentCell,
    output: NormedOutput,
}

impl Xlstm {
    fn new(builder: &mut Builder) -> Result<Self> {
        let (size, heads @ (head_count, head_dim)) = (builder.config.hidden_size, builder.read_head_sizes()?);
        let layout = RecurrenceLayout { kind: RecurrenceKind::Xlstm, head_count, head_dim };
        let weight = builder.add_tensor("r", &[4, head_count, head_dim, head_dim], Initialization::Constant(0.0));
        let forget_rules = [Initialization::Standard, Initialization::Constant(3.0)];
        builder.allow_adapter("f_proj");
        Ok(Self {
            convolution: CausalConvolution::new(builder, "conv", size, "conv_kernel", true)?,
            input_gate: builder.add_linear(&[("i_proj", size)], size, false),
            forget_gate: builder.add_special_linear(&[("f_proj", size)], size, true, forget_rules),
            direct_gates: builder.add_linear(&[("z_proj", size), ("o_proj", size)], size, true),
            cell: RecurrentCell::new(builder, layout, weight, None),
            output: NormedOutput::new(builder, ["out_norm", "out_proj"], heads),
        })
    }
}

impl Branch for Xlstm {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let Self { convolution, input_gate, forget_gate, direct_gates, cell, output } = *self;
        let (size, mixed) = (input.column_count(), convolution.convolve(pass, &input)?);
        let (gates, sizes) = (pass.allocate_rows(4 * size)?, [size, size, 2 * size]);
        let sources = [(input_gate, &mixed), (forget_gate, &mixed), (direct_gates, &input)];
        for (block, (projection, source)) in split_columns(&gates, sizes).iter().zip(sources) {
            pass.project_into(block, projection, source)?;
        }
        let (heads, saved_cell) = cell.forward(pass, &gates)?;
        let (result, saved) = output.forward(pass, heads, None)?;
        attach_backward(result, move |pass, gradient| {
            let gates = saved_cell.backpropagate(pass, &saved.backpropagate(pass, None, &gradient)?)?;
            let [input_gradient, forget_gradient, direct_gradient] = &split_columns(&gates, sizes);
            let gradient = pass
                .backpropagate_projections(&mixed, &[(input_gate, input_gradient), (forget_gate, forget_gradient)])?;
            pass.backpropagate_onto(
                convolution.backpropagate(pass, &input, &gradient)?,
                direct_gates,
                &input,
                direct_gradient,
            )
        })
    }
}
