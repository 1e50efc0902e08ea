//! Mamba2.

use serde_json::Value;

use super::mamba;
use super::prelude::*;
use crate::backend::operations::{MatrixScanLayout, MatrixScanRule};
use crate::formats::json::read_float;

const DEFAULTS: &str = r#"{
    "state_size": 128, "head_dim": 64, "num_heads": null, "n_groups": 8, "conv_kernel": 4, "expand": 2,
    "use_bias": false, "use_conv_bias": true, "layer_norm_epsilon": 1e-5, "time_step_limit": null,
    "tie_word_embeddings": false
}"#;

pub static MAMBA2: Definition = Definition {
    class_name: Some("Mamba2ForCausalLM"),
    names: mamba::NAMES,
    new_model_keys: r#"{"state_size": 16, "n_groups": 1}"#,
    configure: mamba::configure,
    ..Definition::new("mamba2", DEFAULTS, |builder, _| builder.add_branch("norm", "mixer.", Mamba2::new))
};

#[derive(Clone, Copy)]
struct Mamba2 {
    expansion: LinearId,
    convolution: CausalConvolution,
    scan: MatrixState,
    norm: HeadNorm,
    output: LinearId,
}

fn parse_limit(value: &Value) -> Option<(f32, f32)> {
    let [min, max] = value.as_array()?.as_slice() else { return None };
    Some((read_float(min)? as f32, read_float(max)? as f32)).filter(|(min, max)| min <= max)
}

/// Returns the sizes of the blocks of `in_proj`: the gate, the convolution's input and the time steps.
fn list_sizes(layout: MatrixScanLayout) -> [usize; 3] {
    [layout.value_size(), layout.value_size() + 2 * layout.key_size(), layout.head_count]
}

impl Mamba2 {
    fn new(builder: &mut Builder) -> Result<Self> {
        let (fields, hidden_size) = (builder.fields, builder.config.hidden_size);
        let (size, value_dim) = (builder.read_factor("expand")? * hidden_size, builder.read_factor("head_dim")?);
        let (head_count, group_count) =
            (fields.get_size("num_heads", Some(size / value_dim), size)?, builder.read_factor("n_groups")?);
        ensure!(
            head_count * value_dim == size,
            "num_heads {head_count} times head_dim {value_dim} is not expand times hidden_size, {size}"
        );
        ensure!(
            head_count.is_multiple_of(group_count),
            "num_heads {head_count} is not a multiple of n_groups {group_count}"
        );
        builder.add_derived_key("num_heads", head_count);
        let limit = fields.convert("time_step_limit", "[minimum, maximum]", parse_limit)?;
        let rule = MatrixScanRule::StateSpace { time_step_limit: limit.unwrap_or((0.0, f32::INFINITY)) };
        let key_dim = builder.read_factor("state_size")?;
        let layout = MatrixScanLayout { rule, head_count, key_head_count: group_count, key_dim, value_dim };
        let (has_bias, has_conv_bias) = (fields.get_flag("use_bias", false)?, fields.get_flag("use_conv_bias", true)?);
        let sizes = list_sizes(layout);
        Ok(Self {
            expansion: builder.add_linear(&[("in_proj", sizes.iter().sum())], hidden_size, has_bias),
            convolution: CausalConvolution::new(builder, "conv1d", sizes[1], "conv_kernel", has_conv_bias)?,
            scan: MatrixState::new(builder, layout),
            norm: HeadNorm::create_rms(builder, "norm", size / group_count, size),
            output: builder.add_special_linear(&[("out_proj", hidden_size)], size, has_bias, Default::default()),
        })
    }
}

impl Branch for Mamba2 {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let Self { expansion, convolution, scan, norm, output } = *self;
        let (layout, sizes) = (scan.layout, list_sizes(scan.layout));
        let list_rows = move |mixed: &Tensor, time_steps| {
            let [values, keys, queries] =
                split_columns(mixed, [layout.value_size(), layout.key_size(), layout.key_size()]);
            ScanRows { qkv: [queries, keys, values], decay_logits: Some(time_steps), update_logits: None }
        };
        let [gate, unmixed, time_steps] = split_columns(&pass.project(expansion, &input)?, sizes);
        let rows = list_rows(&convolution.convolve(pass, &unmixed)?, time_steps);
        let (product, gate) = pass.apply_map(Silu, gate, Some(scan.forward(pass, &rows)?))?;
        let normed = norm.forward(pass, &product)?;
        attach_backward(pass.project(output, &normed)?, move |pass, gradient| {
            let gradient = pass.backpropagate_projection(output, normed, &gradient)?;
            norm.backward(pass, &product, &gradient)?;
            let (expanded_gradient, mixed_gradient) =
                (pass.allocate_rows(sizes.iter().sum())?, pass.allocate_like(&unmixed)?);
            let [gate_gradient, unmixed_gradient, time_step_gradient] = split_columns(&expanded_gradient, sizes);
            gate.backpropagate_into(pass, &gate_gradient, &gradient)?;
            scan.backward(pass, &list_rows(&mixed_gradient, time_step_gradient), &rows, &gradient)?;
            convolution.backpropagate_into(pass, &unmixed_gradient, &unmixed, &mixed_gradient)?;
            pass.backpropagate_projection(expansion, input, &expanded_gradient)
        })
    }
}
