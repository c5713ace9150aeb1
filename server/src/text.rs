//! Tables, and other people's text, for a terminal.

use comfy_table::{Table, presets::NOTHING};

/// The text with all that a terminal would act on, or would hide, written out.
pub(crate) fn escaped(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

pub(crate) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

pub(crate) fn table(
    header: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
    if_empty: &str,
) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(header).add_rows(rows);

    if table.is_empty() {
        return format!("{if_empty}\n");
    }
    format!("{}\n", table.trim_fmt())
}
