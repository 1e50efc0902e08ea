//! A transformer whose norms are modulated by a small network of a task embedding.

use super::prelude::*;
use crate::model::zoo::network::Hypernetwork;

const DEFAULTS: &str = r#"{"num_tasks": 8, "hyper_hidden": 128, "hyper_depth": 2, "modulate_affine": true}"#;

pub static HYPER: Definition =
    Definition { configure, ..Definition::new("agron_hyper", DEFAULTS, |builder, _| builder.add_attention_block()) };

struct TaskMlp {
    hidden_layers: Vec<LinearId>,
    output: LinearId,
}

fn configure(builder: &mut Builder) -> Result<()> {
    builder.read_shared_norm()?;
    let (size, depth) = (builder.read_row_size("hyper_hidden", None)?, builder.read_factor("hyper_depth")?);
    let shape = [builder.read_factor("num_tasks")?, size];
    let tasks = builder.add_tensor("task_embeddings.weight", &shape, Initialization::Standard);
    let hidden_layers = (0..(depth - 1).max(1))
        .map(|index| {
            builder.add_special_linear(&[(&format!("hypernet.{index}.0"), size)], size, true, Default::default())
        })
        .collect();
    let outputs = [("hyper_out", 2 * builder.config.layer_count * builder.config.hidden_size)];
    let output = builder.add_special_linear(&outputs, size, true, [Initialization::Constant(0.0); 2]);
    let has_shift = builder.fields.get_flag("modulate_affine", true)?;
    builder.add_hypernetwork(Hypernetwork { tasks, branch: Box::new(TaskMlp { hidden_layers, output }), has_shift });
    Ok(())
}

impl Branch for TaskMlp {
    fn forward(&self, pass: &Pass, mut input: Tensor) -> Result<(Tensor, Backward)> {
        let (mut saved, output) = (Vec::new(), self.output);
        for &layer in &self.hidden_layers {
            let (next_input, activation) = pass.apply_map(Silu, pass.project(layer, &input)?, None)?;
            saved.push((layer, std::mem::replace(&mut input, next_input), activation));
        }
        attach_backward(pass.project(output, &input)?, move |pass, gradient| {
            let gradient = pass.backpropagate_projection(output, input, &gradient)?;
            saved.into_iter().rev().try_fold(gradient, |gradient, (layer, input, activation)| {
                pass.backpropagate_projection(layer, input, &activation.backpropagate(pass, &gradient)?)
            })
        })
    }
}
