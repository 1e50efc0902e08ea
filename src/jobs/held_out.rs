//! Splits held-out rows off the training rows.

use crate::random::{Purpose, RandomKey};

/// With fewer rows, none is held out by default.
const MIN_ROW_COUNT: usize = 200;

/// Returns `fraction` of `count`, rounded up.
pub fn apply_fraction(fraction: f64, count: usize) -> usize {
    // The factor keeps a product such as 0.07 x 100, which rounds to just above 7, from becoming 8.
    (fraction * count as f64 * (1.0 - 1e-12)).ceil() as usize
}

/// A job's split if `--eval-fraction` is absent.
#[derive(Clone, Copy)]
pub struct DefaultSplit {
    pub fraction: f64,
    pub max_row_count: usize,
}

impl DefaultSplit {
    fn count_rows(self, row_count: usize, fraction: Option<f64>) -> usize {
        match fraction {
            Some(fraction) => apply_fraction(fraction, row_count),
            None if row_count < MIN_ROW_COUNT => 0,
            None => apply_fraction(self.fraction, row_count).min(self.max_row_count),
        }
    }

    /// Removes and returns a random sample of `rows`. Both parts keep their order.
    pub fn take_rows<T>(self, rows: &mut Vec<T>, fraction: Option<f64>, seed: u64) -> Vec<T> {
        let count = self.count_rows(rows.len(), fraction);
        let mut is_taken: Vec<bool> = (0..rows.len()).map(|index| index < count).collect();
        RandomKey::derive(seed, Purpose::HeldOutRows, 0, 0, 0).shuffle(&mut is_taken);
        let mut is_taken = is_taken.into_iter();
        rows.extract_if(.., |_| is_taken.next() == Some(true)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPLIT: DefaultSplit = DefaultSplit { fraction: 0.05, max_row_count: 64 };

    #[test]
    fn default_holds_out_a_fraction_of_at_least_200_rows_up_to_a_limit() {
        assert_eq!([199, 200, 201, 2000].map(|count| SPLIT.count_rows(count, None)), [0, 10, 11, 64]);
    }

    #[test]
    fn explicit_fraction_rounds_up_and_has_no_limit() {
        let cases = [(100, 0.07), (10, 0.01), (2000, 0.5), (2000, 0.0)];
        assert_eq!(cases.map(|(count, fraction)| SPLIT.count_rows(count, Some(fraction))), [7, 1, 1000, 0]);
    }
}
