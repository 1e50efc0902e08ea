//! A progress bar on a terminal, and a plain line every `--log-every` steps elsewhere.

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

use super::Metrics;
use crate::console::{add_progress_bar, print_line};

/// Further parts of an evaluation are only logged.
const MAX_PART_COUNT: usize = 20;

pub struct Progress {
    bar: ProgressBar,
    step_count: usize,
    /// `None` prints no lines.
    line_interval: Option<usize>,
}

impl Progress {
    pub fn new(completed_step_count: usize, step_count: usize, log_every: Option<usize>) -> Self {
        let style = ProgressStyle::with_template("{bar:20} step {pos}/{len}  {msg}  eta {eta}");
        let bar = add_progress_bar(ProgressBar::new(step_count as u64));
        bar.set_style(style.expect("the template is valid"));
        bar.set_position(completed_step_count as u64);
        bar.reset_eta();
        Self { line_interval: log_every.or(bar.is_hidden().then_some(1)), bar, step_count }
    }

    pub fn report_step(&self, step: usize, row: &Metrics) {
        let [loss, learning_rate, gradient_norm, token_count, seconds] =
            ["loss", "lr", "grad_norm", "token_count", "step_seconds"].map(|key| row[key].as_f64().unwrap_or(f64::NAN));
        let summary = format!("loss {loss:.4}  {:.0} tokens/s", token_count / seconds);
        if self.line_interval.is_some_and(|interval| step.is_multiple_of(interval) || step == self.step_count) {
            let step_count = self.step_count;
            print_line(format_args!(
                "step {step}/{step_count}  {summary}  lr {learning_rate:.2e}  grad_norm {gradient_norm:.3}"
            ));
        }
        self.bar.set_message(summary);
        self.bar.set_position(step as u64);
    }

    pub fn report_evaluation(&self, step: usize, metrics: &Metrics) {
        print_line(format_args!("evaluation at step {step}{}", format_numbers(metrics)));
        // An object holds the metrics of each part of the evaluation, by name.
        for (name, value) in metrics.values().filter_map(Value::as_object).flatten().take(MAX_PART_COUNT) {
            print_line(format_args!("  {name}:{}", value.as_object().map(format_numbers).unwrap_or_default()));
        }
    }
}

fn format_numbers(metrics: &Metrics) -> String {
    let format_field = |(key, value): (&String, &Value)| match value.as_u64() {
        Some(count) => Some(format!("  {key} {count}")),
        None => Some(format!("  {key} {:.4}", value.as_f64()?)),
    };
    metrics.iter().filter_map(format_field).collect()
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
