//! An index of the kernels and variables of a PTX module. Kernels are parsed on demand.

use std::collections::HashMap;
use std::ops::Range;

use super::decoder::{Kernel, decode_kernel};
use super::parser::{Variable, parse_kernel, parse_variable, strip_comment};
use crate::error::{Result, add_location};

struct KernelSource {
    first_line: usize,
    byte_range: Range<usize>,
}

pub struct Module {
    text: String,
    kernels: HashMap<String, KernelSource>,
    variables: Vec<Variable>,
}

impl Module {
    pub fn new(text: String) -> Result<Self> {
        let (mut kernels, mut variables) = (HashMap::new(), Vec::new());
        let (mut offset, mut depth) = (0, 0_usize);
        let mut open_kernel = None;
        for (line_index, line) in text.split_inclusive('\n').enumerate() {
            let code = strip_comment(line).trim();
            if depth == 0 && open_kernel.is_none() {
                let has_state_space = |word| matches!(word, ".shared" | ".const" | ".global");
                if let Some((_, rest)) = code.split_once(".entry") {
                    open_kernel = Some((rest.split('(').next().unwrap_or(rest).trim(), line_index + 1, offset));
                } else if code.ends_with(';') && code.split_whitespace().take(2).any(has_state_space) {
                    variables.push(parse_variable(code.trim_end_matches(';'))?);
                }
            }
            offset += line.len();
            let count_bytes = |expected| code.bytes().filter(|&byte| byte == expected).count();
            let closing_count = count_bytes(b'}');
            depth = (depth + count_bytes(b'{')).saturating_sub(closing_count);
            if let Some((name, first_line, start)) = open_kernel.take_if(|_| depth == 0 && closing_count > 0) {
                kernels.insert(name.to_owned(), KernelSource { first_line, byte_range: start..offset });
            }
        }
        Ok(Self { text, kernels, variables })
    }

    pub fn has_kernel(&self, name: &str) -> bool {
        self.kernels.contains_key(name)
    }

    pub fn decode_kernel(&self, name: &str) -> Result<Kernel> {
        let source = &self.kernels[name];
        let lines: Vec<&str> = self.text[source.byte_range.clone()].lines().map(strip_comment).collect();
        parse_kernel(&lines.join("\n"), source.first_line)
            .and_then(|parsed| decode_kernel(name, &parsed, &self.variables))
            .map_err(|error| add_location(error, &format!("kernel {name}")))
    }
}
