//! Reads settings from the environment the way people type them.

use std::{env, time::Duration};

/// A setting whose value makes no sense.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{name} is {value:?}, but must be {expected}")]
pub struct SettingError {
    name: String,
    value: String,
    expected: String,
}

impl SettingError {
    /// `expected` ends the sentence "it must be ...", and lists the good values.
    #[doc(hidden)]
    pub fn new(name: &str, value: impl Into<String>, expected: impl Into<String>) -> Self {
        Self {
            name: name.to_owned(),
            value: value.into(),
            expected: expected.into(),
        }
    }
}

/// Strips the spaces, and the quotes that env files leave in. Empty means unset.
pub(crate) fn tidy(value: &str) -> Option<&str> {
    let value = value.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let unquoted = ['"', '\'']
        .iter()
        .find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote));
    Some(unquoted.unwrap_or(value).trim()).filter(|value| !value.is_empty())
}

/// The variable's value without surrounding spaces or quotes; `None` if it is unset or empty.
pub(crate) fn text(name: &str) -> Option<String> {
    tidy(&env::var_os(name)?.to_string_lossy()).map(str::to_owned)
}

/// Parses an environment variable, without its surrounding spaces or quotes. Empty means unset.
pub fn setting<T>(
    name: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, SettingError> {
    text(name)
        .map(|value| parse(&value).ok_or_else(|| SettingError::new(name, value, expected)))
        .transpose()
}

fn number_and_unit(text: &str) -> Option<(f64, String)> {
    let text: String = text
        .chars()
        .filter(|c| !c.is_whitespace() && *c != '_')
        .collect();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    Some((
        number.parse().ok().filter(|number| *number >= 0.0)?,
        unit.to_lowercase(),
    ))
}

/// Parses `4096`, `64k`, `1.5 MiB` or `2GB`. `kB`, `MB` and `GB` count in thousands, the others in 1024s.
pub fn parse_size(text: &str) -> Option<usize> {
    let (number, unit) = number_and_unit(text)?;
    let scale: u64 = match unit.as_str() {
        "" | "b" => 1,
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "t" | "ti" | "tib" => 1 << 40,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return None,
    };
    Some(number * scale as f64)
        .filter(|bytes| *bytes < isize::MAX as f64)
        .map(|bytes| bytes as usize)
}

/// Parses `30`, `1.5s`, `500 ms` or `2min`.
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    let (number, unit) = number_and_unit(text)?;
    let scale = match unit.as_str() {
        "ms" => 0.001,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3600.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(number * scale).ok()
}

pub(crate) fn parse_switch(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_read_as_typed() {
        assert_eq!(tidy(" \"a b\"\r\n"), Some("a b"));
        assert_eq!(tidy("''"), None);
        assert_eq!(parse_size("1.5 MiB"), Some(3 << 19));
        assert_eq!(parse_size("64K"), Some(65_536));
        assert_eq!(parse_size("2mb"), Some(2_000_000));
        assert_eq!(parse_duration("500 MS"), Some(Duration::from_millis(500)));
        assert_eq!(parse_switch("Yes"), Some(true));
        for bad in ["", "-1", "4 pages", "nan", "1e99", "99999999999t"] {
            assert_eq!(parse_size(bad), None, "{bad}");
        }
    }
}
