//! The loss of token sequences, and its gradient. It reads no file, so that `retort bench` runs the same code.

use anyhow::Result;

use crate::backend::DType::F32;
use crate::backend::operations::{CrossEntropy, CrossEntropyWeights, FillZero, PreferenceLoss, PreferencePair};
use crate::backend::{Device, Tensor};
use crate::data::token_file::{Token, count_targets};
use crate::model::batch::{PackedBatch, RowSelection};
use crate::model::decoder::TrainableDecoder;
use crate::model::head::OutputHead;
use crate::train::{PendingStep, StepMetrics, create_metrics};

#[derive(Clone, Copy)]
pub struct Example<'a> {
    pub tokens: &'a [Token],
    /// Of the same kind for all examples of a step.
    pub partner: Option<Partner<'a>>,
    /// The last token is only a target.
    pub is_window: bool,
}

#[derive(Clone, Copy)]
pub enum Partner<'a> {
    /// The other side of a preference pair, and the pair's log-ratio under the reference model.
    Rejected { tokens: &'a [Token], reference: f32 },
}

impl<'a> Example<'a> {
    pub fn list_sequences(self) -> impl Iterator<Item = &'a [Token]> {
        let rejected = self.partner.map(|Partner::Rejected { tokens, .. }| tokens);
        std::iter::once(self.tokens).chain(rejected)
    }

    fn list_input_counts(self) -> impl Iterator<Item = usize> {
        self.list_sequences().map(move |tokens| tokens.len() - usize::from(self.is_window))
    }

    fn get_reference(self) -> Option<f32> {
        self.partner.map(|Partner::Rejected { reference, .. }| reference)
    }

    /// Returns its number of terms in the mean loss: 1 for a pair, else its targets. An example with none is skipped.
    pub fn count_terms(self) -> usize {
        match self.get_reference() {
            Some(_) => self.list_sequences().all(|tokens| count_targets(tokens) > 0).into(),
            None => count_targets(self.tokens),
        }
    }
}

pub fn count_terms(examples: &[Example]) -> usize {
    examples.iter().map(|example| example.count_terms()).sum()
}

#[derive(Clone, Copy)]
pub enum Objective {
    CrossEntropy(CrossEntropyWeights),
    Preference { beta: f32 },
}

#[derive(Clone, Copy)]
pub struct Stepper<'a> {
    pub device: &'a Device,
    pub model: &'a TrainableDecoder,
    pub objective: Objective,
}

/// The examples of one forward pass, on the device.
struct Pass {
    batch: PackedBatch,
    /// The rows that predict a target.
    selection: RowSelection,
    targets: Tensor,
    pairs: Vec<PreferencePair>,
}

