//! Reads tokens into a type, by the rules of [the module](super).

use serde::{
    Deserializer,
    de::{
        DeserializeSeed, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
        value::BorrowedStrDeserializer,
    },
};
use smallvec::SmallVec;

use super::{
    difference::Difference,
    place::{Kind, Place},
    token::{Token, Tokens},
};
use crate::codec::{
    faults::NO_FIXED_SHAPE,
    stack::{StackLimit, TOO_DEEP},
};

type Read<T> = Result<T, Difference>;

/// The deserializer.
pub(super) struct Reader<'de> {
    tokens: Tokens<'de>,
    stack: StackLimit,
    place: Place,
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
    fn part<S: DeserializeSeed<'de>>(&mut self, kind: Kind, seed: S) -> Read<S::Value> {
        self.place = Place::of::<S::Value>(kind);
        seed.deserialize(self)
    }

    #[inline]
    fn token(&mut self) -> Read<Token<'de>> {
        if self.stack.is_exceeded() {
            return Err(Difference::new(TOO_DEEP));
        }
        self.tokens.next()
    }

    /// The next token, looking through newtypes.
    #[inline]
    fn unwrapped(&mut self) -> Read<Token<'de>> {
        loop {
            match self.token()? {
                Token::Newtype(name) => self.place.check_unwrapping(name)?,
                token => return Ok(token),
            };
        }
    }

    /// Has the visitor read the `len` elements that follow.
    fn elements<V: Visitor<'de>>(&mut self, kind: Kind, len: usize, visitor: V) -> Read<V::Value> {
        let mut elements = Elements {
            reader: self,
            kind,
            len,
            done: 0,
        };

        let value = visitor.visit_seq(&mut elements)?;
        check_all_read(elements.done, len)?;
        Ok(value)
    }

    /// Has the visitor read the `len` fields that follow, into a struct whose fields are `ours`.
    fn fields<V: Visitor<'de>>(
        &mut self,
        len: usize,
        ours: &'static [&'static str],
        visitor: V,
    ) -> Read<V::Value> {
        let mut fields = Fields {
            reader: self,
            len,
            done: 0,
            ours,
            known: SmallVec::new(),
            unknown: None,
            current: "",
        };

        let value = visitor.visit_map(&mut fields)?;
        check_all_read(fields.done, len)?;
        Ok(value)
    }

    /// Drops fields that were added to what the reader has as a unit.
    fn skip_fields(&mut self, len: usize) -> Read<()> {
        for _ in 0..len {
            // Its name, and then its value.
            self.tokens.skip()?;
            self.tokens.skip()?;
        }
        Ok(())
    }
}

/// A visitor that stops early would leave tokens behind, to be misread as the next value.
fn check_all_read(done: usize, len: usize) -> Read<()> {
    if done == len {
        Ok(())
    } else {
        Err(Difference::between(format_args!("a length of {len}"), done))
    }
}

