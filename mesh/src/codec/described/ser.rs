//! Writes a value as tokens.

use serde::{
    Serialize, Serializer,
    ser::{self, Error as _},
};

use super::token::Token;
use crate::{
    Fault,
    codec::{
        faults::{NO_FIXED_SHAPE, skipped_field, unwritable},
        payload::Writer,
    },
};

/// The fault is boxed to keep small the result of every write.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(super) struct Error(pub Box<Fault>);

impl ser::Error for Error {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self(Box::new(unwritable(message)))
    }
}

type Written<T = ()> = Result<T, Error>;

/// The serializer. It also serves as its own state within lists, maps and structs.
pub(super) struct Describer<'a>(pub &'a mut Writer);

impl Describer<'_> {
    #[inline]
    fn put(self, token: Token<'_>) -> Written<Self> {
        match token.write(self.0) {
            Ok(()) => Ok(self),
            Err(_) => Err(Error(Box::new(Fault::TooLarge))),
        }
    }
}

macro_rules! scalars {
    ($($method:ident($type:ty) as $token:ident)*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Written {
            self.put(Token::$token(value)).map(drop)
        }
    )*};
}

impl Serializer for Describer<'_> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    scalars! {
        serialize_bool(bool) as Bool
        serialize_u8(u8) as U8
        serialize_u16(u16) as U16
        serialize_u32(u32) as U32
        serialize_u64(u64) as U64
        serialize_u128(u128) as U128
        serialize_i8(i8) as I8
        serialize_i16(i16) as I16
        serialize_i32(i32) as I32
        serialize_i64(i64) as I64
        serialize_i128(i128) as I128
        serialize_f32(f32) as F32
        serialize_f64(f64) as F64
        serialize_char(char) as Char
        serialize_str(&str) as Text
        serialize_bytes(&[u8]) as Bytes
    }

    fn serialize_unit(self) -> Written {
        self.put(Token::Unit).map(drop)
    }

    fn serialize_none(self) -> Written {
        self.put(Token::None).map(drop)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Written {
        value.serialize(self.put(Token::Some)?)
    }

    fn serialize_seq(self, len: Option<usize>) -> Written<Self> {
        let len = len.ok_or_else(|| Error::custom("a sequence doesn't tell its length"))?;
        self.put(Token::List(len))
    }

    fn serialize_tuple(self, len: usize) -> Written<Self> {
        self.put(Token::List(len))
    }

    fn serialize_map(self, len: Option<usize>) -> Written<Self> {
        let len = len.ok_or_else(|| Error::custom(NO_FIXED_SHAPE))?;
        self.put(Token::Map(len))
    }

    fn serialize_unit_struct(self, name: &'static str) -> Written {
        self.put(Token::Struct(name, 0)).map(drop)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Written {
        value.serialize(self.put(Token::Newtype(name))?)
    }

    fn serialize_tuple_struct(self, name: &'static str, len: usize) -> Written<Self> {
        self.put(Token::TupleStruct(name, len))
    }

    fn serialize_struct(self, name: &'static str, len: usize) -> Written<Self> {
        self.put(Token::Struct(name, len))
    }

    fn serialize_unit_variant(self, name: &'static str, _: u32, variant: &'static str) -> Written {
        self.put(Token::Enum(name))?.serialize_unit_struct(variant)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Written {
        self.put(Token::Enum(name))?
            .serialize_newtype_struct(variant, value)
    }

    fn serialize_tuple_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Written<Self> {
        self.put(Token::Enum(name))?
            .serialize_tuple_struct(variant, len)
    }

    fn serialize_struct_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Written<Self> {
        self.put(Token::Enum(name))?.serialize_struct(variant, len)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! by_position {
    ($($state:ident: $($method:ident)+;)*) => {$(
        impl ser::$state for Describer<'_> {
            type Ok = ();
            type Error = Error;

            $(
                #[inline]
                fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
                    value.serialize(Describer(self.0))
                }
            )+

            fn end(self) -> Written {
                Ok(())
            }
        }
    )*};
}

by_position! {
    SerializeSeq: serialize_element;
    SerializeTuple: serialize_element;
    SerializeTupleStruct: serialize_field;
    SerializeTupleVariant: serialize_field;
    SerializeMap: serialize_key serialize_value;
}

macro_rules! by_name {
    ($($state:ident)*) => {$(
        impl ser::$state for Describer<'_> {
            type Ok = ();
            type Error = Error;

            fn serialize_field<T: Serialize + ?Sized>(
                &mut self,
                name: &'static str,
                value: &T,
            ) -> Written {
                let after_name = Describer(self.0).put(Token::Text(name))?;
                value.serialize(after_name)
            }

            /// This form could leave it out, but a type should not work with some peers and fail
            /// with others.
            fn skip_field(&mut self, name: &'static str) -> Written {
                Err(Error::custom(skipped_field(name)))
            }

            fn end(self) -> Written {
                Ok(())
            }
        }
    )*};
}

by_name!(SerializeStruct SerializeStructVariant);
