//! How a value differs from the type that reads it, and where.

use std::fmt;

/// A path with more steps is shown by its innermost ones.
const MAX_STEPS: usize = 32;
/// Names in an error come from the peer, and the error goes back to it.
const MAX_TEXT: usize = 1024;

/// The reader's error. It is boxed to keep small the result of every read.
#[derive(Debug)]
pub(super) struct Difference(Box<Parts>);

#[derive(Debug)]
struct Parts {
    what: String,
    /// The way out from where it was found, such as `.kind`, `[2]`, `.items`.
    steps: Vec<String>,
}

fn bounded(text: impl fmt::Display) -> String {
    let mut text = text.to_string();
    text.truncate(text.floor_char_boundary(MAX_TEXT));
    text
}

impl Difference {
    #[cold]
    pub fn new(what: impl fmt::Display) -> Self {
        Self(Box::new(Parts {
            what: bounded(what),
            steps: Vec::new(),
        }))
    }

    #[cold]
    pub fn between(sent: impl fmt::Display, expected: impl fmt::Display) -> Self {
        Self::new(format_args!(
            "{sent} was sent, and the reader has {expected}"
        ))
    }

    /// Adds the next step outwards.
    #[cold]
    pub fn at(mut self, step: impl fmt::Display) -> Self {
        if self.0.steps.len() < MAX_STEPS {
            self.0.steps.push(bounded(step));
        }
        self
    }

    /// The whole text, with the path from the outermost type.
    pub fn within(self, type_name: &str) -> String {
        let path: String = self.0.steps.iter().rev().map(String::as_str).collect();
        if path.is_empty() {
            format!("in {type_name}, {self}")
        } else {
            format!("in {type_name}, at {path}, {self}")
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.what)
    }
}

impl std::error::Error for Difference {}

impl serde::de::Error for Difference {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message)
    }

    fn missing_field(field: &'static str) -> Self {
        Self::new(format_args!(
            "the field `{field}` was not sent, and has no #[serde(default)]"
        ))
    }
}