impl Stepper<'_> {
    /// Adds the gradient of one mean over all terms of `passes`, of which none is empty. Does not wait.
    pub fn accumulate_gradient(self, passes: &[&[Example]]) -> Result<PendingStep> {
        let wait_for_results = self.device.start_download(&self.compute_results(passes)?)?;
        let (examples, objective) = (passes.concat(), self.objective);
        let token_count = examples.iter().flat_map(|example| example.list_input_counts()).sum();
        let (term_count, references) = (count_terms(&examples), list_references(&examples));
        Ok(Box::new(move || {
            let results: Vec<f32> = bytemuck::cast_vec(wait_for_results()?);
            let (terms, router_losses) = results.split_at(term_count);
            let mut metrics = objective.summarize_terms(terms, &references);
            metrics.loss += add_up(router_losses);
            Ok(StepMetrics { token_count, ..metrics })
        }))
    }

    /// Returns each target's plain cross-entropy, or each pair's log-ratio. Leaves the gradient untouched.
    pub fn evaluate_terms(self, examples: &[Example]) -> Result<Vec<f32>> {
        let (device, pass) = (self.device, self.upload_pass(examples)?);
        let hidden = pass.selection.select(device, self.model.decoder.forward(device, &pass.batch)?)?;
        let terms = device.allocate_scratch(F32, count_terms(examples), 1)?;
        self.run_head(&pass, &hidden, &terms, None)?;
        device.download(&terms)
    }

    /// Returns the scratch bytes of a step of `pass_count` such passes.
    pub fn plan_scratch(self, pass: &[Example], pass_count: usize) -> Result<usize> {
        self.device.measure_scratch(|| {
            let _other_results = self.device.allocate_scratch(F32, pass_count, count_terms(pass) + 1)?;
            self.compute_results(&[pass]).map(drop)
        })
    }

    /// Returns a row of all terms, followed by each pass's weighted router loss.
    fn compute_results(self, passes: &[&[Example]]) -> Result<Tensor> {
        let Self { device, model, .. } = self;
        let term_count: usize = passes.iter().map(|examples| count_terms(examples)).sum();
        let results = device.allocate_scratch(F32, term_count + passes.len(), 1)?;
        device.fill_zero(&FillZero { output: &results })?;
        let mut first_term = 0;
        for (examples, router_loss_index) in passes.iter().zip(term_count..) {
            let (pass, own_count) = (self.upload_pass(examples)?, count_terms(examples));
            let router_loss = &results.slice_rows(router_loss_index..router_loss_index + 1);
            let (hidden, activations) =
                model.forward(device, &pass.batch, router_loss, own_count as f32 / term_count as f32)?;
            let (hidden, terms) =
                (pass.selection.select(device, hidden)?, results.slice_rows(first_term..first_term + own_count));
            self.run_head(&pass, &hidden, &terms, Some(1.0 / term_count as f32))?;
            model.backward(device, &pass.batch, activations, pass.selection.expand(device, hidden)?)?;
            first_term += own_count;
        }
        Ok(results)
    }

    fn upload_pass(self, examples: &[Example]) -> Result<Pass> {
        let (mut token_ids, mut loss_rows, mut targets, mut pairs) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for example in examples {
            let mut starts = Vec::new();
            for (tokens, input_count) in example.list_sequences().zip(example.list_input_counts()) {
                starts.push(targets.len() as u32);
                for (token, row) in
                    tokens[1..].iter().zip(token_ids.len() as u32..).filter(|(token, _)| token.is_target())
                {
                    loss_rows.push(row);
                    targets.push(token.id());
                }
                token_ids.extend(tokens[..input_count].iter().map(|token| token.id()));
            }
            if let (&[chosen_start, rejected_start], Some(reference)) = (&starts[..], example.get_reference()) {
                pairs.push(PreferencePair { chosen_start, rejected_start, end: targets.len() as u32, reference });
            }
        }
        let lengths = examples.iter().flat_map(|example| example.list_input_counts());
        let batch = PackedBatch::upload(self.device, token_ids, lengths)?;
        let selection = RowSelection::upload(self.device, &loss_rows, batch.token_count())?;
        Ok(Pass { batch, selection, targets: self.device.upload_rows(&targets)?, pairs })
    }

    /// Writes `terms`. With `gradient_scale`, overwrites `hidden` with its gradient.
    fn run_head(self, pass: &Pass, hidden: &Tensor, terms: &Tensor, gradient_scale: Option<f32>) -> Result<()> {
        let (device, head, vocab_size) = (self.device, self.model.get_head(), self.model.decoder.config.vocab_size);
        let run_chunks = |losses: &Tensor, weights, gradient_scale: Option<f32>, row_scales: Option<&Tensor>| {
            OutputHead::list_chunks(hidden.row_count(), vocab_size).try_for_each(|rows| {
                let slice = |tensor: &Tensor| tensor.slice_rows(rows.clone());
                let logits = head.compute_logits(device, &slice(hidden), vocab_size)?;
                device.compute_cross_entropy(&CrossEntropy {
                    losses: &slice(losses),
                    logits: &logits,
                    targets: &slice(&pass.targets),
                    weights,
                    gradient_scale,
                    row_scales: row_scales.map(slice).as_ref(),
                })?;
                gradient_scale.map_or(Ok(()), |_| head.backward(device, &slice(hidden), &[logits]))
            })
        };
        match (self.objective, gradient_scale) {
            (Objective::CrossEntropy(weights), Some(_)) => run_chunks(terms, weights, gradient_scale, None),
            (Objective::CrossEntropy(_), None) => run_chunks(terms, CrossEntropyWeights::PLAIN, None, None),
            (Objective::Preference { beta }, _) => {
                // A pair's gradient depends on all its tokens, so the logits are computed twice.
                let allocate_column = || device.allocate_scratch(F32, hidden.row_count(), 1);
                let (token_losses, pairs) = (&allocate_column()?, &device.upload_rows(&pass.pairs)?);
                run_chunks(token_losses, CrossEntropyWeights::PLAIN, None, None)?;
                device.compute_preference_loss(&PreferenceLoss { log_ratios: terms, token_losses, pairs, beta })?;
                let backpropagate =
                    |_| run_chunks(&allocate_column()?, CrossEntropyWeights::PLAIN, gradient_scale, Some(token_losses));
                gradient_scale.map_or(Ok(()), backpropagate)
            }
        }
    }
}

pub fn list_references(examples: &[Example]) -> Vec<f32> {
    examples.iter().filter_map(|example| example.get_reference()).collect()
}

fn add_up(values: &[f32]) -> f64 {
    values.iter().copied().map(f64::from).sum()
}

impl Objective {
    /// Returns the mean loss, and the job's other means.
    pub fn summarize_terms(self, terms: &[f32], references: &[f32]) -> StepMetrics {
        let Self::Preference { beta } = self else {
            return StepMetrics { loss: add_up(terms) / terms.len() as f64, ..StepMetrics::default() };
        };
        let margins =
            terms.iter().zip(references).map(|(ratio, reference)| f64::from(beta) * f64::from(ratio - reference));
        let get_mean = |transform: fn(f64) -> f64| margins.clone().map(transform).sum::<f64>() / terms.len() as f64;
        let job_metrics = create_metrics([
            ("reward_margin", get_mean(|margin| margin).into()),
            ("reward_accuracy", get_mean(|margin| f64::from(margin > 0.0)).into()),
        ]);
        let loss = get_mean(|margin| (-margin.abs()).exp().ln_1p() - margin.min(0.0));
        StepMetrics { loss, job_metrics, ..StepMetrics::default() }
    }
}
