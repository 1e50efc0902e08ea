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
}

impl Schedule {
    pub fn parse(text: &str) -> Result<Self> {
        let mut specification = Specification::parse(text)?;
        let schedule = match specification.name {
            "constant" => Self::Constant,
            "cosine" => Self::Cosine { min_ratio: specification.take_fraction("min_ratio")?.unwrap_or(0.1) },
            name => bail!("unknown schedule {name}; expected cosine or constant"),
        };
        specification.reject_unknown_keys()?;
        Ok(schedule)
    }

    /// Returns the factor on the learning rate at `step`, from 1, of `step_count`.
    pub fn compute_factor(self, step: usize, step_count: usize, warmup_step_count: usize) -> f64 {
        if step <= warmup_step_count {
            return step as f64 / warmup_step_count as f64;
        }
        let progress = (step - 1 - warmup_step_count) as f64 / (step_count - warmup_step_count) as f64;
        match self {
            Self::Constant => 1.0,
            Self::Cosine { min_ratio } => min_ratio + (1.0 - min_ratio) * (1.0 + (PI * progress).cos()) / 2.0,
        }
    }
}

impl From<Schedule> for String {
    fn from(schedule: Schedule) -> Self {
        match schedule {
            Schedule::Constant => "constant".to_owned(),
            Schedule::Cosine { min_ratio } => format!("cosine:min_ratio={min_ratio}"),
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
}
