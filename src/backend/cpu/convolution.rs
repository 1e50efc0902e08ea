//! The causal depthwise convolution and the token shift.

use anyhow::Result;

use super::lanes::Lanes;
use super::matrix::Matrix;
use super::memory::Access;
use super::tiling::{Tile, TileState, Tiling, store_rows};
use super::vector::vectorize;
use crate::backend::operations::{Convolution, ConvolutionGradient, TokenShift, TokenShiftGradient};

/// Returns the tile's inputs after the earlier ones that `state` holds, and stores the last of them there.
fn load_history(tile: &Tile, input: Matrix, mut state: TileState) -> Vec<Lanes> {
    let mut inputs = state.load();
    inputs.extend(tile.load_rows(input));
    state.store(&inputs[tile.rows.len()..]);
    inputs
}

#[inline(always)]
fn convolve(bias: Lanes, weights: &[Lanes], inputs: &[Lanes]) -> Lanes {
    let mut sum = bias;
    for (&weight, &input) in weights.iter().zip(inputs) {
        sum += weight * input;
    }
    sum
}

/// `Convolution`'s inputs as slices.
struct Inputs<'a> {
    input: Matrix<'a>,
    weight: &'a [f32],
    bias: Option<&'a [f32]>,
    kernel_size: usize,
}

impl<'a> Inputs<'a> {
    fn read(access: &'a Access, convolution: &Convolution) -> Result<Self> {
        Ok(Self {
            input: access.read_matrix(convolution.inputs.input)?,
            weight: access.read_floats(convolution.inputs.weight)?,
            bias: convolution.inputs.bias.map(|bias| access.read_floats(bias)).transpose()?,
            kernel_size: convolution.get_kernel_size(),
        })
    }

    fn load_parameters(&self, tile: &Tile) -> (Vec<Lanes>, Lanes) {
        (tile.load_columns(self.weight, self.kernel_size), self.bias.map_or(Lanes::ZERO, |bias| tile.load_vector(bias)))
    }
}

pub fn apply_convolution(access: &Access, arguments: &Convolution) -> Result<()> {
    let &Convolution { output, state, has_silu, sequences, .. } = arguments;
    let (inputs, shape) = (Inputs::read(access, arguments)?, arguments.get_sizes().get_state_shape());
    let tiling = Tiling::for_channels(access, sequences, output.column_count());
    tiling.run(tiling.split_output(output)?.zip(tiling.split_state(state, shape)), |tile, (mut output, state)| {
        let ((weights, bias), history) = (inputs.load_parameters(tile), load_history(tile, inputs.input, state));
        vectorize!({
            for (row, window) in history[1..].windows(weights.len()).enumerate() {
                let sum = convolve(bias, &weights, window);
                if has_silu { sum * sum.sigmoid() } else { sum }.store(output.row(row));
            }
        });
    });
    Ok(())
}

pub fn backpropagate_convolution(access: &Access, arguments: &ConvolutionGradient) -> Result<()> {
    let &ConvolutionGradient { gradients, output_gradient, ref forward, .. } = arguments;
    let (inputs, has_silu) = (Inputs::read(access, forward)?, forward.has_silu);
    let shape @ (kernel_size, channel_count) = forward.get_sizes().get_state_shape();
    let tiling = Tiling::for_channels(access, forward.sequences, channel_count);
    let output_gradient = access.read_matrix(output_gradient)?;
    let items = tiling.split_output(gradients.input)?.zip(tiling.split_state(None, shape));
    let sums = tiling.run(items, |tile, (mut input_gradient, state)| {
        let ((mut weights, bias), history) = (inputs.load_parameters(tile), load_history(tile, inputs.input, state));
        let (mut gradients, mut sums) = (tile.load_rows(output_gradient), vec![Lanes::ZERO; kernel_size + 1]);
        vectorize!({
            for (gradient, window) in gradients.iter_mut().zip(history[1..].windows(kernel_size)) {
                if has_silu {
                    let sum = convolve(bias, &weights, window);
                    let sigmoid = sum.sigmoid();
                    *gradient = *gradient * (sigmoid + sum * sigmoid * (Lanes::ONE - sigmoid));
                }
                for (sum, &input) in sums.iter_mut().zip(window) {
                    *sum += *gradient * input;
                }
                sums[kernel_size] += *gradient;
            }
            weights.reverse();
            for row in 0..gradients.len() {
                convolve(Lanes::ZERO, &weights, &gradients[row..]).store(input_gradient.row(row));
            }
        });
        sums
    });
    tiling.accumulate(gradients.weight, &sums, 0..kernel_size);
    gradients.bias.inspect(|gradient| tiling.accumulate(gradient, &sums, kernel_size..kernel_size + 1));
    Ok(())
}

