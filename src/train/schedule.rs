//! Learning-rate schedules.

use std::f64::consts::PI;

use super::specification::{COUNT, FLAG, FRACTION, POSITIVE, define_choices};

define_choices! {
    Schedule, "schedule";
    "cosine" => Cosine { min_ratio: f64 = 0.1 => FRACTION },
    "constant" => Constant,
    "none" => Unscheduled,
    "linear" => Linear { min_ratio: f64 = 0.0 => FRACTION },
    "cosine-floor" => CosineFloor { floor: f64 = 0.05 => FRACTION },
    "cosine_restarts" => CosineRestarts { cycles: usize = 4 => COUNT, min_ratio: f64 = 0.0 => FRACTION },
    "inverse_sqrt" => InverseSqrt,
    "polynomial" => Polynomial { power: f64 = 0.5 => POSITIVE, min_ratio: f64 = 0.0 => FRACTION },
    "wsd" => WarmupStableDecay { decay_start: f64 = 0.8 => FRACTION, min_ratio: f64 = 0.0 => FRACTION },
    "onecycle" => OneCycle {
        pct_start: f64 = 0.3 => FRACTION,
        div_factor: f64 = 25.0 => POSITIVE,
        final_div_factor: f64 = 1e4 => POSITIVE,
        cycle_momentum: bool = true => FLAG,
    },
}

/// Follows half a cosine from `start` to `end`, as `progress` goes from 0 to 1.
pub fn interpolate_cosine(start: f64, end: f64, progress: f64) -> f64 {
    end + (start - end) * (1.0 + (PI * progress).cos()) / 2.0
}

/// PyTorch's `OneCycleLR`: half a cosine from `first` to `peak`, and another from `peak` to `last`.
fn interpolate_cycle([first, peak, last]: [f64; 3], pct_start: f64, step: usize, step_count: usize) -> f64 {
    let (index, step_count) = ((step - 1) as f64, step_count.max(2) as f64);
    let peak_index = pct_start * step_count - 1.0;
    if index < peak_index {
        interpolate_cosine(first, peak, index / peak_index)
    } else if index > peak_index {
        interpolate_cosine(peak, last, (index - peak_index) / (step_count - 1.0 - peak_index))
    } else {
        peak
    }
}

impl Schedule {
    /// Returns the factor on the learning rate at `step`, from 1, of `step_count`.
    pub fn compute_factor(self, step: usize, step_count: usize, warmup_step_count: usize) -> f64 {
        let (decay_index, decay_length) =
            ((step - 1).saturating_sub(warmup_step_count), step_count.saturating_sub(warmup_step_count).max(1));
        let (progress, is_warmup) = (decay_index as f64 / decay_length as f64, step <= warmup_step_count);
        match self {
            Self::Unscheduled => 1.0,
            Self::OneCycle { pct_start, div_factor, final_div_factor, .. } => {
                let first = div_factor.recip();
                interpolate_cycle([first, 1.0, first / final_div_factor], pct_start, step, step_count)
            }
            Self::CosineFloor { floor } if is_warmup => floor.max((step - 1) as f64 / warmup_step_count as f64),
            _ if is_warmup => step as f64 / warmup_step_count as f64,
            Self::Constant => 1.0,
            Self::Linear { min_ratio } => 1.0 - (1.0 - min_ratio) * progress,
            Self::Cosine { min_ratio } => interpolate_cosine(1.0, min_ratio, progress),
            Self::CosineFloor { floor } => floor.max(interpolate_cosine(1.0, 0.0, progress)),
            Self::CosineRestarts { cycles, min_ratio } => {
                let period = (decay_length / cycles).max(1);
                interpolate_cosine(1.0, min_ratio, (decay_index % period) as f64 / period as f64)
            }
            Self::InverseSqrt => (warmup_step_count.max(1) as f64 / step as f64).sqrt(),
            Self::Polynomial { power, min_ratio } => min_ratio.max((1.0 - progress).powf(power)),
            Self::WarmupStableDecay { decay_start, min_ratio } => match (step - 1) as f64 / step_count as f64 {
                elapsed if elapsed <= decay_start => 1.0,
                elapsed => 1.0 - (1.0 - min_ratio) * (elapsed - decay_start) / (1.0 - decay_start),
            },
        }
    }

    /// Returns what replaces the optimizer's first beta, or its momentum, at `step`.
    pub fn compute_momentum(self, step: usize, step_count: usize) -> Option<f64> {
        let Self::OneCycle { pct_start, cycle_momentum: true, .. } = self else { return None };
        Some(interpolate_cycle([0.95, 0.85, 0.95], pct_start, step, step_count))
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
    fn each_schedule_has_its_shape() {
        for (text, warmup_step_count, expected) in [
            ("none", 2, [1000, 1000, 1000, 1000, 1000, 1000]),
            ("linear:min_ratio=0.2", 2, [500, 1000, 1000, 800, 600, 400]),
            ("cosine-floor:floor=0.2", 2, [200, 500, 1000, 854, 500, 200]),
            ("cosine_restarts:cycles=2", 0, [1000, 750, 250, 1000, 750, 250]),
            ("inverse_sqrt", 0, [1000, 707, 577, 500, 447, 408]),
            ("inverse_sqrt", 2, [500, 1000, 816, 707, 632, 577]),
            ("polynomial:power=2,min_ratio=0.1", 2, [500, 1000, 1000, 563, 250, 100]),
            ("wsd:decay_start=0.5", 2, [500, 1000, 1000, 1000, 667, 333]),
        ] {
            let schedule = Schedule::parse(text).unwrap();
            let factors = [1, 2, 3, 4, 5, 6].map(|step| schedule.compute_factor(step, 6, warmup_step_count));
            assert_eq!(factors.map(|factor| (factor * 1000.0).round() as u32), expected, "{text}");
        }
    }

    #[test]
    fn onecycle_peaks_where_the_momentum_is_lowest_and_ignores_warmup() {
        let schedule = Schedule::parse("onecycle:pct_start=0.6,div_factor=10,final_div_factor=100").unwrap();
        let steps = [1, 2, 3, 4, 5];
        let factors = steps.map(|step| (schedule.compute_factor(step, 5, 2) * 1e4).round());
        assert_eq!(factors, [1000.0, 5500.0, 10_000.0, 5005.0, 10.0]);
        let momenta = steps.map(|step| (schedule.compute_momentum(step, 5).unwrap() * 100.0).round());
        assert_eq!(momenta, [95.0, 90.0, 85.0, 90.0, 95.0]);
        assert_eq!(Schedule::parse(&schedule.to_string()).unwrap(), schedule);
    }
}
