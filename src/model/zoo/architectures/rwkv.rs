//! RWKV-4.

use super::prelude::*;
use crate::backend::operations::{
    ChannelScan, ChannelScanGradient, ChannelScanTensors, NormKind, ScanSizes, TokenShift, TokenShiftGradient,
    TokenShiftTensors,
};

const DEFAULTS: &str = r#"{
    "attention_hidden_size": null, "intermediate_size": null, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": false
}"#;

pub static RWKV: Definition = Definition {
    class_name: Some("RwkvForCausalLM"),
    names: TensorNames {
        prefix: "rwkv.",
        embedding: "embeddings",
        layers: "blocks",
        final_norm: "ln_out",
        head: "head.weight",
        ..TensorNames::SHARED
    },
    // With rescaling, transformers changes the weights for inference.
    new_model_keys: r#"{"context_length": 512, "rescale_every": 0}"#,
    configure: |builder| {
        builder.norm_style = NormStyle { kind: NormKind::Layer, has_bias: true, ..NormStyle::RMS };
        builder.read_epsilon("layer_norm_epsilon")
    },
    ..Definition::new("rwkv", DEFAULTS, add_layer)
};

fn add_layer(builder: &mut Builder, index: usize) -> Result<()> {
    if index == 0 {
        builder.add_stream_norm("pre_ln");
    }
    builder.add_branch("ln1", "attention.", TimeMix::new)?;
    builder.add_branch("ln2", "feed_forward.", ChannelMix::new)
}

/// From 0 at the first channel to 1 at the last.
fn compute_ramp(channel: usize, channel_count: usize) -> f64 {
    channel as f64 / (channel_count - 1).max(1) as f64
}

/// Projections that each read their own mix of a token and the previous one.
#[derive(Clone, Copy)]
struct ShiftedProjections<const COUNT: usize> {
    mixes: TensorId,
    projections: [LinearId; COUNT],
    state: StateId,
}

/// As `Backward`, with a gradient for each projection.
type ShiftBackward<const COUNT: usize> = Box<dyn FnOnce(&Pass, [&Tensor; COUNT]) -> Result<Tensor>>;

impl<const COUNT: usize> ShiftedProjections<COUNT> {
    fn new(builder: &mut Builder, outputs: [(&str, usize); COUNT]) -> Self {
        let (size, names) = (builder.config.hidden_size, outputs.map(|(name, _)| format!("time_mix_{name}")));
        let rule = Initialization::Formula(|channel, count, _| compute_ramp(channel, count));
        Self {
            mixes: builder.add_tensors(&names.each_ref().map(String::as_str), &[1, 1, size], rule),
            projections: outputs.map(|output| builder.add_linear(&[output], size, false)),
            state: builder.add_state(ScanSizes::TokenShift { channel_count: size, mix_count: COUNT }),
        }
    }

    fn create_shift<'a>(self, pass: &'a Pass, output: &'a Tensor, input: &'a Tensor) -> TokenShift<'a> {
        let inputs = TokenShiftTensors { input, mixes: pass.get_tensor(self.mixes) };
        TokenShift { output, state: None, inputs, sequences: pass.get_sequences() }
    }

    fn forward(self, pass: &Pass, input: Tensor) -> Result<([Tensor; COUNT], ShiftBackward<COUNT>)> {
        let size = input.column_count();
        let mixed = pass.allocate_rows(COUNT * size)?;
        let (shift, blocks) = (self.create_shift(pass, &mixed, &input), split_columns(&mixed, [size; COUNT]));
        pass.run_with_state(self.state, |state| pass.device.apply_token_shift(&TokenShift { state, ..shift }))?;
        let outputs = self.projections.iter().zip(&blocks).map(|(&projection, block)| pass.project(projection, block));
        let outputs = outputs.collect::<Result<Vec<_>>>()?.try_into().expect("each projection has an output");
        Ok((
            outputs,
            Box::new(move |pass, gradients| {
                // From here on, `mixed` holds its own gradient.
                for ((projection, block), gradient) in self.projections.into_iter().zip(blocks).zip(gradients) {
                    pass.backpropagate_projection(projection, block, gradient)?;
                }
                let input_gradient = pass.allocate_like(&input)?;
                pass.device.backpropagate_token_shift(&TokenShiftGradient {
                    gradients: TokenShiftTensors { input: &input_gradient, mixes: pass.get_gradient(self.mixes) },
                    scratch: &pass.allocate_scan_scratch(self.state)?,
                    output_gradient: &mixed,
                    forward: self.create_shift(pass, &mixed, &input),
                })?;
                Ok(input_gradient)
            }),
        ))
    }
}

