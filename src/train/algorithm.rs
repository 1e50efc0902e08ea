//! The values of `--algorithm` and `--recipe`.

use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::specification::{COUNT, Constraint, FLAG, FRACTION, NON_NEGATIVE, OptionValue, POSITIVE, define_choices};

define_choices! {
    Algorithm, "algorithm";
    "label_smoothing" => LabelSmoothing { epsilon: f64 = 0.1 => FRACTION },
    "z_loss" => ZLoss { weight: f64 = 1e-4 => NON_NEGATIVE },
    "distillation" => Distillation { alpha: f64 = 0.5 => FRACTION, temperature: f64 = 2.0 => POSITIVE },
    "mixup" => Mixup { alpha: f64 = 0.2 => POSITIVE },
    "gradient_clip" => GradientClip {
        max_norm: f64 = 1.0 => NON_NEGATIVE,
        norm_type: f64 = 2.0 => Constraint(|value| (1.0..=8.0).contains(&value) || value == f64::INFINITY, "1 to 8, or inf"),
        clip_values: f64 = 0.0 => NON_NEGATIVE,
    },
    "gradient_noise" => GradientNoise { sigma: f64 = 1e-3 => NON_NEGATIVE },
    "gradient_accumulation" => GradientAccumulation { steps: usize = 4 => COUNT },
    "activation_checkpointing" => ActivationCheckpointing,
    "weight_decay_schedule" => WeightDecaySchedule { start: f64 = 0.0 => NON_NEGATIVE, end: f64 = 0.1 => NON_NEGATIVE },
    "sam" => Sam { rho: f64 = 0.05 => NON_NEGATIVE, adaptive: bool = false => FLAG },
    "lookahead" => Lookahead { k: usize = 5 => COUNT, alpha: f64 = 0.5 => FRACTION },
    "ema" => Ema { decay: f64 = 0.999 => FRACTION, warmup: bool = true => FLAG },
    "swa" => Swa { start_step: usize = 100 => Constraint(|_| true, "an integer"), interval: usize = 10 => COUNT },
    "curriculum" => Curriculum {
        start_ratio: f64 = 0.25 => FRACTION,
        end_ratio: f64 = 1.0 => FRACTION,
        schedule: Ramp = Ramp::Linear => Constraint(|_| true, "linear or cosine"),
    },
    "difficulty_curriculum" => DifficultyCurriculum { easy_first: bool = true => FLAG },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ramp {
    Linear,
    Cosine,
}

impl FromStr for Ramp {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        [Self::Linear, Self::Cosine].into_iter().find(|ramp| ramp.format_value().as_deref() == Some(text)).ok_or(())
    }
}

impl OptionValue for Ramp {
    fn format_value(self) -> Option<String> {
        Some(format!("{self:?}").to_lowercase())
    }
}

/// At most one algorithm of each name, in a fixed order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Algorithms([Option<Algorithm>; Algorithm::DEFAULTS.len()]);

/// Returns the named options of one algorithm, if it is among `algorithms`.
macro_rules! find_algorithm {
    ($algorithms:expr, $variant:ident { $($key:ident),* }) => {
        $algorithms.iter().find_map(|algorithm| match algorithm {
            $crate::train::algorithm::Algorithm::$variant { $($key,)* .. } => Some(($($key),*)),
            _ => None,
        })
    };
}
pub(crate) use find_algorithm;

impl Algorithms {
    /// A repeated name sets further options. `grad_clip` is the default of `max_norm`.
    pub fn parse<'a>(texts: impl IntoIterator<Item = &'a str>, grad_clip: f64) -> Result<Self> {
        let (mut algorithms, clip) =
            (Self::default(), Algorithm::parse(&format!("gradient_clip:max_norm={grad_clip}"))?);
        for text in texts {
            if text.split(':').next() == Some("dpo") {
                bail!("dpo needs pairs of completions, and is a job of its own: run retort dpo");
            }
            let algorithm = Algorithm::parse_with_defaults(text, &Vec::from_iter(algorithms.iter().chain([clip])))?;
            let index = Algorithm::DEFAULTS.iter().position(|other| other.get_name() == algorithm.get_name());
            algorithms.0[index.expect("each name has a default")] = Some(algorithm);
        }
        let averages = find_algorithm!(algorithms, Ema {}).and(find_algorithm!(algorithms, Swa {}));
        ensure!(averages.is_none(), "ema and swa both average the weights; pass one");
        Ok(algorithms)
    }

    pub fn iter(self) -> impl Iterator<Item = Algorithm> {
        self.0.into_iter().flatten()
    }

    pub fn has_activation_checkpointing(self) -> bool {
        self.0.contains(&Some(Algorithm::ActivationCheckpointing))
    }

    /// Returns whether `final/` is an average, and `last/` is written too.
    pub fn has_average(self) -> bool {
        self.iter().any(Algorithm::is_average)
    }
}

impl Algorithm {
    pub fn is_average(self) -> bool {
        matches!(self, Self::Ema { .. } | Self::Swa { .. })
    }
}

impl Serialize for Algorithms {
    /// An empty list is null, which equals the absent key of an earlier version's run.
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Some(Vec::from_iter(self.iter())).filter(|list| !list.is_empty()).serialize(serializer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Recipe {
    Vanilla,
    Stable,
    Fast,
    MemoryEfficient,
    FlatMinima,
    LongHorizon,
    SecondOrder,
    Orthogonal,
    Curriculum,
    Mixup,
}

impl Recipe {
    /// Returns its optimizer, its schedule and its algorithms.
    pub fn get_names(self) -> (&'static str, &'static str, &'static [&'static str]) {
        match self {
            Self::Vanilla => ("adamw", "cosine", &[]),
            Self::Stable => ("adamw", "cosine", &["gradient_clip", "z_loss", "label_smoothing"]),
            Self::Fast => ("lion", "linear", &["gradient_clip", "ema"]),
            Self::MemoryEfficient => ("adafactor", "cosine", &["gradient_accumulation", "activation_checkpointing"]),
            Self::FlatMinima => ("adamw", "wsd", &["gradient_clip", "sam"]),
            Self::LongHorizon => ("kahan", "wsd", &["gradient_clip", "ema", "weight_decay_schedule"]),
            Self::SecondOrder => ("sophia", "cosine", &["gradient_clip"]),
            Self::Orthogonal => ("muon", "cosine", &["gradient_clip", "ema"]),
            Self::Curriculum => ("adamw", "cosine", &["gradient_clip", "curriculum"]),
            Self::Mixup => ("adamw", "cosine", &["gradient_clip", "mixup"]),
        }
    }
}
