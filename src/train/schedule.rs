//! Learning-rate schedules.

use std::f64::consts::PI;

use anyhow::{Result, bail};
use serde::Serialize;

use super::specification::Specification;

/// Serializes as the value of `--scheduler` that selects it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(into = "String")]
pub enum Schedule {
    Constant,
    Cosine { min_ratio: f64 },
    OneCycle(OneCycle),
}

/// The parameters of PyTorch's `OneCycleLR`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OneCycle {
    pub pct_start: f64,
    pub div_factor: f64,
    pub final_div_factor: f64,
    pub cycle_momentum: bool,
}

impl OneCycle {
    const DEFAULTS: Self = Self { pct_start: 0.3, div_factor: 25.0, final_div_factor: 1e4, cycle_momentum: true };
    /// At the first step, at the peak of the learning rate, and at the last step.
    const MOMENTUM_VALUES: [f64; 3] = [0.95, 0.85, 0.95];

    fn take_options(self, specification: &mut Specification) -> Result<Self> {
        let pct_start = specification.take_fraction("pct_start")?.unwrap_or(self.pct_start);
        let mut take_factor =
            |key| specification.take_option(key, |value: f64| value > 0.0 && value.is_normal(), "a number above 0");
        let div_factor = take_factor("div_factor")?.unwrap_or(self.div_factor);
        let final_div_factor = take_factor("final_div_factor")?.unwrap_or(self.final_div_factor);
        let cycle_momentum = specification.take_option("cycle_momentum", |_| true, "true or false")?;
        Ok(Self {
            pct_start,
            div_factor,
            final_div_factor,
            cycle_momentum: cycle_momentum.unwrap_or(self.cycle_momentum),
        })
    }

    /// Follows half a cosine from `first` to `peak`, and another from `peak` to `last`.
    fn interpolate(self, [first, peak, last]: [f64; 3], step: usize, step_count: usize) -> f64 {
        let (index, step_count) = ((step - 1) as f64, step_count.max(2) as f64);
        let peak_index = self.pct_start * step_count - 1.0;
        if index < peak_index {
            interpolate_cosine(first, peak, index / peak_index)
        } else if index > peak_index {
            interpolate_cosine(peak, last, (index - peak_index) / (step_count - 1.0 - peak_index))
        } else {
            peak
        }
    }
}

fn interpolate_cosine(start: f64, end: f64, progress: f64) -> f64 {
    end + (start - end) * (1.0 + (PI * progress).cos()) / 2.0
}

impl Schedule {
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_with_defaults(text, OneCycle::DEFAULTS)
    }

    pub fn parse_with_defaults(text: &str, one_cycle: OneCycle) -> Result<Self> {
        let mut specification = Specification::parse(text)?;
        let schedule = match specification.name {
            "constant" => Self::Constant,
            "cosine" => Self::Cosine { min_ratio: specification.take_fraction("min_ratio")?.unwrap_or(0.1) },
            "onecycle" => Self::OneCycle(one_cycle.take_options(&mut specification)?),
            name => bail!("unknown schedule {name}; expected cosine, constant or onecycle"),
        };
        specification.reject_unknown_keys()?;
        Ok(schedule)
    }

    /// Returns the factor on the learning rate at `step`, from 1, of `step_count`.
    pub fn compute_factor(self, step: usize, step_count: usize, warmup_step_count: usize) -> f64 {
        match self {
            Self::OneCycle(cycle) => {
                let first = cycle.div_factor.recip();
                cycle.interpolate([first, 1.0, first / cycle.final_div_factor], step, step_count)
            }
            _ if step <= warmup_step_count => step as f64 / warmup_step_count as f64,
            Self::Constant => 1.0,
            Self::Cosine { min_ratio } => {
                let progress = (step - 1 - warmup_step_count) as f64 / (step_count - warmup_step_count) as f64;
                interpolate_cosine(1.0, min_ratio, progress)
            }
        }
    }

    /// Returns what replaces AdamW's first beta, or SGD's momentum, at `step`.
    pub fn compute_momentum(self, step: usize, step_count: usize) -> Option<f64> {
        let Self::OneCycle(cycle) = self else { return None };
        cycle.cycle_momentum.then(|| cycle.interpolate(OneCycle::MOMENTUM_VALUES, step, step_count))
    }
}

impl From<Schedule> for String {
    fn from(schedule: Schedule) -> Self {
        match schedule {
            Schedule::Constant => "constant".to_owned(),
            Schedule::Cosine { min_ratio } => format!("cosine:min_ratio={min_ratio}"),
            Schedule::OneCycle(OneCycle { pct_start, div_factor, final_div_factor, cycle_momentum }) => format!(
                "onecycle:pct_start={pct_start},div_factor={div_factor},final_div_factor={final_div_factor},\
                 cycle_momentum={cycle_momentum}"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warmup_is_linear_and_the_cosine_spans_the_remaining_steps() {
        let compute_factors = |text| {
            let schedule = Schedule::parse(text).unwrap();
            [1, 2, 3, 4, 5].map(|step| (schedule.compute_factor(step, 5, 2) * 1000.0).round())
        };
        assert_eq!(compute_factors("constant"), [500.0, 1000.0, 1000.0, 1000.0, 1000.0]);
        assert_eq!(compute_factors("cosine"), [500.0, 1000.0, 1000.0, 775.0, 325.0]);
        assert_eq!(compute_factors("cosine:min_ratio=0"), [500.0, 1000.0, 1000.0, 750.0, 250.0]);
    }

    #[test]
    fn onecycle_peaks_where_the_momentum_is_lowest_and_ignores_warmup() {
        let schedule = Schedule::parse("onecycle:pct_start=0.6,div_factor=10,final_div_factor=100").unwrap();
        let steps = [1, 2, 3, 4, 5];
        let factors = steps.map(|step| (schedule.compute_factor(step, 5, 2) * 1e4).round());
        assert_eq!(factors, [1000.0, 5500.0, 10_000.0, 5005.0, 10.0]);
        let momenta = steps.map(|step| (schedule.compute_momentum(step, 5).unwrap() * 100.0).round());
        assert_eq!(momenta, [95.0, 90.0, 85.0, 90.0, 95.0]);
        assert_eq!(Schedule::parse(&String::from(schedule)).unwrap(), schedule);
    }
}
