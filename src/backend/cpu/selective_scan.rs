//! Mamba's selective scan. The backward pass keeps a state for each chunk of tokens, and recomputes the others.

use anyhow::Result;

use super::lanes::{LANE_COUNT, Lanes};
use super::matrix::{Matrix, MatrixMut, split_range};
use super::memory::Access;
use super::tiling::{Tile, Tiling};
use super::vector::{add_scaled, vectorize};
use crate::backend::operations::{SelectiveScan, SelectiveScanGradient, SelectiveScanTensors};

/// With 16 states, a chunk's states and decays stay in L1.
const CHUNK_LENGTH: usize = 8;

/// `SelectiveScan`'s inputs as slices.
struct Inputs<'a> {
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    time_steps: Matrix<'a>,
    time_step_bias: &'a [f32],
    log_rates: &'a [f32],
    skip: &'a [f32],
}

/// One tile's inputs.
struct Channels<'a> {
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Vec<Lanes>,
    /// With the bias.
    step_logits: Vec<Lanes>,
    steps: Vec<Lanes>,
    /// Negative.
    rates: Vec<Lanes>,
    skip: Lanes,
}

impl<'a> Inputs<'a> {
    fn read(access: &'a Access, tensors: SelectiveScanTensors) -> Result<Self> {
        Ok(Self {
            queries: access.read_matrix(tensors.queries)?,
            keys: access.read_matrix(tensors.keys)?,
            values: access.read_matrix(tensors.values)?,
            time_steps: access.read_matrix(tensors.time_steps)?,
            time_step_bias: access.read_floats(tensors.time_step_bias)?,
            log_rates: access.read_floats(tensors.log_rates)?,
            skip: access.read_floats(tensors.skip)?,
        })
    }

    fn load_channels(&self, tile: &Tile) -> Channels<'a> {
        let (mut step_logits, bias) = (tile.load_rows(self.time_steps), tile.load_vector(self.time_step_bias));
        let (mut steps, mut rates) = (step_logits.clone(), tile.load_columns(self.log_rates, self.keys.shape().1));
        vectorize!({
            for (logit, step) in step_logits.iter_mut().zip(&mut steps) {
                *logit += bias;
                *step = logit.softplus();
            }
            for rate in &mut rates {
                *rate = -rate.exp();
            }
        });
        let [queries, keys] = [self.queries, self.keys].map(|matrix| matrix.slice_rows(tile.rows.clone()));
        let (values, skip) = (tile.load_rows(self.values), tile.load_vector(self.skip));
        Channels { queries, keys, values, step_logits, steps, rates, skip }
    }
}

impl Channels<'_> {
    /// Advances `states` by the token at `row`, stores its `decays`, and returns its output.
    #[inline(always)]
    fn advance(&self, states: &mut [Lanes], decays: &mut [Lanes], row: usize) -> Lanes {
        let (step, value) = (self.steps[row], self.values[row]);
        for (decay, &rate) in decays.iter_mut().zip(&self.rates) {
            *decay = (step * rate).exp();
        }
        let (update, mut output) = (step * value, self.skip * value);
        let vectors = self.keys.row(row).iter().zip(self.queries.row(row));
        for ((state, &decay), (&key, &query)) in states.iter_mut().zip(&*decays).zip(vectors) {
            *state = decay * *state + update * key;
            output += *state * query;
        }
        output
    }

    /// Returns the gradients of `log_rates`, `time_step_bias` and `skip`, and each token's of the queries and keys.
    #[inline(always)]
    fn backpropagate(
        &self,
        (mut value_gradients, mut step_gradients): (MatrixMut, MatrixMut),
        output_gradients: &[Lanes],
    ) -> (Vec<Lanes>, Vec<f32>) {
        let (length, size) = (self.values.len(), self.rates.len());
        let create_states = |count: usize| vec![Lanes::ZERO; count * size];
        let (mut states, mut decays) = (create_states(CHUNK_LENGTH + 1), create_states(CHUNK_LENGTH));
        let (chunks, mut checkpoints): (Vec<_>, _) = (split_range(length, CHUNK_LENGTH).collect(), create_states(1));
        for rows in &chunks[..chunks.len() - 1] {
            for row in rows.clone() {
                self.advance(&mut states[..size], &mut decays, row);
            }
            checkpoints.extend_from_slice(&states[..size]);
        }
        let (mut state_gradients, mut sums) = (create_states(1), create_states(1));
        let (mut vector_gradients, mut bias_sum, mut skip_sum) =
            (vec![0.0; length * 2 * size], Lanes::ZERO, Lanes::ZERO);
        for (rows, checkpoint) in chunks.into_iter().zip(checkpoints.chunks(size)).rev() {
            states[..size].copy_from_slice(checkpoint);
            for (offset, row) in (0..).step_by(size).zip(rows.clone()) {
                states.copy_within(offset..offset + size, offset + size);
                self.advance(&mut states[offset + size..], &mut decays[offset..], row);
            }
            for row in rows.clone().rev() {
                let (step, value, gradient) = (self.steps[row], self.values[row], output_gradients[row]);
                let (offset, keys, queries) = ((row - rows.start) * size, self.keys.row(row), self.queries.row(row));
                let (query_gradients, key_gradients) = vector_gradients[row * 2 * size..].split_at_mut(size);
                let (mut update_gradient, mut step_gradient) = (Lanes::ZERO, Lanes::ZERO);
                for index in 0..size {
                    let state_gradient = state_gradients[index] + gradient * queries[index];
                    query_gradients[index] = (gradient * states[offset + size + index]).sum();
                    key_gradients[index] = (state_gradient * (step * value)).sum();
                    update_gradient += state_gradient * keys[index];
                    state_gradients[index] = state_gradient * decays[offset + index];
                    let term = state_gradients[index] * states[offset + index] * self.rates[index];
                    step_gradient += term;
                    sums[index] += term * step;
                }
                (update_gradient * step + gradient * self.skip).store(value_gradients.row(row));
                let logit_gradient = (step_gradient + update_gradient * value) * self.step_logits[row].sigmoid();
                logit_gradient.store(step_gradients.row(row));
                bias_sum += logit_gradient;
                skip_sum += gradient * value;
            }
        }
        sums.extend([bias_sum, skip_sum]);
        (sums, vector_gradients)
    }
}

