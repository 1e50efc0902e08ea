//! DeltaNet: linear attention that replaces the value stored under each unit-length key.

use super::prelude::*;
use crate::backend::operations::MatrixScanRule;

pub static DELTANET: Definition =
    Definition::new("zoo_deltanet", "{}", |builder, _| builder.add_block("delta_attention.", DeltaAttention::new));

#[derive(Clone, Copy)]
struct DeltaAttention {
    qkv: LinearId,
    /// Apart from `qkv`, which has no bias.
    beta: LinearId,
    scan: MatrixState,
    output: NormedOutput,
}

impl DeltaAttention {
    fn new(builder: &mut Builder) -> Result<Self> {
        let (size, heads) = (builder.config.hidden_size, builder.read_head_sizes()?);
        Ok(Self {
            qkv: builder.add_linear(&["q_proj", "k_proj", "v_proj"].map(|name| (name, size)), size, false),
            beta: builder.add_linear(&[("beta_proj", heads.0)], size, true),
            scan: MatrixState::create_square(builder, MatrixScanRule::Delta, heads),
            output: NormedOutput::new(builder, ["out_norm", "o_proj"], heads),
        })
    }
}

impl Branch for DeltaAttention {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let (Self { qkv, beta, scan, output }, size) = (*self, input.column_count());
        let (norm, sizes) = (HeadNorm::create_unit(scan.layout.key_dim), [2 * size, size]);
        let [raw_qk, values] = split_columns(&pass.project(qkv, &input)?, sizes);
        let (qk, activation) = pass.apply_map(Silu, raw_qk, None)?;
        let rows = ScanRows::create_delta(&norm.forward(pass, &qk)?, values, pass.project(beta, &input)?, None);
        let (result, saved) = output.forward(pass, scan.forward(pass, &rows)?, None)?;
        attach_backward(result, move |pass, gradient| {
            let (qkv_gradient, qk_gradient) = (&pass.allocate_rows(3 * size)?, &pass.allocate_like(&qk)?);
            let beta_gradient = &pass.allocate_rows(scan.layout.head_count)?;
            let [raw_qk_gradient, value_gradient] = split_columns(qkv_gradient, sizes);
            let targets = ScanRows::create_delta(qk_gradient, value_gradient, beta_gradient.clone(), None);
            scan.backward(pass, &targets, &rows, &saved.backpropagate(pass, None, &gradient)?)?;
            norm.backward(pass, &qk, qk_gradient)?;
            activation.backpropagate_into(pass, &raw_qk_gradient, qk_gradient)?;
            pass.backpropagate_projections(&input, &[(qkv, qkv_gradient), (beta, beta_gradient)])
        })
    }
}
