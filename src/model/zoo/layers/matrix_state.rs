//! The scan whose state is a matrix for each head.

use anyhow::Result;

use crate::backend::Tensor;
use crate::backend::operations::{
    MatrixScan, MatrixScanGradient, MatrixScanLayout, MatrixScanRule, MatrixScanTensors, ScanSizes,
};
use crate::model::initialization::Initialization;
use crate::model::zoo::builder::Builder;
use crate::model::zoo::pass::{Pass, StateId, TensorId, split_columns};

/// The scan's inputs that have a row for each token, or their gradients.
pub struct ScanRows {
    /// Queries, keys and values.
    pub qkv: [Tensor; 3],
    pub decay_logits: Option<Tensor>,
    pub update_logits: Option<Tensor>,
}

impl ScanRows {
    /// Returns the rows of a delta rule. `qk` holds the queries, then the keys.
    pub fn create_delta(qk: &Tensor, values: Tensor, update_logits: Tensor, decay_logits: Option<Tensor>) -> Self {
        let [queries, keys] = split_columns(qk, [qk.column_count() / 2; 2]);
        Self { qkv: [queries, keys, values], decay_logits, update_logits: Some(update_logits) }
    }
}

#[derive(Clone, Copy)]
pub struct MatrixState {
    pub layout: MatrixScanLayout,
    /// `dt_bias`, `A_log` and `D`, where the rule has them.
    parameters: [Option<TensorId>; 3],
    state: StateId,
}

impl MatrixState {
    pub fn new(builder: &mut Builder, layout: MatrixScanLayout) -> Self {
        let parameters = [
            (layout.rule.has_time_step(), "dt_bias", Initialization::TIME_STEP_BIAS),
            (layout.rule.has_time_step(), "A_log", Initialization::LOG_RATES),
            (layout.rule.has_skip(), "D", Initialization::Constant(1.0)),
        ];
        let parameters = parameters
            .map(|(is_used, name, rule)| is_used.then(|| builder.add_tensor(name, &[layout.head_count], rule)));
        Self { layout, parameters, state: builder.add_state(ScanSizes::Matrix(layout)) }
    }

    /// Returns a scan whose queries, keys and values all have these heads.
    pub fn create_square(builder: &mut Builder, rule: MatrixScanRule, (head_count, head_dim): (usize, usize)) -> Self {
        let (key_head_count, key_dim, value_dim) = (head_count, head_dim, head_dim);
        Self::new(builder, MatrixScanLayout { rule, head_count, key_head_count, key_dim, value_dim })
    }

    fn list_tensors<'a>(self, rows: &'a ScanRows, get: impl Fn(TensorId) -> &'a Tensor) -> MatrixScanTensors<'a> {
        let [time_step_bias, log_rates, skip] = self.parameters.map(|id| id.map(&get));
        let ([queries, keys, values], decay_logits, update_logits) =
            (&rows.qkv, rows.decay_logits.as_ref(), rows.update_logits.as_ref());
        MatrixScanTensors { queries, keys, values, decay_logits, update_logits, time_step_bias, log_rates, skip }
    }

    fn create_arguments<'a>(self, pass: &'a Pass, output: &'a Tensor, rows: &'a ScanRows) -> MatrixScan<'a> {
        let inputs = self.list_tensors(rows, |id| pass.get_tensor(id));
        MatrixScan { output, state: None, inputs, layout: self.layout, sequences: pass.get_sequences() }
    }

    pub fn forward(self, pass: &Pass, rows: &ScanRows) -> Result<Tensor> {
        let output = pass.allocate_rows(self.layout.value_size())?;
        let arguments = self.create_arguments(pass, &output, rows);
        pass.run_with_state(self.state, |state| pass.device.apply_matrix_scan(&MatrixScan { state, ..arguments }))?;
        Ok(output)
    }

    /// Overwrites `targets` with the gradients of `rows`.
    pub fn backward(self, pass: &Pass, targets: &ScanRows, rows: &ScanRows, gradient: &Tensor) -> Result<()> {
        pass.device.backpropagate_matrix_scan(&MatrixScanGradient {
            gradients: self.list_tensors(targets, |id| pass.get_gradient(id)),
            scratch: &pass.allocate_scan_scratch(self.state)?,
            output_gradient: gradient,
            forward: self.create_arguments(pass, gradient, rows),
        })
    }
}