pub fn apply_selective_scan(access: &Access, arguments: &SelectiveScan) -> Result<()> {
    let &SelectiveScan { output, state, inputs, sequences } = arguments;
    let (inputs, tiling) =
        (Inputs::read(access, inputs)?, Tiling::for_channels(access, sequences, output.column_count()));
    let states = tiling.split_state(state, arguments.get_sizes().get_state_shape());
    tiling.run(tiling.split_output(output)?.zip(states), |tile, (mut output, mut state)| {
        let (channels, mut states) = (inputs.load_channels(tile), state.load());
        let mut decays = states.clone();
        vectorize!({
            for row in 0..tile.rows.len() {
                channels.advance(&mut states, &mut decays, row).store(output.row(row));
            }
        });
        state.store(&states);
    });
    Ok(())
}

pub fn backpropagate_selective_scan(access: &Access, arguments: &SelectiveScanGradient) -> Result<()> {
    let &SelectiveScanGradient { gradients, output_gradient, ref forward, .. } = arguments;
    let (size, channel_count) = forward.get_sizes().get_state_shape();
    let tiling = Tiling::for_channels(access, forward.sequences, channel_count);
    let (inputs, output_gradient) = (Inputs::read(access, forward.inputs)?, access.read_matrix(output_gradient)?);
    let items = tiling.split_output(gradients.values)?.zip(tiling.split_output(gradients.time_steps)?);
    let results = tiling.run(items, |tile, targets| {
        let (channels, output_gradients) = (inputs.load_channels(tile), tile.load_rows(output_gradient));
        vectorize!(channels.backpropagate(targets, &output_gradients))
    });
    let (sums, mut vector_gradients): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    tiling.accumulate(gradients.log_rates, &sums, 0..size);
    tiling.accumulate(gradients.time_step_bias, &sums, size..size + 1);
    tiling.accumulate(gradients.skip, &sums, size + 1..size + 2);
    let (mut query_gradients, mut key_gradients) =
        (access.write_matrix(gradients.queries)?, access.write_matrix(gradients.keys)?);
    let parts = vector_gradients.chunks_mut(channel_count.div_ceil(LANE_COUNT));
    for (rows, parts) in forward.sequences.get_row_ranges().zip(parts) {
        let (total, others) = parts.split_first_mut().expect("a chunk is not empty");
        others.iter().for_each(|part| add_scaled(total, part, 1.0));
        for (row, gradients) in rows.zip(total.chunks(2 * size)) {
            query_gradients.row(row).copy_from_slice(&gradients[..size]);
            key_gradients.row(row).copy_from_slice(&gradients[size..]);
        }
    }
    Ok(())
}
