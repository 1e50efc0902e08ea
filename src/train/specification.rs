//! The syntax `NAME[:key=value,...]` of `--optimizer` and `--scheduler`.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

pub struct Specification<'a> {
    pub name: &'a str,
    options: Vec<(&'a str, &'a str)>,
    known_keys: Vec<&'static str>,
}

impl<'a> Specification<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let (name, list) = text.split_once(':').unwrap_or((text, ""));
        let mut options: Vec<(&str, &str)> = Vec::new();
        for option in list.split(',').filter(|option| !option.is_empty()) {
            let (key, value) = option.split_once('=').with_context(|| format!("expected key=value, got {option}"))?;
            ensure!(options.iter().all(|(other, _)| *other != key.trim()), "{key} is given twice");
            options.push((key.trim(), value.trim()));
        }
        Ok(Self { name, options, known_keys: Vec::new() })
    }

    /// Consumes the option `key`, if it is given. `expected` describes the values that `is_valid` accepts.
    pub fn take_option<T: FromStr + Copy>(
        &mut self,
        key: &'static str,
        is_valid: impl Fn(T) -> bool,
        expected: &str,
    ) -> Result<Option<T>> {
        self.known_keys.push(key);
        let Some(index) = self.options.iter().position(|(other, _)| *other == key) else { return Ok(None) };
        let (_, text) = self.options.remove(index);
        let value = text.parse().ok().filter(|&value| is_valid(value));
        value.map(Some).with_context(|| format!("{key} is {text}; expected {expected}"))
    }

    pub fn take_fraction(&mut self, key: &'static str) -> Result<Option<f64>> {
        self.take_option(key, |value: f64| (0.0..=1.0).contains(&value), "a number from 0 to 1")
    }

    /// Fails if an option was not consumed.
    pub fn reject_unknown_keys(self) -> Result<()> {
        match self.options.first() {
            None => Ok(()),
            Some((key, _)) if self.known_keys.is_empty() => bail!("{} has no options, got {key}", self.name),
            Some((key, _)) => bail!("{} has no option {key}; expected {}", self.name, self.known_keys.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_name_the_option() {
        let get_error = |text| {
            let result = Specification::parse(text).and_then(|mut specification| {
                specification.take_fraction("ratio")?;
                specification.reject_unknown_keys()
            });
            result.unwrap_err().to_string()
        };
        assert_eq!(get_error("a:ratio"), "expected key=value, got ratio");
        assert_eq!(get_error("a:ratio=1,ratio=0"), "ratio is given twice");
        assert_eq!(get_error("a:ratio=nan"), "ratio is nan; expected a number from 0 to 1");
        assert_eq!(get_error("a:ratio=1,rate=0"), "a has no option rate; expected ratio");
    }
}
