//! RWKV-4's per-channel scan.

use anyhow::Result;

use super::lanes::Lanes;
use super::memory::Access;
use super::tiling::Tiling;
use super::vector::vectorize;
use crate::backend::operations::{ChannelScan, ChannelScanGradient};

/// Two sums of terms with the same exponential weights, divided by `exp(exponent)` so that neither overflows.
#[derive(Clone, Copy)]
struct ScaledSums {
    sums: [Lanes; 2],
    exponent: Lanes,
}

impl ScaledSums {
    #[inline(always)]
    fn new(sums: [Lanes; 2], exponent: Lanes) -> Self {
        Self { sums, exponent: exponent.mask_empty(sums[1]) }
    }

    /// Returns `exp(-rate) * self + exp(exponent) * terms`, and the factors that it gave the sums and the terms.
    #[inline(always)]
    fn add(self, rate: Lanes, exponent: Lanes, terms: [Lanes; 2]) -> (Self, [Lanes; 2]) {
        let max = (self.exponent - rate).max(exponent);
        // In this order, the factor makes up for the rounding of `max`.
        let [old, new] = [(self.exponent - max - rate).exp(), (exponent - max).exp()];
        let sums = [old * self.sums[0] + new * terms[0], old * self.sums[1] + new * terms[1]];
        (Self { sums, exponent: max }, [old, new])
    }
}

pub fn apply_channel_scan(access: &Access, arguments: &ChannelScan) -> Result<()> {
    let &ChannelScan { output, state, inputs, sequences } = arguments;
    let (keys, values) = (access.read_matrix(inputs.keys)?, access.read_matrix(inputs.values)?);
    let (log_rates, bonus) = (access.read_floats(inputs.log_rates)?, access.read_floats(inputs.bonus)?);
    let tiling = Tiling::for_channels(access, sequences, output.column_count());
    let states = tiling.split_state(state, arguments.get_sizes().get_state_shape());
    tiling.run(tiling.split_output(output)?.zip(states), |tile, (mut output, mut state)| {
        let (keys, values, initial) = (tile.load_rows(keys), tile.load_rows(values), state.load());
        vectorize!({
            let (rate, bonus) = (tile.load_vector(log_rates).exp(), tile.load_vector(bonus));
            let mut past = ScaledSums::new([initial[0], initial[1]], initial[2]);
            for (row, (&key, &value)) in keys.iter().zip(&values).enumerate() {
                let [numerator, denominator] = past.add(Lanes::ZERO, key + bonus, [value, Lanes::ONE]).0.sums;
                (numerator / denominator).store(output.row(row));
                past = past.add(rate, key, [value, Lanes::ONE]).0;
            }
            state.store(&[past.sums[0], past.sums[1], past.exponent]);
        });
    });
    Ok(())
}

/// A forward sweep gives the outputs and the gradient of the rate, and a reverse one the other gradients.
pub fn backpropagate_channel_scan(access: &Access, arguments: &ChannelScanGradient) -> Result<()> {
    let &ChannelScanGradient { gradients, output_gradient, forward: ChannelScan { inputs, sequences, .. }, .. } =
        arguments;
    let (keys, values) = (access.read_matrix(inputs.keys)?, access.read_matrix(inputs.values)?);
    let (log_rates, bonus) = (access.read_floats(inputs.log_rates)?, access.read_floats(inputs.bonus)?);
    let tiling = Tiling::for_channels(access, sequences, output_gradient.column_count());
    let output_gradient = access.read_matrix(output_gradient)?;
    let items = tiling.split_output(gradients.keys)?.zip(tiling.split_output(gradients.values)?);
    let sums = tiling.run(items, |tile, (mut key_gradients, mut value_gradients)| {
        let [keys, values, gradients] = [keys, values, output_gradient].map(|matrix| tile.load_rows(matrix));
        vectorize!({
            let (rate, bonus) = (tile.load_vector(log_rates).exp(), tile.load_vector(bonus));
            let empty = ScaledSums::new([Lanes::ZERO; 2], Lanes::ZERO);
            // `slopes` are the derivatives of the sums of `past` by the rate, at the same scale.
            let (mut past, mut slopes, mut rate_gradient) = (empty, [Lanes::ZERO; 2], Lanes::ZERO);
            let mut outputs = Vec::with_capacity(keys.len());
            for ((&key, &value), &gradient) in keys.iter().zip(&values).zip(&gradients) {
                let (total, [factor, _]) = past.add(Lanes::ZERO, key + bonus, [value, Lanes::ONE]);
                let output = total.sums[0] / total.sums[1];
                outputs.push((output, total.exponent + total.sums[1].ln()));
                rate_gradient += gradient * factor * (slopes[0] - output * slopes[1]) / total.sums[1];
                let (next, [factor, _]) = past.add(rate, key, [value, Lanes::ONE]);
                slopes = [factor * (slopes[0] - past.sums[0]), factor * (slopes[1] - past.sums[1])];
                past = next;
            }
            let (mut future, mut bonus_gradient) = (empty, Lanes::ZERO);
            for (row, &(output, log_denominator)) in outputs.iter().enumerate().rev() {
                let (key, value, gradient) = (keys[row], values[row], gradients[row]);
                let own_gradient = gradient * (key + bonus - log_denominator).exp();
                let (factor, own_key_gradient) = ((key + future.exponent).exp(), own_gradient * (value - output));
                bonus_gradient += own_key_gradient;
                (own_gradient + factor * future.sums[0]).store(value_gradients.row(row));
                (own_key_gradient + factor * (value * future.sums[0] - future.sums[1])).store(key_gradients.row(row));
                future = future.add(rate, -log_denominator, [gradient, gradient * output]).0;
            }
            [rate_gradient * rate, bonus_gradient]
        })
    });
    tiling.accumulate(gradients.log_rates, &sums, 0..1);
    tiling.accumulate(gradients.bonus, &sums, 1..2);
    Ok(())
}
