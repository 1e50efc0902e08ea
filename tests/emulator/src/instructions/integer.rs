//! Integer arithmetic. Division by zero, which PTX leaves unspecified, gives all ones.

use super::{dispatch_integer, map_binary, map_ternary, map_unary, reject_instruction};
use crate::error::Result;
use crate::execution::Action;
use crate::ptx::{Decoder, Type};

/// The forms of `mul` and `mad` that need the product in `$wide`.
macro_rules! decode_full_product {
    ($decoder:ident, $mode:ident, $narrow:ty, $wide:ty) => {{
        let multiply = |left: $narrow, right: $narrow| <$wide>::from(left) * <$wide>::from(right);
        let multiply_high = move |left, right| (multiply(left, right) >> <$narrow>::BITS) as $narrow;
        match ($decoder.mnemonic, $mode) {
            ("mul", "wide") => map_binary($decoder, multiply),
            ("mul", _) => map_binary($decoder, multiply_high),
            (_, "wide") => map_ternary($decoder, move |left, right, sum| multiply(left, right).wrapping_add(sum)),
            _ => map_ternary($decoder, move |left, right, sum| multiply_high(left, right).wrapping_add(sum)),
        }
    }};
}

fn decode_product(decoder: &mut Decoder, value_type: Type) -> Result<Action> {
    let mode = decoder.require_any(&["lo", "hi", "wide"])?;
    match (value_type, decoder.mnemonic, mode) {
        (_, "mul", "lo") => dispatch_integer!(value_type, T => map_binary(decoder, T::wrapping_mul)),
        (_, "mad", "lo") => dispatch_integer!(value_type, T => {
            map_ternary(decoder, |left: T, right: T, sum: T| left.wrapping_mul(right).wrapping_add(sum))
        }),
        (Type::Unsigned(16), ..) => decode_full_product!(decoder, mode, u16, u32),
        (Type::Signed(16), ..) => decode_full_product!(decoder, mode, i16, i32),
        (Type::Unsigned(32), ..) => decode_full_product!(decoder, mode, u32, u64),
        (Type::Signed(32), ..) => decode_full_product!(decoder, mode, i32, i64),
        (Type::Unsigned(64), "mul", "hi") => {
            map_binary(decoder, |left: u64, right: u64| ((u128::from(left) * u128::from(right)) >> 64) as u64)
        }
        (Type::Signed(64), "mul", "hi") => {
            map_binary(decoder, |left: i64, right: i64| ((i128::from(left) * i128::from(right)) >> 64) as i64)
        }
        _ => reject_instruction(),
    }
}

pub fn decode_arithmetic(decoder: &mut Decoder, value_type: Type) -> Result<Action> {
    match decoder.mnemonic {
        "mul" | "mad" => decode_product(decoder, value_type),
        "abs" => dispatch_integer!(value_type, T => map_unary(decoder, T::wrapping_abs);
            Signed 16 i16, Signed 32 i32, Signed 64 i64),
        mnemonic => dispatch_integer!(value_type, T => match mnemonic {
            "add" => map_binary(decoder, T::wrapping_add),
            "sub" => map_binary(decoder, T::wrapping_sub),
            "div" => map_binary(decoder, |left: T, right: T| left.checked_div(right).unwrap_or(!0)),
            "rem" => map_binary(decoder, |left: T, right: T| left.checked_rem(right).unwrap_or(!0)),
            "min" => map_binary(decoder, <T as Ord>::min),
            "max" => map_binary(decoder, <T as Ord>::max),
            "neg" => map_unary(decoder, T::wrapping_neg),
            _ => reject_instruction(),
        }),
    }
}
