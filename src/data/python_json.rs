//! Python's `json.dumps`, which chat templates expect from `tojson`.

use std::fmt::Write;

use serde_json::Value;

pub(super) struct JsonStyle {
    pub indent: Option<String>,
    pub item_separator: String,
    pub key_separator: String,
    pub ensure_ascii: bool,
}

impl JsonStyle {
    pub fn format_value(&self, value: &Value) -> String {
        let mut output = String::new();
        self.write_value(&mut output, value, 0);
        output
    }

    fn write_value(&self, output: &mut String, value: &Value, depth: usize) {
        match value {
            Value::Number(number)
                if number.is_f64()
                    && let Some(float) = number.as_f64() =>
            {
                output.push_str(&format_float(float));
            }
            Value::String(text) => self.write_string(output, text),
            Value::Array(items) => self.write_items(output, ['[', ']'], items.iter().map(|item| (None, item)), depth),
            Value::Object(fields) => {
                self.write_items(output, ['{', '}'], fields.iter().map(|(key, item)| (Some(key), item)), depth);
            }
            other => output.push_str(&other.to_string()),
        }
    }

    fn write_items<'a>(
        &self,
        output: &mut String,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Value)>,
        depth: usize,
    ) {
        let item_count = items.len();
        output.push(open);
        for (index, (key, item)) in items.enumerate() {
            self.write_indent(output, depth + 1);
            if let Some(key) = key {
                self.write_string(output, key);
                output.push_str(&self.key_separator);
            }
            self.write_value(output, item, depth + 1);
            if index + 1 < item_count {
                output.push_str(&self.item_separator);
            } else {
                self.write_indent(output, depth);
            }
        }
        output.push(close);
    }

    fn write_indent(&self, output: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            output.push('\n');
            output.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, output: &mut String, text: &str) {
        // serde_json escapes the same characters as Python, in the same way.
        for character in Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    write!(output, "\\u{unit:04x}").expect("writing to a String cannot fail");
                }
            } else {
                output.push(character);
            }
        }
    }
}

/// Python's `repr`. Rust's `Debug` has the same digits and thresholds, but no sign or padding in the exponent.
fn format_float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').map(|(mantissa, exponent)| (mantissa, exponent.parse::<i32>())) {
        Some((mantissa, Ok(exponent))) => format!("{mantissa}e{exponent:+03}"),
        _ => text,
    }
}
