//! Cases for routing, dispatch and combine, and for the router's loss and gradient.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::DType::{F32, U32};
use crate::backend::operations::{CombineExperts, DispatchTokens, RouteTokens, RouterGradient, RouterLoss, Routing};

#[derive(Clone, Copy)]
struct Shape {
    token_count: usize,
    expert_count: usize,
    top_k: usize,
    is_normalized: bool,
}

pub(super) fn add_cases(table: &mut CaseTable) {
    let shapes = [
        (Check, 1, 3, 2, 8, false),
        (Check, 37, 3, 2, 40, true),
        (Check, 131, 4, 1, 768, true),
        (Check, 1100, 4, 1, 32, false),
        (Check, 300, 4, 2, 32, true),
        (Check, 9, 128, 8, 2048, true),
        (Check, 150, 128, 8, 16, false),
        (Check, 11, 256, 8, 1032, true),
        // Several tokens in each chunk of the counting sort.
        (Check, 8501, 5, 2, 8, false),
        (Benchmark, 922, 4, 1, 768, true),
        (Benchmark, 29504, 4, 1, 768, true),
        (Benchmark, 4096, 128, 8, 2048, true),
    ];
    for (purpose, token_count, expert_count, top_k, hidden_size, is_normalized) in shapes {
        let suffix = if is_normalized { "-normalized" } else { "" };
        let name = format!("moe/experts{expert_count}-top{top_k}-{token_count}x{hidden_size}{suffix}");
        let shape = Shape { token_count, expert_count, top_k, is_normalized };
        table.add(purpose, name, move |harness| {
            run_routed_operations(harness, &run_routing(harness, shape)?, hidden_size)
        });
    }
    for (layer_count, expert_count, is_pooled) in [(1, 3, false), (8, 4, false), (3, 4, true), (48, 128, true)] {
        let name =
            format!("router_loss/layers{layer_count}-experts{expert_count}{}", if is_pooled { "-pooled" } else { "" });
        table.add(Check, name, move |harness| run_router_loss(harness, layer_count, expert_count, is_pooled));
    }
}

fn run_routing(harness: &Harness, shape: Shape) -> Result<Routing> {
    let (device, Shape { token_count, expert_count, top_k, is_normalized }) = (harness.device, shape);
    // Multiples of 1/4 either tie exactly or differ by more than rounding. Expert 1 gets no token, and every
    // other token's logits overflow an exponential.
    let mut logits = harness.generate_values(token_count * expert_count, 12.0);
    for (token, row) in logits.chunks_mut(expert_count).enumerate() {
        row[1] = -40.0;
        row.iter_mut().for_each(|logit| *logit = logit.round() / 4.0 + (token % 2 * 100) as f32);
    }
    let routing = Routing {
        probabilities: harness.upload(F32, &logits, expert_count)?,
        expert_ids: device.allocate(U32, token_count, top_k)?,
        weights: device.allocate(F32, token_count, top_k)?,
        slots: device.allocate(U32, token_count, top_k)?,
        expert_offsets: device.allocate(U32, expert_count + 1, 1)?,
        is_normalized,
    };
    let statistics = device.allocate(F32, 1, 2 * expert_count)?;
    let Routing { probabilities, expert_ids, weights, slots, expert_offsets, .. } = &routing;
    let cost = Cost::count_bytes([probabilities, probabilities, expert_ids, weights, slots]);
    harness.run("route_tokens", cost, &|device| {
        device.route_tokens(&RouteTokens { routing: &routing, statistics: Some(&statistics) })
    })?;
    if harness.is_timed() {
        // Repeated calls took probabilities for logits, which sends every token to the same experts.
        device.upload(probabilities, &logits)?;
        device.route_tokens(&RouteTokens { routing: &routing, statistics: None })?;
    }
    let tolerance = Tolerance::for_sum(expert_count);
    harness.record("probabilities", probabilities, tolerance)?;
    harness.record("expert_ids", expert_ids, Tolerance::EXACT)?;
    harness.record("weights", weights, tolerance)?;
    harness.record("slots", slots, Tolerance::EXACT)?;
    harness.record("expert_offsets", expert_offsets, Tolerance::EXACT)?;
    harness.record("statistics", &statistics, Tolerance::for_sum(token_count.max(expert_count)))?;
    Ok(routing)
}

fn run_routed_operations(harness: &Harness, routing: &Routing, hidden_size: usize) -> Result<()> {
    let (device, token_count, expert_count) = (harness.device, routing.token_count(), routing.expert_count());
    let token_rows = &harness.create_operand(token_count, hidden_size)?;
    let slot_rows = &harness.create_operand(routing.slots.element_count(), hidden_size)?;
    let (cost, tolerance) = (Cost::count_bytes([token_rows, slot_rows]), Tolerance::for_sum(expert_count));
    for (is_weighted, dispatch_name, combine_name) in
        [(false, "dispatch", "combine"), (true, "weighted dispatch", "weighted combine")]
    {
        let output = &device.allocate_activation(slot_rows.row_count(), hidden_size)?;
        let arguments = DispatchTokens { slot_rows: output, token_rows, routing, is_weighted };
        harness.run(dispatch_name, cost, &|device| device.dispatch_tokens(&arguments))?;
        harness.record(dispatch_name, output, if is_weighted { tolerance } else { Tolerance::EXACT })?;

        let output = &device.allocate_activation(token_count, hidden_size)?;
        let arguments = CombineExperts { token_rows: output, slot_rows, routing, is_weighted };
        harness.run(combine_name, cost, &|device| device.combine_experts(&arguments))?;
        harness.record(combine_name, output, tolerance)?;
    }
    // Without the router loss, a normalized top-1 router's gradient must be exactly 0.
    for (name, amplitude) in [("router gradient", 4.0 * token_count as f32), ("router task gradient", 0.0)] {
        let arguments = RouterGradient {
            logit_gradient: &device.allocate_activation(token_count, expert_count)?,
            output_gradient: token_rows,
            expert_outputs: slot_rows,
            probability_gradient: &harness.create_random(F32, 1, expert_count, amplitude)?,
            routing,
        };
        harness.run(name, cost, &|device| device.backpropagate_router(&arguments))?;
        harness.record(name, arguments.logit_gradient, Tolerance::for_sum(hidden_size.max(expert_count)))?;
    }
    Ok(())
}

fn run_router_loss(harness: &Harness, layer_count: usize, expert_count: usize, is_pooled: bool) -> Result<()> {
    let statistics: Vec<f32> =
        harness.generate_values(layer_count * 2 * expert_count, 1.0).into_iter().map(f32::abs).collect();
    let arguments = RouterLoss {
        loss: &harness.device.allocate(F32, 1, 1)?,
        probability_gradients: &harness.device.allocate(F32, layer_count, expert_count)?,
        statistics: &harness.upload(F32, &statistics, 2 * expert_count)?,
        scale: 0.3,
        is_pooled,
    };
    let cost = Cost::count_bytes([arguments.statistics, arguments.probability_gradients]);
    harness.run("compute_router_loss", cost, &|device| device.compute_router_loss(&arguments))?;
    harness.record("loss", arguments.loss, Tolerance::for_sum(layer_count * expert_count))?;
    harness.record("probability_gradients", arguments.probability_gradients, Tolerance::for_sum(layer_count))
}