pub fn apply_token_shift(access: &Access, arguments: &TokenShift) -> Result<()> {
    let &TokenShift { output, state, inputs, sequences } = arguments;
    let shape @ (_, channel_count) = arguments.get_sizes().get_state_shape();
    let tiling = Tiling::for_channels(access, sequences, channel_count);
    let (input, mixes) = (access.read_matrix(inputs.input)?, access.read_floats(inputs.mixes)?);
    let blocks = access.write_matrix(output)?.split_columns(channel_count);
    let mut blocks: Vec<_> = blocks.map(|(_, block)| tiling.split_matrix(block)).collect();
    let outputs = std::iter::from_fn(|| blocks.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>());
    tiling.run(outputs.zip(tiling.split_state(state, shape)), |tile, (outputs, state)| {
        let history = load_history(tile, input, state);
        for (mut output, mix) in outputs.into_iter().zip(mixes.chunks(channel_count)) {
            let mix = tile.load_vector(mix);
            vectorize!({
                for (row, &[previous, current]) in history.array_windows().enumerate() {
                    (mix * current + (Lanes::ONE - mix) * previous).store(output.row(row));
                }
            });
        }
    });
    Ok(())
}

pub fn backpropagate_token_shift(access: &Access, arguments: &TokenShiftGradient) -> Result<()> {
    let &TokenShiftGradient { gradients, output_gradient, ref forward, .. } = arguments;
    let shape @ (_, channel_count) = forward.get_sizes().get_state_shape();
    let tiling = Tiling::for_channels(access, forward.sequences, channel_count);
    let (input, mixes) = (access.read_matrix(forward.inputs.input)?, access.read_floats(forward.inputs.mixes)?);
    let (output_gradient, mix_count) = (access.read_matrix(output_gradient)?, forward.get_mix_count());
    let get_columns = |index: usize| index * channel_count..(index + 1) * channel_count;
    let items = tiling.split_output(gradients.input)?.zip(tiling.split_state(None, shape));
    let sums = tiling.run(items, |tile, (input_gradient, state)| {
        let history = load_history(tile, input, state);
        let (mut history_gradients, mut sums) = (vec![Lanes::ZERO; history.len()], vec![Lanes::ZERO; mix_count]);
        for (index, sum) in sums.iter_mut().enumerate() {
            let mix = tile.load_vector(&mixes[get_columns(index)]);
            let gradients = tile.load_rows(output_gradient.slice_columns(get_columns(index)));
            vectorize!({
                for (row, &gradient) in gradients.iter().enumerate() {
                    *sum += gradient * (history[row + 1] - history[row]);
                    history_gradients[row] += gradient * (Lanes::ONE - mix);
                    history_gradients[row + 1] += gradient * mix;
                }
            });
        }
        store_rows(input_gradient, &history_gradients[1..]);
        sums
    });
    for index in 0..mix_count {
        let gradient = gradients.mixes.reshape(mix_count, channel_count).slice_rows(index..index + 1);
        tiling.accumulate(&gradient, &sums, index..index + 1);
    }
    Ok(())
}
