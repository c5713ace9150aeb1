//! Whether a type's name may differ from the reader's, which depends on where it stands.

use super::{difference::Difference, token::Token};

/// Where the reader is.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// The Rust type of the nearest field or element, such as `Option<shapes::Range>`.
    rust_type: &'static str,
    kind: Kind,
}

/// What, apart from its own name, says that the value at a place is the one meant.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// The top of a message, which has a name of its own in `remote!`.
    Message,
    /// The name of a field or a variant says what is here, or there is nothing else to confuse it
    /// with.
    Named,
    /// Only its position in a tuple, or as a key, does, so another name may mean that two have
    /// traded places.
    Positional,
}

impl Place {
    pub fn of<T>(kind: Kind) -> Self {
        Self {
            rust_type: std::any::type_name::<T>(),
            kind,
        }
    }

    /// The kind of place that the elements of a list here have.
    pub fn kind_within(self) -> Kind {
        match self.kind {
            Kind::Message => Kind::Named,
            kind => kind,
        }
    }

    /// Whether `name` occurs in the Rust type here.
    ///
    /// A type with `#[serde(try_from)]` is written under its own name, and read under that of its
    /// helper.
    fn holds(self, name: &str) -> bool {
        let mut words = self
            .rust_type
            .split(|c: char| !c.is_alphanumeric() && c != '_');
        !name.is_empty() && words.any(|word| word == name)
    }

    /// Checks the name of a type, given that of the reader's.
    pub fn check_name(self, sent: Token<'_>, ours: Token<'_>) -> Result<(), Difference> {
        let is_same = sent.name() == ours.name() || self.holds(sent.name());
        let is_the_message = self.kind == Kind::Message && self.holds(ours.name());
        let may_be_renamed = self.kind != Kind::Positional && have_named_parts(sent, ours);
        if is_same || is_the_message || may_be_renamed {
            return Ok(());
        }

        let difference = Difference::between(sent, ours);
        Err(Difference::new(format_args!(
            "{difference}; if it was only renamed, keep its name with #[serde(rename)]"
        )))
    }

    /// Checks a newtype that was sent where the reader has none.
    pub fn check_unwrapping(self, name: &str) -> Result<(), Difference> {
        if self.kind != Kind::Positional || self.holds(name) {
            return Ok(());
        }
        Err(Difference::between(Token::Newtype(name), self.rust_type))
    }

    /// Checks a value that was sent bare where the reader has a newtype.
    pub fn check_wrapping(self, sent: Token<'_>, name: &str) -> Result<(), Difference> {
        if self.kind != Kind::Positional {
            return Ok(());
        }
        Err(Difference::between(sent, Token::Newtype(name)))
    }
}

/// Whether the names of their fields or variants will show if the two types differ.
fn have_named_parts(sent: Token<'_>, ours: Token<'_>) -> bool {
    if is_range(sent) && is_range(ours) {
        return false;
    }
    matches!(
        (sent, ours),
        (Token::Enum(_), Token::Enum(_)) | (Token::Struct(_, 1..), Token::Struct(_, 1..))
    )
}

/// The standard library's two kinds of range have the same fields.
fn is_range(token: Token<'_>) -> bool {
    matches!(token.name(), "Range" | "RangeInclusive")
}
