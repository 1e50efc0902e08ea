//! Routing of tokens to experts, and the router's loss and gradient.

use anyhow::Result;

use super::memory::Access;
use super::parallel::run_rows;
use super::rows::accumulate_rows;
use super::vector::{add_scaled, compute_dot, exponentiate, scale_values};
use crate::backend::operations::{CombineExperts, DispatchTokens, RouteTokens, RouterGradient, RouterLoss, Routing};

/// Turns one token's logits into probabilities, and selects its experts.
pub fn route_row(probabilities: &mut [f32], expert_ids: &mut [u32], weights: &mut [f32], is_normalized: bool) {
    let (_, sum) = exponentiate(probabilities, 1.0);
    probabilities.iter_mut().for_each(|probability| *probability /= sum);
    for rank in 0..expert_ids.len() {
        let candidates = (0..probabilities.len()).filter(|&expert| !expert_ids[..rank].contains(&(expert as u32)));
        let best =
            candidates.reduce(|best, expert| if probabilities[expert] > probabilities[best] { expert } else { best });
        let best = best.expect("top_k exceeds expert_count");
        (expert_ids[rank], weights[rank]) = (best as u32, probabilities[best]);
    }
    if is_normalized {
        let sum: f32 = weights.iter().sum();
        weights.iter_mut().for_each(|weight| *weight /= sum);
    }
}

/// A counting sort of the (token, rank) pairs by expert.
pub fn assign_slots(slots: &mut [u32], expert_offsets: &mut [u32], expert_ids: &[u32]) {
    expert_offsets.fill(0);
    for &expert in expert_ids {
        expert_offsets[expert as usize + 1] += 1;
    }
    for expert in 1..expert_offsets.len() {
        expert_offsets[expert] += expert_offsets[expert - 1];
    }
    let mut next_slots = expert_offsets.to_vec();
    for (slot, &expert) in slots.iter_mut().zip(expert_ids) {
        *slot = next_slots[expert as usize];
        next_slots[expert as usize] += 1;
    }
}

pub fn route_tokens(access: &Access, arguments: &RouteTokens) -> Result<()> {
    let routing = arguments.routing;
    let (expert_count, top_k, is_normalized) = (routing.expert_count(), routing.top_k(), routing.is_normalized);
    let (probabilities, weights) = (access.write(&routing.probabilities), access.write(&routing.weights));
    let (expert_ids, expert_offsets) = (access.write(&routing.expert_ids), access.write(&routing.expert_offsets));
    let rows = probabilities.chunks_mut(expert_count).zip(expert_ids.chunks_mut(top_k)).zip(weights.chunks_mut(top_k));
    run_rows(rows, expert_count * top_k, |((probabilities, expert_ids), weights)| {
        route_row(probabilities, expert_ids, weights, is_normalized);
    });
    assign_slots(access.write(&routing.slots), expert_offsets, expert_ids);
    if let Some(statistics) = arguments.statistics {
        let statistics = access.write(statistics);
        let (counts, probability_sums) = statistics.split_at_mut(expert_count);
        for (count, [start, end]) in counts.iter_mut().zip(expert_offsets.array_windows()) {
            *count = (end - start) as f32;
        }
        probability_sums.fill(0.0);
        accumulate_rows(probability_sums, probabilities);
        statistics.iter_mut().for_each(|sum| *sum /= routing.token_count() as f32);
    }
    Ok(())
}

/// Each token's slots, with their weights if these apply. Rows have `row_size` elements.
pub struct Assignment<'a> {
    pub slots: &'a [u32],
    pub weights: Option<&'a [f32]>,
    pub top_k: usize,
    pub row_size: usize,
}

impl<'a> Assignment<'a> {
    fn read(access: &'a Access, routing: &Routing, is_weighted: bool, row_size: usize) -> Self {
        let weights = is_weighted.then(|| access.read(&routing.weights));
        Self { slots: access.read(&routing.slots), weights, top_k: routing.top_k(), row_size }
    }

    pub fn dispatch_rows(&self, slot_rows: &mut [f32], token_rows: &[f32]) {
        for (index, &slot) in self.slots.iter().enumerate() {
            let row = &mut slot_rows[slot as usize * self.row_size..][..self.row_size];
            row.copy_from_slice(&token_rows[index / self.top_k * self.row_size..][..self.row_size]);
            if let Some(weights) = self.weights {
                scale_values(row, weights[index]);
            }
        }
    }

