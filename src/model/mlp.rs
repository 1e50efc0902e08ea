//! The gated MLP, dense or as a mixture of experts.

use anyhow::Result;

use super::linear;
use crate::backend::DType::{F32, U32};
use crate::backend::decode::{LayerWeights, Router};
use crate::backend::operations::{
    CombineExperts, DispatchTokens, GateKind, GatedActivation, GatedActivationGradient, Matmul, MatmulForm,
    RouteTokens, RouterGradient, Routing,
};
use crate::backend::{Device, Tensor};

pub struct MlpActivations {
    gated: GatedActivations,
    experts: Option<ExpertActivations>,
}

struct ExpertActivations {
    input: Tensor,
    routing: Routing,
    expert_outputs: Tensor,
}

struct GatedActivations {
    input: Tensor,
    gate_up: Tensor,
    product: Tensor,
    kind: GateKind,
}

/// A layer with experts writes its row of routing `statistics`, if there is one.
pub fn forward(
    device: &Device,
    layer: &LayerWeights,
    kind: GateKind,
    input: Tensor,
    statistics: Option<&Tensor>,
) -> Result<(Tensor, MlpActivations)> {
    let Some(router) = &layer.router else {
        let (output, gated) = forward_gated(device, layer, kind, input, None)?;
        return Ok((output, MlpActivations { gated, experts: None }));
    };
    let routing = route(device, router, &input, statistics)?;
    let slot_rows = device.allocate_activation(routing.slots.element_count(), input.column_count())?;
    let dispatch = DispatchTokens { slot_rows: &slot_rows, token_rows: &input, routing: &routing, is_weighted: false };
    device.dispatch_tokens(&dispatch)?;
    let (expert_outputs, gated) = forward_gated(device, layer, kind, slot_rows, Some(&routing))?;
    let output = device.allocate_activation(input.row_count(), input.column_count())?;
    let (token_rows, slot_rows) = (&output, &expert_outputs);
    device.combine_experts(&CombineExperts { token_rows, slot_rows, routing: &routing, is_weighted: true })?;
    Ok((output, MlpActivations { gated, experts: Some(ExpertActivations { input, routing, expert_outputs }) }))
}

/// Returns the gradient of the input. `probability_gradient` comes from the router loss, for a layer with experts.
pub fn backward(
    device: &Device,
    (layer, gradients): (&LayerWeights, &LayerWeights),
    MlpActivations { gated, experts }: MlpActivations,
    output_gradient: &Tensor,
    probability_gradient: Option<&Tensor>,
) -> Result<Tensor> {
    let Some(ExpertActivations { input, routing, expert_outputs }) = experts else {
        return backward_gated(device, (layer, gradients), gated, output_gradient, None);
    };
    let (Some(router), Some(router_gradients), Some(probability_gradient)) =
        (&layer.router, &gradients.router, probability_gradient)
    else {
        unreachable!("a layer with experts has a router and a router loss");
    };
    let routing = &routing;
    let logit_gradient = &device.allocate_activation(routing.token_count(), routing.expert_count())?;
    let slot_rows = &expert_outputs;
    device.backpropagate_router(&RouterGradient {
        logit_gradient,
        output_gradient,
        expert_outputs: slot_rows,
        probability_gradient,
        routing,
    })?;
    // The router is frozen with its experts.
    if layer.gate_up.adapters.is_none() {
        linear::multiply(device, &router_gradients.weight, (logit_gradient, &input), MatmulForm::WeightGradient, None)?;
    }

    // From here on, `expert_outputs` and `input` hold their own gradients.
    device.dispatch_tokens(&DispatchTokens { slot_rows, token_rows: output_gradient, routing, is_weighted: true })?;
    let slot_rows = &backward_gated(device, (layer, gradients), gated, slot_rows, Some(routing))?;
    device.combine_experts(&CombineExperts { token_rows: &input, slot_rows, routing, is_weighted: false })?;
    device.multiply_matrices(&Matmul {
        output: &input,
        left: logit_gradient,
        right: &router.weight,
        form: MatmulForm::InputGradient,
        accumulate: true,
    })?;
    Ok(input)
}

fn route(device: &Device, router: &Router, input: &Tensor, statistics: Option<&Tensor>) -> Result<Routing> {
    let (token_count, expert_count) = (input.row_count(), router.weight.row_count());
    let routing = Routing {
        probabilities: device.allocate_scratch(F32, token_count, expert_count)?,
        expert_ids: device.allocate_scratch(U32, token_count, router.top_k)?,
        weights: device.allocate_scratch(F32, token_count, router.top_k)?,
        slots: device.allocate_scratch(U32, token_count, router.top_k)?,
        expert_offsets: device.allocate_scratch(U32, expert_count + 1, 1)?,
        is_normalized: router.is_normalized,
    };
    linear::multiply(device, &routing.probabilities, (input, &router.weight), MatmulForm::Forward, None)?;
    device.route_tokens(&RouteTokens { routing: &routing, statistics })?;
    Ok(routing)
}

fn forward_gated(
    device: &Device,
    layer: &LayerWeights,
    kind: GateKind,
    input: Tensor,
    routing: Option<&Routing>,
) -> Result<(Tensor, GatedActivations)> {
    let gate_up = linear::forward(device, &layer.gate_up, &input, routing)?;
    let product = device.allocate_activation(gate_up.row_count(), gate_up.column_count() / 2)?;
    device.apply_gate(&GatedActivation { output: &product, gate_up: &gate_up, kind })?;
    let output = linear::forward(device, &layer.down, &product, routing)?;
    Ok((output, GatedActivations { input, gate_up, product, kind }))
}

fn backward_gated(
    device: &Device,
    (layer, gradients): (&LayerWeights, &LayerWeights),
    GatedActivations { input, gate_up, product, kind }: GatedActivations,
    output_gradient: &Tensor,
    routing: Option<&Routing>,
) -> Result<Tensor> {
    let product_gradient = linear::backward(device, (&layer.down, &gradients.down), product, output_gradient, routing)?;
    device.backpropagate_gate(&GatedActivationGradient {
        gate_up: &gate_up,
        output_gradient: &product_gradient,
        kind,
    })?;
    linear::backward(device, (&layer.gate_up, &gradients.gate_up), input, &gate_up, routing)
}
