//! Logic, shifts and bit fields.

use super::{dispatch_integer, map_binary, map_quaternary, map_ternary, map_unary, reject_instruction};
use crate::error::Result;
use crate::execution::Action;
use crate::ptx::{Decoder, Type};

pub fn decode_logic(decoder: &mut Decoder) -> Result<Action> {
    let value_type = decoder.take_type()?;
    if decoder.mnemonic == "lop3" {
        return map_quaternary(decoder, |first: u32, second: u32, third: u32, table: u32| {
            let select = |value: u32, is_set: u32| if is_set != 0 { value } else { !value };
            (0..8).fold(0, |result, row| {
                let minterm = select(first, row & 4) & select(second, row & 2) & select(third, row & 1);
                result | (minterm & (table >> row & 1).wrapping_neg())
            })
        });
    }
    // Readers ignore the bits above their type, so narrower types need no code of their own.
    dispatch_integer!(Type::Unsigned(value_type.get_bit_count().max(32)), T => match decoder.mnemonic {
        "and" => map_binary(decoder, |left: T, right: T| left & right),
        "or" => map_binary(decoder, |left: T, right: T| left | right),
        "xor" => map_binary(decoder, |left: T, right: T| left ^ right),
        _ => map_unary(decoder, |value: T| !value),
    }; Unsigned 32 u32, Unsigned 64 u64)
}

/// Byte `index` of the result is byte `selector[index]` of `high:low`, or that byte's sign if bit 3 is set.
#[inline(always)]
fn permute_bytes(low: u32, high: u32, selectors: u32) -> u32 {
    (0..4).fold(0, |result, index| {
        let selector = selectors >> (4 * index);
        let byte = (if selector & 4 == 0 { low } else { high }) >> (8 * (selector & 3)) & 0xFF;
        result | (if selector & 8 == 0 { byte } else { (byte >> 7) * 0xFF }) << (8 * index)
    })
}

fn decode_funnel_shift(decoder: &mut Decoder) -> Result<Action> {
    let is_left = decoder.require_any(&["l", "r"])? == "l";
    let is_clamped = decoder.require_any(&["clamp", "wrap"])? == "clamp";
    map_ternary(decoder, move |low: u32, high: u32, count: u32| {
        let count = if is_clamped { count.min(32) } else { count & 31 };
        ((u64::from(high) << 32 | u64::from(low)) >> if is_left { 32 - count } else { count }) as u32
    })
}

pub fn decode_bit_operation(decoder: &mut Decoder) -> Result<Action> {
    let value_type = decoder.take_type()?;
    match decoder.mnemonic {
        "shl" => dispatch_integer!(value_type, T => map_binary(decoder, T::unbounded_shl)),
        "shr" => dispatch_integer!(value_type, T => map_binary(decoder, T::unbounded_shr)),
        "shf" => decode_funnel_shift(decoder),
        "prmt" => map_ternary(decoder, permute_bytes),
        "bfe" => dispatch_integer!(value_type, T => map_ternary(decoder, |value: T, start: u32, length: u32| {
            let unused_bit_count = T::BITS.saturating_sub(length & 0xFF);
            value.unbounded_shr(start & 0xFF).unbounded_shl(unused_bit_count).unbounded_shr(unused_bit_count)
        }); Unsigned 32 u32, Signed 32 i32, Unsigned 64 u64, Signed 64 i64),
        mnemonic => dispatch_integer!(value_type, T => match mnemonic {
            "popc" => map_unary(decoder, T::count_ones),
            "clz" => map_unary(decoder, T::leading_zeros),
            "brev" => map_unary(decoder, T::reverse_bits),
            "bfind" if decoder.take("shiftamt") => {
                map_unary(decoder, |value: T| if value == 0 { u32::MAX } else { value.leading_zeros() })
            }
            "bfind" => map_unary(decoder, |value: T| value.checked_ilog2().unwrap_or(u32::MAX)),
            "bfi" => map_quaternary(decoder, |field: T, base: T, start: u32, length: u32| {
                let field_mask = (!T::MAX.unbounded_shl(length & 0xFF)).unbounded_shl(start & 0xFF);
                (base & !field_mask) | (field.unbounded_shl(start & 0xFF) & field_mask)
            }),
            _ => reject_instruction(),
        }; Unsigned 32 u32, Unsigned 64 u64),
    }
}
