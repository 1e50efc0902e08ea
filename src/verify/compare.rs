//! Tolerances, derived from the roundings in an operation, and the comparison of two outputs.

use serde::Serialize;

use crate::backend::DType;

/// The largest relative error of one rounding.
const F32_ROUNDOFF: f64 = 1.0 / (1 << 24) as f64;
const BF16_ROUNDOFF: f64 = 1.0 / (1 << 8) as f64;
/// Roundoffs for the float32 arithmetic of one element, approximate exp, ln and rsqrt included.
const ELEMENT_ROUNDOFF_COUNT: f64 = 32.0;
/// How far one element's error may exceed the limit of the root-mean-square error.
const ELEMENT_MARGIN: f64 = 4.0;

/// The sources of difference between two correct implementations. Rounding the output to bfloat16 is implied.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tolerance {
    /// Requires equal values.
    pub is_exact: bool,
    /// Terms in the longest float32 sum. Its error grows with the square root.
    pub term_count: usize,
    /// The largest magnitude that enters an exponential, which turns its absolute error into a relative one.
    pub exponent_magnitude: f64,
    /// Intermediate roundings to the operand dtype that may fall differently.
    pub operand_rounding_count: u32,
}

impl Tolerance {
    pub const ELEMENTWISE: Self = Self::for_sum(0);
    pub const EXACT: Self = Self { is_exact: true, ..Self::ELEMENTWISE };

    pub const fn for_sum(term_count: usize) -> Self {
        Self { is_exact: false, term_count, exponent_magnitude: 0.0, operand_rounding_count: 0 }
    }

    /// Returns the limit of the relative error norm.
    pub(super) fn get_limit(self, operand_dtype: DType, output_dtype: DType) -> f64 {
        if self.is_exact || output_dtype == DType::U32 {
            return 0.0;
        }
        let f32_count = ELEMENT_ROUNDOFF_COUNT + 8.0 * ((self.term_count as f64).sqrt() + self.exponent_magnitude);
        let operand_count = if operand_dtype == DType::Bf16 { self.operand_rounding_count } else { 0 };
        f32_count * F32_ROUNDOFF + f64::from(operand_count + u32::from(output_dtype == DType::Bf16)) * BF16_ROUNDOFF
    }
}

pub(super) struct Output {
    pub name: String,
    /// Holds floats and integers exactly.
    pub values: Vec<f64>,
    pub column_count: usize,
    pub limit: f64,
}

/// NaN figures fail, and are null in JSON.
#[derive(Debug, Serialize)]
pub struct Comparison {
    pub name: String,
    pub passed: bool,
    /// The norm of the difference over the norm of the expected values.
    pub relative_error: f64,
    pub relative_error_limit: f64,
    /// The greatest error of an element, over the sum of its magnitude and the root mean square around it.
    pub element_error: f64,
    pub element_error_limit: f64,
    /// The row and column of that element, and its two values.
    pub worst_index: [usize; 2],
    pub actual: f64,
    pub expected: f64,
}

impl std::fmt::Display for Comparison {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { name, relative_error, relative_error_limit, element_error, element_error_limit, .. } = self;
        write!(formatter, "{name}: relative error {relative_error:.2e} (limit {relative_error_limit:.2e}), ")?;
        write!(formatter, "element error {element_error:.2e} (limit {element_error_limit:.2e}) ")?;
        write!(formatter, "at {:?}: expected {}, got {}", self.worst_index, self.expected as f32, self.actual as f32)
    }
}

fn compute_rms(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(|value| value * value).sum::<f64>() / count).sqrt()
}

/// Equal values have no error even at a scale of 0.
fn divide_error(error: f64, scale: f64) -> f64 {
    if error == 0.0 { 0.0 } else { error / scale }
}

pub(super) fn compare_outputs(actual: &Output, expected: &Output) -> Comparison {
    let Output { ref name, column_count, limit, .. } = *expected;
    assert_eq!((&actual.name, actual.values.len()), (name, expected.values.len()), "the runs recorded other outputs");
    let (actual, expected) = (&actual.values, &expected.values);
    let rms = compute_rms(expected.iter().copied());
    let relative_error =
        divide_error(compute_rms(actual.iter().zip(expected).map(|(actual, expected)| actual - expected)), rms);
    // A small element may be a difference of terms as large as its neighbours, and has their error.
    let row_scales: Vec<f64> =
        expected.chunks(column_count).map(|row| compute_rms(row.iter().copied()).max(rms)).collect();
    let (mut worst_index, mut element_error) = (0, 0.0_f64);
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let error = divide_error((actual - expected).abs(), expected.abs() + row_scales[index / column_count]);
        if error > element_error || (error.is_nan() && !element_error.is_nan()) {
            (worst_index, element_error) = (index, error);
        }
    }
    Comparison {
        name: name.clone(),
        passed: relative_error <= limit && element_error <= ELEMENT_MARGIN * limit,
        relative_error,
        relative_error_limit: limit,
        element_error,
        element_error_limit: ELEMENT_MARGIN * limit,
        worst_index: [worst_index / column_count, worst_index % column_count],
        actual: actual[worst_index],
        expected: expected[worst_index],
    }
}
