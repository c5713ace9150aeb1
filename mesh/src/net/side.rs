//! The two ends of a connection.

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Dialling,
    Accepting,
}

impl Side {
    /// Goes into what this side signs, so that a proof can't be reflected back at its maker.
    pub fn label(self) -> &'static [u8] {
        match self {
            Self::Dialling => b"dial",
            Self::Accepting => b"accept",
        }
    }
}
