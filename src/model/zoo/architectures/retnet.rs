//! RetNet: linear attention with rotary embeddings and a fixed decay for each head.

use super::prelude::*;
use crate::backend::operations::{HeadLayout, MatrixScanRule, Rope, RopeGradient};
use crate::model::config_file::Family;
use crate::model::rope_scaling::parse_rope;

pub static RETNET: Definition =
    Definition::new("zoo_retnet", "{}", |builder, _| builder.add_block("retention.", Retention::new));

#[derive(Clone, Copy)]
struct Retention {
    /// Apart from `gate`, because RoPE takes contiguous rows.
    qkv: LinearId,
    gate: LinearId,
    scan: MatrixState,
    output: NormedOutput,
}

impl Retention {
    fn new(builder: &mut Builder) -> Result<Self> {
        let (size, heads @ (head_count, head_dim)) = (builder.config.hidden_size, builder.read_head_sizes()?);
        ensure!(head_dim.is_multiple_of(2), "hidden_size / num_attention_heads is {head_dim}; expected an even number");
        let (theta, scaling) = parse_rope(builder.fields, Family::Llama)?;
        builder.config.heads = HeadLayout { head_count, kv_head_count: head_count, head_dim };
        builder.config.rope = scaling.create_rope(theta, head_dim);
        Ok(Self {
            qkv: builder.add_linear(&["q_proj", "k_proj", "v_proj"].map(|name| (name, size)), size, false),
            gate: builder.add_linear(&[("g_proj", size)], size, false),
            scan: MatrixState::create_square(builder, MatrixScanRule::Retention, heads),
            output: NormedOutput::new(builder, ["out_norm", "o_proj"], heads),
        })
    }
}

impl Branch for Retention {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let (Self { qkv, gate, scan, output }, size) = (*self, input.column_count());
        let list_rows = move |qkv: &Tensor| ScanRows {
            qkv: split_columns(qkv, [size; 3]),
            decay_logits: None,
            update_logits: None,
        };
        let rotated = pass.project(qkv, &input)?;
        pass.device.apply_rope(&Rope {
            qkv: &rotated,
            raw_qk: None,
            inputs: pass.decoder.get_rope(pass.batch, None),
        })?;
        let rows = list_rows(&rotated);
        let (result, saved) = output.forward(pass, scan.forward(pass, &rows)?, Some(pass.project(gate, &input)?))?;
        attach_backward(result, move |pass, gradient| {
            let (qkv_gradient, gate_gradient) = (&pass.allocate_rows(3 * size)?, &pass.allocate_rows(size)?);
            let gradient = saved.backpropagate(pass, Some(gate_gradient), &gradient)?;
            scan.backward(pass, &list_rows(qkv_gradient), &rows, &gradient)?;
            let inputs = pass.decoder.get_rope(pass.batch, None);
            pass.device.backpropagate_rope(&RopeGradient {
                qkv_gradient,
                norm_weight_gradients: None,
                raw_qk: None,
                inputs,
            })?;
            pass.backpropagate_projections(&input, &[(qkv, qkv_gradient), (gate, gate_gradient)])
        })
    }
}
