//! Small text and JSON files: configs, indexes and templates.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

pub type JsonObject = serde_json::Map<String, serde_json::Value>;

pub const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Reads a UTF-8 file without its byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.strip_prefix(BYTE_ORDER_MARK).map(str::to_owned).unwrap_or(text))
}

pub fn read_object(path: &Path) -> Result<JsonObject> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("{} is not a JSON object", path.display()))
}

/// Reads an optional file: an absent one is an empty object.
pub fn read_optional_object(path: &Path) -> Result<JsonObject> {
    if path.exists() { read_object(path) } else { Ok(JsonObject::new()) }
}

/// Returns the contents of an indented JSON file.
pub fn format_object(object: &JsonObject) -> Vec<u8> {
    format!("{:#}\n", serde_json::Value::Object(object.clone())).into_bytes()
}

/// Formats a value for an error message, shortened to one line's length.
pub fn abbreviate_value(value: &serde_json::Value) -> String {
    const MAX_CHARACTER_COUNT: usize = 60;
    let text = value.to_string();
    match text.char_indices().nth(MAX_CHARACTER_COUNT) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
