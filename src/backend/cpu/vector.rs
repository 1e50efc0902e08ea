//! Loops over slices, compiled for each instruction set and selected at run time.
//!
//! Only reductions use algebraic operations, and their loops store nothing: otherwise the compiler's run-time
//! aliasing checks could make the order of a sum depend on addresses.

use std::sync::LazyLock;

use half::bf16;
use pulp::Arch;

use crate::backend::DType;

#[inline(always)]
pub fn get_arch() -> Arch {
    static ARCH: LazyLock<Arch> = LazyLock::new(Arch::new);
    *ARCH
}

/// The bound makes the closure a plain `FnOnce`. Otherwise it is called through a shim that may not be inlined, and
/// is then compiled for the baseline instruction set.
#[inline(always)]
pub fn dispatch_closure<T>(closure: impl FnOnce() -> T) -> T {
    get_arch().dispatch(closure)
}

/// Runs a block with the best instruction set. Functions that it calls benefit only if they are inlined.
macro_rules! vectorize {
    ($body:expr) => {
        $crate::backend::cpu::vector::dispatch_closure(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorize;

/// A storage type of floats. The conversions have no branch, unlike those of `half`, so they vectorize.
pub trait Element: bytemuck::Pod + Send + Sync {
    fn widen(self) -> f32;
    fn round_from(value: f32) -> Self;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn round_from(value: f32) -> Self {
        value
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn round_from(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = if value.is_nan() { bits | 0x40_0000 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
        Self::from_bits((rounded >> 16) as u16)
    }
}

pub fn convert<T: Element, U: Element>(output: &mut [T], input: &[U]) {
    assert_eq!(output.len(), input.len(), "output and input lengths differ");
    vectorize!({
        for (output, value) in output.iter_mut().zip(input) {
            *output = T::round_from(value.widen());
        }
    });
}

/// Rounds each value to the nearest one that `dtype` can store.
pub fn round_values(values: &mut [f32], dtype: DType) {
    if dtype == DType::Bf16 {
        vectorize!({
            for value in values {
                *value = bf16::round_from(*value).widen();
            }
        });
    }
}

/// `output += factor * input`.
#[inline(always)]
pub fn add_scaled_inline<T: Element>(output: &mut [f32], input: &[T], factor: f32) {
    for (output, value) in output.iter_mut().zip(input) {
        *output += factor * value.widen();
    }
}

/// `output += factor * input`.
pub fn add_scaled(output: &mut [f32], input: &[f32], factor: f32) {
    assert_eq!(output.len(), input.len(), "output and input lengths differ");
    vectorize!(add_scaled_inline(output, input, factor));
}

pub fn scale_values(values: &mut [f32], factor: f32) {
    vectorize!(values.iter_mut().for_each(|value| *value *= factor));
}

/// Returns the sum of `terms`, in an order that vectorizes.
#[inline(always)]
pub fn sum_terms(terms: impl Iterator<Item = f32>) -> f32 {
    let mut sum = 0.0_f32;
    for term in terms {
        sum = sum.algebraic_add(term);
    }
    sum
}

pub fn compute_dot(left: &[f32], right: &[f32]) -> f32 {
    assert_eq!(left.len(), right.len(), "left and right lengths differ");
    vectorize!(sum_terms(left.iter().zip(right).map(|(left, right)| left.algebraic_mul(*right))))
}

pub fn find_max(values: &[f32]) -> f32 {
    // This involution maps floats to integers of the same order, whose maximum vectorizes.
    let flip_negative = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let max_key = vectorize!({
        let mut max_key = i32::MIN;
        for value in values {
            max_key = max_key.max(flip_negative(value.to_bits() as i32));
        }
        max_key
    });
    f32::from_bits(flip_negative(max_key) as u32)
}

/// Returns the lowest index of the maximum, or 0 if the maximum is NaN.
pub fn find_argmax(values: &[f32]) -> usize {
    let max = find_max(values);
    values.iter().position(|&value| value == max).unwrap_or(0)
}

/// Replaces each value by `exp(scale * (value - max))`. Returns `max` and the sum of the results.
pub fn exponentiate(values: &mut [f32], scale: f32) -> (f32, f32) {
    let max = find_max(values);
    vectorize!({
        for value in values.iter_mut() {
            *value = compute_exp(scale * (*value - max));
        }
        (max, sum_terms(values.iter().copied()))
    })
}

/// ln 2 as a part whose products with small integers are exact, and the rest.
const LN_2_PARTS: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);

/// e^x by a Taylor polynomial after range reduction: 0 below -87, saturated above 88, NaN for NaN.
#[inline(always)]
pub fn compute_exp(x: f32) -> f32 {
    // Adding this rounds to an integer, which lands in the low bits.
    const SHIFT: f32 = (3 << 22) as f32;
    let clamped = x.clamp(-87.0, 88.0);
    let shifted = clamped * std::f32::consts::LOG2_E + SHIFT;
    let exponent = shifted - SHIFT;
    let reduced = clamped - exponent * LN_2_PARTS.0 - exponent * LN_2_PARTS.1;
    let mut polynomial = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        polynomial = polynomial * reduced + coefficient;
    }
    let power_of_two = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { polynomial * power_of_two }
}

/// ln x for a positive normal x, from the series of atanh.
#[inline(always)]
pub fn compute_ln(x: f32) -> f32 {
    let bits = x.to_bits() as i32;
    let exponent = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa = f32::from_bits(bits.wrapping_sub(exponent << 23) as u32);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let mut polynomial = 2.0 / 9.0;
    for coefficient in [2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0] {
        polynomial = polynomial * (ratio * ratio) + coefficient;
    }
    exponent as f32 * LN_2_PARTS.0 + (exponent as f32 * LN_2_PARTS.1 + polynomial * ratio)
}