#[derive(Clone, Copy)]
struct TimeMix {
    inputs: ShiftedProjections<3>,
    /// `time_decay` and `time_first`.
    parameters: [TensorId; 2],
    state: StateId,
    output: LinearId,
}

impl TimeMix {
    fn new(builder: &mut Builder) -> Result<Self> {
        let hidden_size = builder.config.hidden_size;
        let size = builder.read_row_size("attention_hidden_size", Some(hidden_size))?;
        let decay_rule = Initialization::Formula(|channel, count, _| 8.0 * compute_ramp(channel, count) - 5.0);
        Ok(Self {
            inputs: ShiftedProjections::new(builder, ["key", "value", "receptance"].map(|name| (name, size))),
            parameters: [
                builder.add_tensor("time_decay", &[size], decay_rule),
                builder.add_tensor("time_first", &[size], Initialization::Constant(0.3f32.ln())),
            ],
            state: builder.add_state(ScanSizes::Channel { channel_count: size }),
            output: builder.add_linear(&[("output", hidden_size)], size, false),
        })
    }

    fn create_scan<'a>(
        self,
        pass: &'a Pass,
        output: &'a Tensor,
        keys: &'a Tensor,
        values: &'a Tensor,
    ) -> ChannelScan<'a> {
        let [log_rates, bonus] = self.parameters.map(|id| pass.get_tensor(id));
        let inputs = ChannelScanTensors { keys, values, log_rates, bonus };
        ChannelScan { output, state: None, inputs, sequences: pass.get_sequences() }
    }
}

impl Branch for TimeMix {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let layer = *self;
        let ([keys, values, receptance], backpropagate_inputs) = layer.inputs.forward(pass, input)?;
        let means = pass.allocate_like(&values)?;
        let scan = layer.create_scan(pass, &means, &keys, &values);
        pass.run_with_state(layer.state, |state| pass.device.apply_channel_scan(&ChannelScan { state, ..scan }))?;
        let (product, gate) = pass.apply_map(Sigmoid, receptance, Some(means))?;
        attach_backward(pass.project(layer.output, &product)?, move |pass, gradient| {
            let gradient = &pass.backpropagate_projection(layer.output, product, &gradient)?;
            let receptance_gradient = &gate.backpropagate(pass, gradient)?;
            let (key_gradient, value_gradient) = (&pass.allocate_like(&keys)?, &pass.allocate_like(&values)?);
            let [log_rates, bonus] = layer.parameters.map(|id| pass.get_gradient(id));
            pass.device.backpropagate_channel_scan(&ChannelScanGradient {
                gradients: ChannelScanTensors { keys: key_gradient, values: value_gradient, log_rates, bonus },
                scratch: &pass.allocate_scan_scratch(layer.state)?,
                output_gradient: gradient,
                forward: layer.create_scan(pass, gradient, &keys, &values),
            })?;
            backpropagate_inputs(pass, [key_gradient, value_gradient, receptance_gradient])
        })
    }
}

#[derive(Clone, Copy)]
struct ChannelMix {
    inputs: ShiftedProjections<2>,
    value: LinearId,
}

impl ChannelMix {
    fn new(builder: &mut Builder) -> Result<Self> {
        let hidden_size = builder.config.hidden_size;
        let size = builder.read_row_size("intermediate_size", Some(4 * hidden_size))?;
        Ok(Self {
            inputs: ShiftedProjections::new(builder, [("key", size), ("receptance", hidden_size)]),
            value: builder.add_linear(&[("value", hidden_size)], size, false),
        })
    }
}

impl Branch for ChannelMix {
    fn forward(&self, pass: &Pass, input: Tensor) -> Result<(Tensor, Backward)> {
        let Self { inputs, value } = *self;
        let ([keys, receptance], backpropagate_inputs) = inputs.forward(pass, input)?;
        let (hidden, activation) = pass.apply_map(SquaredRelu, keys, None)?;
        let (output, gate) = pass.apply_map(Sigmoid, receptance, Some(pass.project(value, &hidden)?))?;
        attach_backward(output, move |pass, gradient| {
            let receptance_gradient = &gate.backpropagate(pass, &gradient)?;
            let gradient = pass.backpropagate_projection(value, hidden, &gradient)?;
            backpropagate_inputs(pass, [&activation.backpropagate(pass, &gradient)?, receptance_gradient])
        })
    }
}
