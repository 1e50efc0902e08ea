//! Gated linear attention: each token sets the decay of each key channel.

use super::prelude::*;
use crate::backend::operations::MatrixScanRule;

pub static GLA: Definition =
    Definition::new("zoo_gla", "{}", |builder, _| builder.add_block("linear_attention.", GatedLinearAttention::new));

#[derive(Clone, Copy)]
struct GatedLinearAttention {
    projection: LinearId,
    scan: MatrixState,
    output: NormedOutput,
}

impl GatedLinearAttention {
    fn new(builder: &mut Builder) -> Result<Self> {
        let (size, heads) = (builder.config.hidden_size, builder.read_head_sizes()?);
        let outputs = ["q_proj", "k_proj", "v_proj", "g_proj", "out_gate"].map(|name| (name, size));
        Ok(Self {
            projection: builder.add_linear(&outputs, size, false),
            scan: MatrixState::create_square(builder, MatrixScanRule::Gated, heads),
            output: NormedOutput::new(builder, ["out_norm", "o_proj"], heads),
        })
    }
}

/// Returns the scan's inputs and the output gate.
fn split_projection(rows: &Tensor) -> (ScanRows, Tensor) {
    let [queries, keys, values, decay_logits, gate] = split_columns(rows, [rows.column_count() / 5; 5]);
    (ScanRows { qkv: [queries, keys, values], decay_logits: Some(decay_logits), update_logits: None }, gate)
}

impl Branch for GatedLinearAttention {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let Self { projection, scan, output } = *self;
        let (rows, gate) = split_projection(&pass.project(projection, &input)?);
        let (result, saved) = output.forward(pass, scan.forward(pass, &rows)?, Some(gate))?;
        attach_backward(result, move |pass, gradient| {
            let projected_gradient = pass.allocate_rows(5 * input.column_count())?;
            let (targets, gate_gradient) = &split_projection(&projected_gradient);
            scan.backward(pass, targets, &rows, &saved.backpropagate(pass, Some(gate_gradient), &gradient)?)?;
            pass.backpropagate_projection(projection, input, &projected_gradient)
        })
    }
}