macro_rules! scalars {
    ($($method:ident: $token:ident => $visit:ident, $expected:literal;)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
            match self.unwrapped()? {
                Token::$token(value) => visitor.$visit(value),
                other => Err(Difference::between(other, $expected)),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Reader<'de> {
    type Error = Difference;

    scalars! {
        deserialize_bool: Bool => visit_bool, "bool";
        deserialize_u8: U8 => visit_u8, "u8";
        deserialize_u16: U16 => visit_u16, "u16";
        deserialize_u32: U32 => visit_u32, "u32";
        deserialize_u64: U64 => visit_u64, "u64";
        deserialize_u128: U128 => visit_u128, "u128";
        deserialize_i8: I8 => visit_i8, "i8";
        deserialize_i16: I16 => visit_i16, "i16";
        deserialize_i32: I32 => visit_i32, "i32";
        deserialize_i64: I64 => visit_i64, "i64";
        deserialize_i128: I128 => visit_i128, "i128";
        deserialize_f32: F32 => visit_f32, "f32";
        deserialize_f64: F64 => visit_f64, "f64";
        deserialize_char: Char => visit_char, "char";
        deserialize_str: Text => visit_borrowed_str, "a string";
        deserialize_string: Text => visit_borrowed_str, "a string";
        deserialize_identifier: Text => visit_borrowed_str, "a string";
        deserialize_bytes: Bytes => visit_borrowed_bytes, "a byte string";
        deserialize_byte_buf: Bytes => visit_borrowed_bytes, "a byte string";
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        match self.unwrapped()? {
            Token::Unit => visitor.visit_unit(),
            other => Err(Difference::between(other, Token::Unit)),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        match self.unwrapped()? {
            Token::None => visitor.visit_none(),
            Token::Some => visitor.visit_some(self),
            other => Err(Difference::between(other, Token::Some)),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        match self.unwrapped()? {
            Token::List(len) => self.elements(self.place.kind_within(), len, visitor),
            other => Err(Difference::between(other, "a list")),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Read<V::Value> {
        match self.unwrapped()? {
            Token::List(sent) if sent == len => self.elements(Kind::Positional, len, visitor),
            other => Err(Difference::between(other, format_args!("a tuple of {len}"))),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        let len = match self.unwrapped()? {
            Token::Map(len) => len,
            other => return Err(Difference::between(other, Token::Map(0))),
        };

        let mut entries = Elements {
            kind: self.place.kind_within(),
            reader: self,
            len,
            done: 0,
        };

        let value = visitor.visit_map(&mut entries)?;
        check_all_read(entries.done, len)?;
        Ok(value)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Read<V::Value> {
        let ours = Token::Struct(name, 0);
        match self.unwrapped()? {
            sent @ Token::Struct(_, len) => {
                self.place.check_name(sent, ours)?;
                self.skip_fields(len)?;
                visitor.visit_unit()
            }
            other => Err(Difference::between(other, ours)),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Read<V::Value> {
        let before = self.tokens;
        match self.token()? {
            sent @ Token::Newtype(_) => self.place.check_name(sent, Token::Newtype(name))?,
            bare => {
                self.place.check_wrapping(bare, name)?;
                // The token belongs to the value inside, which will read it again.
                self.tokens = before;
            }
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        len: usize,
        visitor: V,
    ) -> Read<V::Value> {
        let ours = Token::TupleStruct(name, len);
        match self.unwrapped()? {
            sent @ Token::TupleStruct(_, sent_len) if sent_len == len => {
                self.place.check_name(sent, ours)?;
                self.elements(Kind::Positional, len, visitor)
            }
            other => Err(Difference::between(other, ours)),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Read<V::Value> {
        let ours = Token::Struct(name, fields.len());
        match self.unwrapped()? {
            sent @ Token::Struct(_, len) => {
                self.place.check_name(sent, ours)?;
                self.fields(len, fields, visitor)
            }
            other => Err(Difference::between(other, ours)),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Read<V::Value> {
        match self.unwrapped()? {
            sent @ Token::Enum(_) => self.place.check_name(sent, Token::Enum(name))?,
            other => return Err(Difference::between(other, Token::Enum(name))),
        }

        let sent = self.token()?;
        match sent {
            Token::Newtype(name) | Token::TupleStruct(name, _) | Token::Struct(name, _) => visitor
                .visit_enum(Variant {
                    reader: self,
                    name,
                    sent,
                }),
            other => Err(Difference::between(other, "a variant")),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        self.tokens.skip()?;
        visitor.visit_unit()
    }

    /// Serde would buffer the value and convert it by its own lenient rules.
    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Read<V::Value> {
        Err(Difference::new(NO_FIXED_SHAPE))
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// The elements of a list, or the entries of a map.
struct Elements<'a, 'de> {
    reader: &'a mut Reader<'de>,
    kind: Kind,
    len: usize,
    done: usize,
}

impl<'de> SeqAccess<'de> for Elements<'_, 'de> {
    type Error = Difference;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<Option<S::Value>> {
        let index = self.done;
        if index == self.len {
            return Ok(None);
        }
        self.done += 1;

        match self.reader.part(self.kind, seed) {
            Ok(element) => Ok(Some(element)),
            Err(difference) => Err(difference.at(format_args!("[{index}]"))),
        }
    }

    fn size_hint(&self) -> Option<usize> {
        Some((self.len - self.done).min(self.reader.tokens.0.len()))
    }
}

impl<'de> MapAccess<'de> for Elements<'_, 'de> {
    type Error = Difference;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<Option<S::Value>> {
        if self.done == self.len {
            return Ok(None);
        }
        self.done += 1;

        let key = self.reader.part(Kind::Positional, seed);
        key.map(Some).map_err(|difference| difference.at("[key]"))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<S::Value> {
        let value = self.reader.part(self.kind, seed);
        value.map_err(|difference| difference.at("[value]"))
    }

    fn size_hint(&self) -> Option<usize> {
        SeqAccess::size_hint(self)
    }
}

/// The fields of a struct.
struct Fields<'a, 'de> {
    reader: &'a mut Reader<'de>,
    len: usize,
    done: usize,
    ours: &'static [&'static str],
    /// Those of `ours` that have come.
    known: SmallVec<[&'de str; 8]>,
    /// One that has come, and that the reader lacks.
    unknown: Option<&'de str>,
    /// The name of the field that is being read.
    current: &'de str,
}

impl Fields<'_, '_> {
    /// A renamed field with a default, as every `Option` has, would silently lose its value.
    fn check_none_renamed(&self) -> Read<()> {
        let Some(unknown) = self.unknown else {
            return Ok(());
        };

        match self.ours.iter().find(|ours| !self.known.contains(ours)) {
            Some(missing) => Err(Difference::new(format_args!(
                "the field `{unknown}` was sent, and the reader has `{missing}` instead; \
                 if it was only renamed, keep its name with #[serde(rename)]"
            ))),
            None => Ok(()),
        }
    }
}

impl<'de> MapAccess<'de> for Fields<'_, 'de> {
    type Error = Difference;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<Option<S::Value>> {
        if self.done == self.len {
            self.check_none_renamed()?;
            return Ok(None);
        }

        self.current = match self.reader.token()? {
            Token::Text(name) => name,
            other => return Err(Difference::between(other, "a field's name")),
        };

        let is_in_place = self.ours.get(self.done) == Some(&self.current);
        if is_in_place || self.ours.contains(&self.current) {
            self.known.push(self.current);
        } else {
            self.unknown = Some(self.current);
        }
        self.done += 1;

        seed.deserialize(BorrowedStrDeserializer::new(self.current))
            .map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<S::Value> {
        let value = self.reader.part(Kind::Named, seed);
        value.map_err(|difference| difference.at(format_args!(".{}", self.current)))
    }
}

/// One variant of an enum, whose token has been read.
struct Variant<'a, 'de> {
    reader: &'a mut Reader<'de>,
    name: &'de str,
    sent: Token<'de>,
}

impl<'de> Variant<'_, 'de> {
    fn contents<T>(self, read: impl FnOnce(&mut Reader<'de>) -> Read<T>) -> Read<T> {
        read(self.reader).map_err(|difference| difference.at(format_args!("::{}", self.name)))
    }
}

impl<'de> EnumAccess<'de> for Variant<'_, 'de> {
    type Error = Difference;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Read<(S::Value, Self)> {
        let variant = seed.deserialize(BorrowedStrDeserializer::new(self.name))?;
        Ok((variant, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_, 'de> {
    type Error = Difference;

    fn unit_variant(self) -> Read<()> {
        match self.sent {
            Token::Struct(_, len) => self.reader.skip_fields(len),
            other => Err(Difference::between(other, "a variant with no fields")),
        }
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Read<S::Value> {
        match self.sent {
            Token::Newtype(_) => self.contents(|reader| reader.part(Kind::Named, seed)),
            other => Err(Difference::between(other, Token::Newtype(self.name))),
        }
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Read<V::Value> {
        let ours = Token::TupleStruct(self.name, len);
        if self.sent != ours {
            return Err(Difference::between(self.sent, ours));
        }
        self.contents(|reader| reader.elements(Kind::Positional, len, visitor))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Read<V::Value> {
        match self.sent {
            Token::Struct(_, len) => self.contents(|reader| reader.fields(len, fields, visitor)),
            other => Err(Difference::between(
                other,
                Token::Struct(self.name, fields.len()),
            )),
        }
    }
}