    pub fn combine_rows(&self, token_rows: &mut [f32], slot_rows: &[f32]) {
        run_rows(token_rows.chunks_mut(self.row_size).enumerate(), self.row_size, |(token, row)| {
            row.fill(0.0);
            for index in token * self.top_k..(token + 1) * self.top_k {
                let slot_row = &slot_rows[self.slots[index] as usize * self.row_size..][..self.row_size];
                add_scaled(row, slot_row, self.weights.map_or(1.0, |weights| weights[index]));
            }
        });
    }
}

pub fn dispatch_tokens(access: &Access, arguments: &DispatchTokens) -> Result<()> {
    let &DispatchTokens { slot_rows, token_rows, routing, is_weighted } = arguments;
    let assignment = Assignment::read(access, routing, is_weighted, slot_rows.column_count());
    assignment.dispatch_rows(access.write_floats(slot_rows)?, access.read_floats(token_rows)?);
    Ok(())
}

pub fn combine_experts(access: &Access, arguments: &CombineExperts) -> Result<()> {
    let &CombineExperts { token_rows, slot_rows, routing, is_weighted } = arguments;
    let assignment = Assignment::read(access, routing, is_weighted, slot_rows.column_count());
    assignment.combine_rows(access.write_floats(token_rows)?, access.read_floats(slot_rows)?);
    Ok(())
}

pub fn compute_router_loss(access: &Access, arguments: &RouterLoss) -> Result<()> {
    let &RouterLoss { loss, probability_gradients, statistics, scale, is_pooled } = arguments;
    let (layer_count, expert_count) = (statistics.row_count(), probability_gradients.column_count());
    let statistics = access.read::<f32>(statistics);
    let mut pooled = vec![0.0; 2 * expert_count];
    accumulate_rows(&mut pooled, statistics);
    scale_values(&mut pooled, (layer_count as f32).powi(-2));
    // The loss is linear in the probabilities, so it is their dot product with its gradient.
    let mut sum = 0.0;
    let gradients = access.write::<f32>(probability_gradients).chunks_mut(expert_count);
    for (gradient, layer_statistics) in gradients.zip(statistics.chunks(2 * expert_count)) {
        let (fractions, probabilities) = layer_statistics.split_at(expert_count);
        gradient.copy_from_slice(if is_pooled { &pooled[..expert_count] } else { fractions });
        scale_values(gradient, scale);
        sum += compute_dot(gradient, probabilities);
    }
    access.write(loss)[0] = sum;
    Ok(())
}

pub fn backpropagate_router(access: &Access, arguments: &RouterGradient) -> Result<()> {
    let routing = arguments.routing;
    let (expert_count, top_k, is_normalized) = (routing.expert_count(), routing.top_k(), routing.is_normalized);
    let (output_gradient, expert_outputs) =
        (access.read_matrix(arguments.output_gradient)?, access.read_matrix(arguments.expert_outputs)?);
    let (probabilities, weights) = (access.read_matrix(&routing.probabilities)?, access.read_matrix(&routing.weights)?);
    let (expert_ids, slots) = (access.read::<u32>(&routing.expert_ids), access.read::<u32>(&routing.slots));
    let mut balance_gradient = access.read::<f32>(arguments.probability_gradient).to_vec();
    scale_values(&mut balance_gradient, (routing.token_count() as f32).recip());
    let rows = access.write_floats(arguments.logit_gradient)?.chunks_mut(expert_count);
    let rows = rows.zip(expert_ids.chunks(top_k).zip(slots.chunks(top_k))).enumerate();
    run_rows(rows, top_k * output_gradient.shape().1, |(token, (gradient, (expert_ids, slots)))| {
        let (probabilities, weights) = (probabilities.row(token), weights.row(token));
        let weight_gradients: Vec<f32> = slots
            .iter()
            .map(|&slot| compute_dot(output_gradient.row(token), expert_outputs.row(slot as usize)))
            .collect();
        // Normalized weights are a softmax over the selected logits alone; otherwise over all of them.
        let weight_dot = compute_dot(&weight_gradients, weights);
        let balance_dot = compute_dot(&balance_gradient, probabilities);
        let shared_dot = if is_normalized { balance_dot } else { balance_dot + weight_dot };
        for ((gradient, probability), balance_gradient) in gradient.iter_mut().zip(probabilities).zip(&balance_gradient)
        {
            *gradient = probability * (balance_gradient - shared_dot);
        }
        for ((&expert, weight), weight_gradient) in expert_ids.iter().zip(weights).zip(weight_gradients) {
            gradient[expert as usize] += weight * (weight_gradient - if is_normalized { weight_dot } else { 0.0 });
        }
        // The gradients sum to 0. That gives the top expert's without the cancellation of a probability near 1.
        let top_expert = expert_ids[0] as usize;
        gradient[top_expert] = 0.0;
        gradient[top_expert] = -gradient.iter().sum::<f32>();
    });
    Ok(())
}
