//! Cases for the objectives of RLCD.

use anyhow::Result;

use super::Purpose::{Benchmark, Check};
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::DType::F32;
use crate::backend::operations::{DecisionItem, DecisionLoss, Objective, Sequences};

/// Around the sizes of a Philox block and of a warp.
const OPTION_COUNTS: [usize; 12] = [2, 3, 1, 4, 5, 2, 9, 7, 32, 33, 77, 255];

pub(super) fn add_cases(table: &mut CaseTable) {
    let sample = |group_size, sigma| Objective::Sampled { group_size, sigma };
    let cases = [
        (Check, "proper", Objective::Proper, OPTION_COUNTS.to_vec(), 2.0),
        (Check, "proper-huge", Objective::Proper, OPTION_COUNTS.to_vec(), 100.0),
        (Check, "group2", sample(2, 1.0), OPTION_COUNTS.to_vec(), 2.0),
        (Check, "group32", sample(32, 1.0), OPTION_COUNTS.to_vec(), 2.0),
        // Reaches the floor on the logarithm.
        (Check, "group45-floor", sample(45, 2.0), OPTION_COUNTS.to_vec(), 7.0),
        (Check, "group4099", sample(4099, 0.4), vec![2, 5, 11], 2.0),
        (Check, "group262144", sample(262_144, 1.0), vec![3], 2.0),
        (Benchmark, "proper", Objective::Proper, [7, 5, 2].repeat(16), 2.0),
        (Benchmark, "group32", sample(32, 1.0), [7, 5, 2].repeat(16), 2.0),
    ];
    for (purpose, name, objective, option_counts, amplitude) in cases {
        table.add(purpose, format!("decision/{name}"), move |harness| {
            run_loss(harness, objective, &option_counts, amplitude)
        });
    }
}

fn run_loss(harness: &Harness, objective: Objective, option_counts: &[usize], amplitude: f32) -> Result<()> {
    let device = harness.device;
    let options = &Sequences::upload(device, option_counts.iter().copied())?;
    let (mut items, mut targets) = (Vec::new(), Vec::new());
    for (&count, index) in option_counts.iter().zip(0..) {
        items.push(DecisionItem { key: harness.create_key(), is_ordinal: index % 2, padding: 0 });
        let mut weights: Vec<f32> = harness.generate_values(count, 1.0).into_iter().map(f32::abs).collect();
        if index % 3 == 0 {
            weights = (0..count).map(|option| f32::from(option == count / 2)).collect();
        }
        let sum: f32 = weights.iter().sum();
        targets.extend(weights.into_iter().map(|weight| weight / sum));
    }
    let arguments = DecisionLoss {
        results: &device.allocate(F32, items.len(), 2)?,
        logit_gradient: &device.allocate_activation(targets.len(), 1)?,
        logits: &harness.create_random(F32, targets.len(), 1, amplitude)?,
        targets: &harness.upload(F32, &targets, 1)?,
        items: &device.upload_rows(&items)?,
        options,
        objective,
        gradient_scale: 0.3,
    };
    let cost = Cost::count_bytes([arguments.logit_gradient, arguments.logits, arguments.targets]);
    harness.run("compute_decision_loss", cost, &|device| device.compute_decision_loss(&arguments))?;
    // An advantage is a difference of rewards, which may be 10 times as large as their deviation.
    let (group_size, magnitude) = match objective {
        Objective::Proper => (0, amplitude),
        Objective::Sampled { group_size, sigma } => (group_size as usize, 10.0 + amplitude + 5.0 * sigma),
    };
    let term_count = group_size + options.get_max_length();
    let tolerance = Tolerance { exponent_magnitude: magnitude.into(), ..Tolerance::for_sum(term_count) };
    harness.record_columns("loss", arguments.results, 0..1, tolerance)?;
    harness.record_columns("reward", arguments.results, 1..2, tolerance)?;
    harness.record("logit_gradient", arguments.logit_gradient, tolerance)
}
