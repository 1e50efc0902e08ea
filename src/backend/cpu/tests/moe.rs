use super::dense::multiply_transposed;
use super::*;

const TOKEN_COUNT: usize = 3;
const EXPERT_COUNT: usize = 4;
const TOP_K: usize = 2;
/// Expert 1 gets no token, and the second token has a three-way tie.
const LOGITS: [f32; 12] = [0.5, -1.0, 2.0, 0.0, 1.0, 0.0, 1.0, 1.0, 0.25, -3.0, 0.5, 1.5];
const EXPERT_IDS: [u32; 6] = [2, 0, 0, 2, 3, 2];
const SLOTS: [u32; 6] = [2, 0, 1, 3, 5, 4];
const EXPERT_OFFSETS: [u32; 5] = [0, 2, 2, 5, 6];

/// Returns the routing and its statistics.
fn route(fixture: &Fixture, is_normalized: bool) -> Result<(Routing, Tensor)> {
    let routing = Routing {
        probabilities: fixture.upload(F32, &LOGITS, EXPERT_COUNT),
        expert_ids: fixture.allocate(U32, TOKEN_COUNT, TOP_K),
        weights: fixture.allocate(F32, TOKEN_COUNT, TOP_K),
        slots: fixture.allocate(U32, TOKEN_COUNT, TOP_K),
        expert_offsets: fixture.allocate(U32, EXPERT_COUNT + 1, 1),
        is_normalized,
    };
    let statistics = fixture.allocate(F32, 1, 2 * EXPERT_COUNT);
    fixture.device.route_tokens(&RouteTokens { routing: &routing, statistics: Some(&statistics) })?;
    Ok((routing, statistics))
}

fn compute_weights(logits: &[f64], is_normalized: bool) -> Vec<f64> {
    let rows = logits.chunks(EXPERT_COUNT).map(compute_softmax).zip(EXPERT_IDS.as_chunks::<TOP_K>().0);
    let selected = rows.map(|(probabilities, experts)| experts.map(|expert| probabilities[expert as usize]));
    selected
        .flat_map(|weights| {
            weights.map(|weight| if is_normalized { weight / weights.iter().sum::<f64>() } else { weight })
        })
        .collect()
}

fn compute_mean_probabilities(logits: &[f64]) -> Vec<f64> {
    let sums = logits.chunks(EXPERT_COUNT).map(compute_softmax).reduce(|left, right| add_values(&left, &right));
    sums.unwrap().iter().map(|sum| sum / TOKEN_COUNT as f64).collect()
}

fn combine(slot_rows: &[f64], weights: &[f64]) -> Vec<f64> {
    let size = slot_rows.len() / SLOTS.len();
    let mut output = vec![0.0; TOKEN_COUNT * size];
    for (index, slot) in SLOTS.into_iter().enumerate() {
        for column in 0..size {
            output[index / TOP_K * size + column] += weights[index] * slot_rows[slot as usize * size + column];
        }
    }
    output
}

#[test]
fn routing_and_its_gradients_match_their_formulas() -> Result<()> {
    let (logits, size) = (LOGITS.map(f64::from), 5);
    for (dtype, is_normalized) in [(F32, false), (F32, true), (Bf16, true)] {
        let fixture = Fixture::new(dtype);
        let (device, (routing, statistics)) = (&fixture.device, &route(&fixture, is_normalized)?);
        assert_eq!(device.download::<u32>(&routing.expert_ids)?, EXPERT_IDS);
        assert_eq!(device.download::<u32>(&routing.slots)?, SLOTS);
        assert_eq!(device.download::<u32>(&routing.expert_offsets)?, EXPERT_OFFSETS);
        let weights = compute_weights(&logits, is_normalized);
        fixture.assert_matches(&routing.weights, &weights);
        let fractions = vec![2.0 / 3.0, 0.0, 1.0, 1.0 / 3.0];
        fixture.assert_matches(statistics, &[fractions, compute_mean_probabilities(&logits)].concat());

        let (slot_rows, slot_values) = &fixture.create_random(dtype, SLOTS.len(), size);
        let (output_gradient, gradient_values) = &fixture.create_random(dtype, TOKEN_COUNT, size);
        for (is_weighted, weights) in [(false, &vec![1.0; SLOTS.len()]), (true, &weights)] {
            let token_rows = &fixture.allocate(dtype, TOKEN_COUNT, size);
            device.combine_experts(&CombineExperts { token_rows, slot_rows, routing, is_weighted })?;
            fixture.assert_matches(token_rows, &combine(slot_values, weights));
            // Dispatch is the backward pass of combine.
            let slot_rows = &fixture.allocate(dtype, SLOTS.len(), size);
            device.dispatch_tokens(&DispatchTokens { slot_rows, token_rows: output_gradient, routing, is_weighted })?;
            fixture
                .assert_matches(slot_rows, &differentiate(slot_values, gradient_values, |rows| combine(rows, weights)));
        }

        let (probability_gradient, balance_values) = &fixture.create_random(F32, 1, EXPERT_COUNT);
        let logit_gradient = &fixture.allocate(dtype, TOKEN_COUNT, EXPERT_COUNT);
        device.backpropagate_router(&RouterGradient {
            logit_gradient,
            output_gradient,
            expert_outputs: slot_rows,
            probability_gradient,
            routing,
        })?;
        let task = differentiate(&logits, gradient_values, |logits| {
            combine(slot_values, &compute_weights(logits, is_normalized))
        });
        let balance = differentiate(&logits, balance_values, compute_mean_probabilities);
        fixture.assert_matches(logit_gradient, &add_values(&task, &balance));
    }
    Ok(())
}

