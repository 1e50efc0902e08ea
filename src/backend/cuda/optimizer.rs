//! The gradient's squared norm and the parameter update.

use anyhow::{Result, ensure};

use super::launch::{Grid, define_params};
use super::rows::{PACKET_BYTE_COUNT, get_partial_sums};
use super::{CudaBackend, get_optional_address};
use crate::backend::operations::{SquaredNorm, UpdateParameters, UpdateRule};

/// Mirrors `OptimizerTiles`.
struct OptimizerTiles;

impl OptimizerTiles {
    const THREAD_COUNT: usize = 256;
    /// Elements of a block.
    const NORM_LENGTH: usize = Self::THREAD_COUNT * 16;
    const UPDATE_LENGTH: usize = Self::THREAD_COUNT * 8;
    /// As many partial sums as the second pass reads at once.
    const MAX_NORM_BLOCK_COUNT: usize = Self::NORM_LENGTH;
}

define_params! {
    struct SumParams: 24 { sums: u64, input: u64, length: u64 }
}

define_params! {
    struct UpdateParams: 136 {
        parameters: u64,
        operand_copy: u64,
        state: [u64; 4],
        gradient: u64,
        squared_norm: u64,
        used_row_bits: u64,
        length: u64,
        row_size: u64,
        max_norm: f32,
        coefficients: [f32; 11],
    }
}

fn create_grid(block_count: usize) -> Grid {
    Grid::new([block_count, 1, 1], OptimizerTiles::THREAD_COUNT)
}

pub fn compute_squared_norm(backend: &CudaBackend, &SquaredNorm { output, input }: &SquaredNorm) -> Result<()> {
    ensure!(input.address().is_multiple_of(PACKET_BYTE_COUNT as u64), "{input:?} is not aligned to 16 bytes");
    let length = input.column_count();
    let block_count = length.div_ceil(OptimizerTiles::NORM_LENGTH).min(OptimizerTiles::MAX_NORM_BLOCK_COUNT);
    let partial_sums = get_partial_sums(backend, output, block_count)?;
    let params = SumParams { sums: partial_sums, input: input.address(), length: length as u64 };
    backend.launcher.launch("optimizer", "sum_squares", create_grid(block_count), &params)?;
    let params = SumParams { sums: output.address(), input: partial_sums, length: block_count as u64 };
    backend.launcher.launch("optimizer", "sum_values", create_grid(1), &params)
}

/// Returns the rule's kernel, and the fields of its struct in optimizer.cu.
fn describe_rule(arguments: &UpdateParameters) -> (&'static str, Vec<f64>) {
    let (learning_rate, weight_decay) = (f64::from(arguments.learning_rate), f64::from(arguments.weight_decay));
    let step = f64::from(arguments.step);
    match arguments.rule {
        UpdateRule::AdamW { beta1, beta2, epsilon } => {
            let decay_factor = 1.0 - learning_rate * weight_decay;
            let step_size = learning_rate / (1.0 - beta1.powf(step));
            let correction = (1.0 - beta2.powf(step)).sqrt().recip();
            ("update_adamw", vec![decay_factor, step_size, 1.0 - beta1, beta2, 1.0 - beta2, correction, epsilon.into()])
        }
        UpdateRule::Sgd { momentum: 0.0, .. } => ("update_sgd", vec![learning_rate, weight_decay]),
        UpdateRule::Sgd { momentum, dampening, nesterov } => {
            let (momentum, dampening) = (f64::from(momentum), f64::from(dampening));
            let (decay, gain) = if arguments.step == 1 { (0.0, 1.0) } else { (momentum, 1.0 - dampening) };
            let (gradient_weight, state_weight) = if nesterov { (1.0, momentum) } else { (0.0, 1.0) };
            ("update_momentum_sgd", vec![learning_rate, weight_decay, decay, gain, gradient_weight, state_weight])
        }
    }
}

pub fn update_parameters(backend: &CudaBackend, arguments: &UpdateParameters) -> Result<()> {
    let length = arguments.parameters.column_count();
    let mut params = UpdateParams {
        parameters: arguments.parameters.address(),
        operand_copy: get_optional_address(arguments.operand_copy),
        gradient: arguments.gradient.address(),
        squared_norm: arguments.squared_norm.address(),
        length: length as u64,
        max_norm: arguments.max_norm,
        ..Default::default()
    };
    // SGD's state includes the weight decay, so it has no unused row.
    if let (Some(rows), UpdateRule::AdamW { .. }) = (arguments.used_rows, arguments.rule) {
        (params.used_row_bits, params.row_size) = (rows.bits.address(), rows.row_size as u64);
    }
    for (index, buffer) in arguments.state.iter().enumerate() {
        params.state[index] = buffer.address();
    }
    let (name, coefficients) = describe_rule(arguments);
    for (index, coefficient) in coefficients.into_iter().enumerate() {
        params.coefficients[index] = coefficient as f32;
    }
    backend.launcher.launch("optimizer", name, create_grid(length.div_ceil(OptimizerTiles::UPDATE_LENGTH)), &params)
}
