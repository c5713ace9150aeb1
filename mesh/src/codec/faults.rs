//! The errors that both forms share, so that a type fails alike with every peer.

use crate::Fault;

pub(super) fn unwritable(reason: impl std::fmt::Display) -> Fault {
    Fault::Encoding(format!("can't serialize it ({reason})"))
}

pub(super) fn unreadable(reason: impl std::fmt::Display) -> Fault {
    Fault::Encoding(format!("can't deserialize it ({reason})"))
}

/// Why a field that is left out is an error, in both forms.
pub(super) fn skipped_field(name: &str) -> String {
    format!("the field `{name}` was skipped; remove its skip_serializing_if")
}

/// Why a type that asks what was sent is an error, in both forms.
pub(super) const NO_FIXED_SHAPE: &str =
    "its type has no fixed shape; remove serde's flatten, untagged or tag, or send it as text";
