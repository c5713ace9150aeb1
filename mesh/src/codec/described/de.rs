//! Reads tokens into a type, by the rules of [the module](super).

use serde::{Deserializer, de::Visitor};

use super::{
    access::Variant,
    difference::Difference,
    place::Kind,
    reader::{Read, Reader},
    token::Token,
};
use crate::codec::faults::NO_FIXED_SHAPE;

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
        match self.unwrapped()? {
            Token::Map(len) => self.entries(len, visitor),
            other => Err(Difference::between(other, Token::Map(0))),
        }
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
