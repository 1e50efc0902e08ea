//! Arrays of little-endian integers in a file.

use anyhow::{Context, Result, bail};

#[derive(Clone, Copy)]
pub struct IntegerArray<'a> {
    bytes: &'a [u8],
    element_size: usize,
    is_signed: bool,
}

impl<'a> IntegerArray<'a> {
    /// `dtype` is a NumPy name or a PyTorch storage class.
    pub fn new(bytes: &'a [u8], dtype: &str) -> Result<Self> {
        let (element_size, is_signed) = match dtype {
            "bool" | "uint8" | "BoolStorage" | "ByteStorage" => (1, false),
            "int8" | "CharStorage" => (1, true),
            "uint16" => (2, false),
            "int16" | "ShortStorage" => (2, true),
            "uint32" => (4, false),
            "int32" | "IntStorage" => (4, true),
            "int64" | "LongStorage" => (8, true),
            _ => bail!("the dtype is {dtype}; expected bool or an integer type"),
        };
        Ok(Self { bytes, element_size, is_signed })
    }

    pub fn get_length(self) -> usize {
        self.bytes.len() / self.element_size
    }

    pub fn slice(self, start: usize, length: usize) -> Result<Self> {
        let [start_offset, byte_count] = [start, length].map(|count| count.saturating_mul(self.element_size));
        let bytes = self.bytes.get(start_offset..start_offset.saturating_add(byte_count));
        let describe =
            || format!("the data is truncated: it has {} values, and {length} are declared", self.get_length());
        Ok(Self { bytes: bytes.with_context(describe)?, ..self })
    }

    pub fn list_values(self) -> impl Iterator<Item = i64> {
        self.bytes.chunks_exact(self.element_size).map(move |bytes| decode_integer(bytes, self.is_signed))
    }
}

/// Decodes at most 8 bytes.
pub(super) fn decode_integer(bytes: &[u8], is_signed: bool) -> i64 {
    let is_negative = is_signed && bytes.last().is_some_and(|&byte| byte >= 0x80);
    bytes.iter().rev().fold(-i64::from(is_negative), |value, &byte| value << 8 | i64::from(byte))
}
