//! The recurrent part of a GRU, an LSTM or an xLSTM.

use anyhow::Result;

use crate::backend::DType::F32;
use crate::backend::Tensor;
use crate::backend::operations::{Recurrence, RecurrenceGradient, RecurrenceLayout, ScanSizes};
use crate::model::zoo::builder::Builder;
use crate::model::zoo::pass::{Pass, StateId, TensorId};

#[derive(Clone, Copy)]
pub struct RecurrentCell {
    layout: RecurrenceLayout,
    weight: TensorId,
    bias: Option<TensorId>,
    state: StateId,
}

pub struct SavedCell {
    cell: RecurrentCell,
    output: Tensor,
    activations: Option<Tensor>,
}

impl RecurrentCell {
    pub fn new(builder: &mut Builder, layout: RecurrenceLayout, weight: TensorId, bias: Option<TensorId>) -> Self {
        Self { layout, weight, bias, state: builder.add_state(ScanSizes::Recurrence(layout)) }
    }

    /// Takes the input projections of the gates. The output may not be overwritten before the backward pass.
    pub fn forward(self, pass: &Pass, gates: &Tensor) -> Result<(Tensor, SavedCell)> {
        let allocate = || pass.device.allocate_scratch(F32, gates.row_count(), self.layout.activation_size());
        let (output, activations) =
            (pass.allocate_rows(self.layout.hidden_size())?, pass.is_training().then(allocate).transpose()?);
        let saved = SavedCell { cell: self, output: output.clone(), activations };
        let arguments = saved.create_arguments(pass, gates);
        pass.run_with_state(self.state, |state| pass.device.apply_recurrence(&Recurrence { state, ..arguments }))?;
        Ok((output, saved))
    }
}

impl SavedCell {
    fn create_arguments<'a>(&'a self, pass: &'a Pass, input: &'a Tensor) -> Recurrence<'a> {
        Recurrence {
            output: &self.output,
            activations: self.activations.as_ref(),
            state: None,
            input,
            weight: pass.get_tensor(self.cell.weight),
            bias: self.cell.bias.map(|id| pass.get_tensor(id)),
            layout: self.cell.layout,
            sequences: pass.get_sequences(),
        }
    }

    /// Returns the gradient of the gates' input projections.
    pub fn backpropagate(self, pass: &Pass, gradient: &Tensor) -> Result<Tensor> {
        let RecurrentCell { layout, weight, bias, .. } = self.cell;
        let gate_gradient = pass.allocate_rows(layout.gate_size())?;
        let arguments = RecurrenceGradient {
            input_gradient: &gate_gradient,
            product_gradient: &pass.allocate_like(&gate_gradient)?,
            previous_output: &pass.allocate_like(&self.output)?,
            output_gradient: gradient,
            forward: self.create_arguments(pass, &gate_gradient),
        };
        pass.device.backpropagate_recurrence(&arguments)?;
        let (weight_gradient, bias_gradient) = (pass.get_gradient(weight), bias.map(|id| pass.get_gradient(id)));
        arguments.accumulate_parameter_gradients(pass.device, weight_gradient, bias_gradient)?;
        Ok(gate_gradient)
    }
}
