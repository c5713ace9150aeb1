//! The choice between the two forms.

use serde::{Serialize, de::DeserializeOwned};

use super::{
    build, compact,
    described::{self, Naming},
    payload::{Payload, Writer},
};
use crate::{Fault, ProcId};

/// How a user's value is written.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// With no names, for a proc of this build.
    Compact,
    /// With every name and type, for any other proc.
    Described,
}

impl Form {
    /// The form of messages from this process to `peer`.
    pub fn towards(peer: ProcId) -> Self {
        if build::is_ours(peer) {
            Self::Compact
        } else {
            Self::Described
        }
    }

    /// Serializes a reply.
    pub fn encode<T: Serialize>(self, value: &T) -> Result<Payload, Fault> {
        let mut out = Writer::default();
        match self {
            Self::Compact => compact::write(value, &mut out)?,
            Self::Described => described::write(value, &mut out)?,
        }
        Ok(out.finish())
    }

    /// Deserializes a reply.
    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, Fault> {
        match self {
            Self::Compact => compact::read(bytes),
            Self::Described => described::read(bytes, Naming::ByType),
        }
    }
}
