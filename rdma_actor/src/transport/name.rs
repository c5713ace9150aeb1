//! The names of the transports. They come from the list in the parent module.

use std::{fmt, str::FromStr};

use actix_mesh::SettingError;
use serde::{Deserialize, Serialize};

macro_rules! define_names {
    ($($(#[$doc:meta])* $variant:ident in $module:ident,)*) => {
        /// A way for bytes to travel.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum Transport {
            $($(#[$doc])* $variant,)*
        }

        impl Transport {
            /// Every transport, in the default order of preference.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Its name in settings and reports.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($module),)*
                }
            }
        }
    };
}

with_transports!(define_names);

impl Transport {
    /// All names as a phrase, with `conjunction` before the last: "a, b or c".
    pub(crate) fn all_names(conjunction: &str) -> String {
        let mut names: Vec<_> = Self::ALL.iter().map(|one| one.name()).collect();
        let last = names.pop().unwrap_or_default();
        format!("{} {conjunction} {last}", names.join(", "))
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = SettingError;

    fn from_str(text: &str) -> Result<Self, SettingError> {
        let typed = text.trim().to_lowercase();
        // People know verbs as "ibverbs" too.
        let without_prefix = typed.strip_prefix("ib").unwrap_or(&typed);

        for &transport in Self::ALL {
            if transport.name() == typed || transport.name() == without_prefix {
                return Ok(transport);
            }
        }
        Err(SettingError::new(
            "the transport",
            text,
            Self::all_names("or"),
        ))
    }
}