#[test]
fn grouped_products_match_their_formula_and_finite_differences() -> Result<()> {
    let (input_size, output_size) = (7, 3);
    let multiply = |input: &[f64], weight: &[f64]| {
        let experts = EXPERT_OFFSETS.array_windows().zip(weight.chunks(output_size * input_size));
        let products = experts.flat_map(|(&[start, end], weight)| {
            multiply_transposed(&input[start as usize * input_size..end as usize * input_size], weight, input_size)
        });
        products.collect::<Vec<_>>()
    };
    for fixture in [F32, Bf16].map(Fixture::new) {
        let (dtype, expert_offsets) = (fixture.device.dtype(), &fixture.device.upload_rows(&EXPERT_OFFSETS)?);
        let (input, input_values) = &fixture.create_random(dtype, SLOTS.len(), input_size);
        let (weight, weight_values) = &fixture.create_random(dtype, EXPERT_COUNT * output_size, input_size);
        let (gradient, gradient_values) = &fixture.create_random(dtype, SLOTS.len(), output_size);
        let (weight_gradient, initial_values) = fixture.create_random(F32, EXPERT_COUNT * output_size, input_size);
        let expected_input_gradient =
            differentiate(input_values, gradient_values, |input| multiply(input, weight_values));
        let expected_weight_gradient =
            differentiate(weight_values, gradient_values, |weight| multiply(input_values, weight));
        let allocate = |size| fixture.allocate(dtype, SLOTS.len(), size);
        for (form, output, left, right, expected) in [
            (MatmulForm::Forward, allocate(output_size), input, weight, multiply(input_values, weight_values)),
            (MatmulForm::InputGradient, allocate(input_size), gradient, weight, expected_input_gradient),
            (
                MatmulForm::WeightGradient,
                weight_gradient,
                gradient,
                input,
                add_values(&expected_weight_gradient, &initial_values),
            ),
        ] {
            fixture.device.multiply_grouped(&GroupedMatmul { output: &output, left, right, form, expert_offsets })?;
            fixture.assert_matches(&output, &expected);
        }
    }
    Ok(())
}

#[test]
fn router_loss_matches_its_formula_and_finite_differences() -> Result<()> {
    let (fixture, layer_count, scale) = (Fixture::new(F32), 3, 0.25);
    let (statistics, values) = &fixture.create_random(F32, layer_count, 2 * EXPERT_COUNT);
    let select_half =
        |rows: &[f64], half| rows.chunks(EXPERT_COUNT).skip(half).step_by(2).flatten().copied().collect::<Vec<_>>();
    let (fractions, probabilities) = (select_half(values, 0), select_half(values, 1));
    let average_layers = |rows: &[f64]| {
        let sums = (0..EXPERT_COUNT).map(|expert| rows[expert..].iter().step_by(EXPERT_COUNT).sum::<f64>());
        sums.map(|sum| sum / layer_count as f64).collect::<Vec<_>>()
    };
    for is_pooled in [false, true] {
        let compute_loss = |probabilities: &[f64]| match is_pooled {
            true => vec![f64::from(scale) * compute_dot(&average_layers(&fractions), &average_layers(probabilities))],
            false => vec![f64::from(scale) * compute_dot(&fractions, probabilities)],
        };
        let (loss, probability_gradients) =
            (&fixture.allocate(F32, 1, 1), &fixture.allocate(F32, layer_count, EXPERT_COUNT));
        fixture.device.compute_router_loss(&RouterLoss {
            loss,
            probability_gradients,
            statistics,
            scale,
            is_pooled,
        })?;
        fixture.assert_matches(loss, &compute_loss(&probabilities));
        fixture.assert_matches(probability_gradients, &differentiate(&probabilities, &[1.0], compute_loss));
    }
    Ok(())
}
