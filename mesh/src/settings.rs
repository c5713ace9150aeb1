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
    /// The error for the setting `name`, which was given as `value`.
    ///
    /// `expected` ends the sentence "it must be ...", and lists the good values.
    ///
    /// ```
    /// let error = actix_mesh::SettingError::new("DEMO_COLOUR", "red", "green or blue");
    /// assert_eq!(error.to_string(), r#"DEMO_COLOUR is "red", but must be green or blue"#);
    /// ```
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
    const BYTE_ORDER_MARK: char = '\u{feff}';

    let value = value.trim_matches(|c: char| c.is_whitespace() || c == BYTE_ORDER_MARK);
    let within = |quote: char| value.strip_prefix(quote)?.strip_suffix(quote);
    let value = within('"').or_else(|| within('\'')).unwrap_or(value).trim();

    if value.is_empty() { None } else { Some(value) }
}

/// The variable's value without surrounding spaces or quotes; `None` if it is unset or empty.
pub(crate) fn text(name: &str) -> Option<String> {
    let value = env::var_os(name)?;
    tidy(&value.to_string_lossy()).map(str::to_owned)
}

/// Reads the environment variable `name`, as the mesh reads its own settings.
///
/// `parse` gets the value without its surrounding spaces or quotes. If the variable is unset or
/// empty, the result is `Ok(None)`.
///
/// # Errors
///
/// If `parse` gives `None`. The error names the variable and its value, and says that it must be
/// `expected`.
///
/// ```
/// use actix_mesh::plugin::{parse_size, setting};
///
/// let cache = setting("DEMO_CACHE", "a size, such as 64MiB", parse_size)?.unwrap_or(1 << 20);
/// # assert_eq!(cache, 1 << 20);
/// # Ok::<(), actix_mesh::SettingError>(())
/// ```
pub fn setting<T>(
    name: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, SettingError> {
    let Some(value) = text(name) else {
        return Ok(None);
    };

    match parse(&value) {
        Some(parsed) => Ok(Some(parsed)),
        None => Err(SettingError::new(name, value, expected)),
    }
}

/// Splits `1.5 MiB` into a number, which is not negative, and a unit in lower case.
fn number_and_unit(text: &str) -> Option<(f64, String)> {
    let text = text.replace(|c: char| c.is_whitespace() || c == '_', "");
    let unit_at = text.find(char::is_alphabetic).unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_at);

    let number: f64 = number.parse().ok()?;
    (number >= 0.0).then(|| (number, unit.to_lowercase()))
}

/// Parses a number of bytes, such as `4096`, `64k`, `1.5 MiB` or `2GB`.
///
/// `kB`, `MB`, `GB` and `TB` count in thousands, and the other units in 1024s. Case doesn't matter.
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

    let bytes = number * scale as f64;
    (bytes < isize::MAX as f64).then_some(bytes as usize)
}

/// Parses a time, such as `1.5s`, `500 ms`, `2min` or `1h`. A bare number counts seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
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

/// Parses `on`, `yes`, `true` or `1`, and `off`, `no`, `false` or `0`. Case doesn't matter.
pub fn parse_switch(text: &str) -> Option<bool> {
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
