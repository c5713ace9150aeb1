//! A position in a stream of tokens, and in the type that they are read into.

use serde::de::DeserializeSeed;

use super::{
    difference::Difference,
    place::{Kind, Place},
    token::{Token, Tokens},
};
use crate::codec::stack::{StackLimit, TOO_DEEP};

pub(super) type Read<T> = Result<T, Difference>;

/// The state of the deserializer.
pub(super) struct Reader<'de> {
    pub tokens: Tokens<'de>,
    stack: StackLimit,
    pub place: Place,
}

impl<'de> Reader<'de> {
    pub fn new(bytes: &'de [u8], place: Place) -> Self {
        Self {
            tokens: Tokens(bytes),
            stack: StackLimit::from_here(),
            place,
        }
    }

    /// Fails if any bytes are left.
    pub fn finish(&self) -> Read<()> {
        match self.tokens.0.len() {
            0 => Ok(()),
            count => Err(Difference::new(format_args!("{count} bytes are left over"))),
        }
    }

    /// Reads a field or an element.
    #[inline]
    pub fn part<S: DeserializeSeed<'de>>(&mut self, kind: Kind, seed: S) -> Read<S::Value> {
        self.place = Place::of::<S::Value>(kind);
        seed.deserialize(self)
    }

    #[inline]
    pub fn token(&mut self) -> Read<Token<'de>> {
        if self.stack.is_exceeded() {
            return Err(Difference::new(TOO_DEEP));
        }
        self.tokens.next()
    }

    /// The next token, looking through newtypes.
    #[inline]
    pub fn unwrapped(&mut self) -> Read<Token<'de>> {
        loop {
            match self.token()? {
                Token::Newtype(name) => self.place.check_unwrapping(name)?,
                token => return Ok(token),
            };
        }
    }

    /// Drops fields that were added to what the reader has as a unit.
    pub fn skip_fields(&mut self, len: usize) -> Read<()> {
        for _ in 0..len {
            // Its name, and then its value.
            self.tokens.skip()?;
            self.tokens.skip()?;
        }
        Ok(())
    }
}
