//! The tokens of the described form, as MessagePack.
//!
//! Numbers keep their width. What MessagePack has no marker for is an extension, whose data is a
//! type's name, a wide number or nothing. A token is followed by the values that it holds.

use std::{fmt, io};

use rmp::{Marker, decode, encode};

use super::difference::Difference;
use crate::codec::payload::{Full, Writer};

// The types of our extensions.
const NONE: i8 = 0;
const SOME: i8 = 1;
const CHAR: i8 = 2;
const U128: i8 = 3;
const I128: i8 = 4;
const NEWTYPE: i8 = 5;
/// An array's length follows.
const TUPLE_STRUCT: i8 = 6;
/// A map's length follows.
const STRUCT: i8 = 7;
const ENUM: i8 = 8;

/// A scalar of serde's model, or the start of something that holds other values.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Token<'a> {
    Unit,
    Bool(bool),
    U8(u8),
    U16(u16),
    U32(u32),
    U64(u64),
    U128(u128),
    I8(i8),
    I16(i16),
    I32(i32),
    I64(i64),
    I128(i128),
    F32(f32),
    F64(f64),
    Char(char),
    Text(&'a str),
    Bytes(&'a [u8]),
    None,
    Some,
    /// A sequence, an array or a tuple.
    List(usize),
    Map(usize),
    Newtype(&'a str),
    TupleStruct(&'a str, usize),
    /// It holds each field's name and value. A unit struct is one with no fields.
    Struct(&'a str, usize),
    /// It holds a newtype, a tuple struct or a struct that has the variant's name.
    Enum(&'a str),
}

impl io::Write for Writer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.put(bytes)
            .map_err(|Full| io::ErrorKind::StorageFull.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn length(len: usize) -> io::Result<u32> {
    u32::try_from(len).map_err(io::Error::other)
}

fn write_extension(out: &mut Writer, kind: i8, data: &[u8]) -> io::Result<()> {
    encode::write_ext_meta(out, length(data.len())?, kind)?;
    io::Write::write_all(out, data)
}

impl<'a> Token<'a> {
    /// Its type's name, which is empty for serde's own types.
    pub fn name(self) -> &'a str {
        match self {
            Self::Newtype(name)
            | Self::TupleStruct(name, _)
            | Self::Struct(name, _)
            | Self::Enum(name) => name,
            _ => "",
        }
    }

    /// It fails only at the size limit.
    #[inline]
    pub fn write(self, out: &mut Writer) -> io::Result<()> {
        match self {
            Self::Unit => encode::write_nil(out)?,
            Self::Bool(value) => encode::write_bool(out, value)?,
            Self::U8(value) => encode::write_u8(out, value)?,
            Self::U16(value) => encode::write_u16(out, value)?,
            Self::U32(value) => encode::write_u32(out, value)?,
            Self::U64(value) => encode::write_u64(out, value)?,
            Self::U128(value) => write_extension(out, U128, &value.to_be_bytes())?,
            Self::I8(value) => encode::write_i8(out, value)?,
            Self::I16(value) => encode::write_i16(out, value)?,
            Self::I32(value) => encode::write_i32(out, value)?,
            Self::I64(value) => encode::write_i64(out, value)?,
            Self::I128(value) => write_extension(out, I128, &value.to_be_bytes())?,
            Self::F32(value) => encode::write_f32(out, value)?,
            Self::F64(value) => encode::write_f64(out, value)?,
            Self::Char(value) => write_extension(out, CHAR, &u32::from(value).to_be_bytes())?,
            Self::Text(text) => encode::write_str(out, text)?,
            Self::Bytes(bytes) => encode::write_bin(out, bytes)?,
            Self::None => write_extension(out, NONE, &[0])?,
            Self::Some => write_extension(out, SOME, &[0])?,
            Self::List(len) => drop(encode::write_array_len(out, length(len)?)?),
            Self::Map(len) => drop(encode::write_map_len(out, length(len)?)?),
            Self::Newtype(name) => write_extension(out, NEWTYPE, name.as_bytes())?,
            Self::TupleStruct(name, len) => {
                write_extension(out, TUPLE_STRUCT, name.as_bytes())?;
                encode::write_array_len(out, length(len)?)?;
            }
            Self::Struct(name, len) => {
                write_extension(out, STRUCT, name.as_bytes())?;
                encode::write_map_len(out, length(len)?)?;
            }
            Self::Enum(name) => write_extension(out, ENUM, name.as_bytes())?,
        }
        Ok(())
    }

    /// How many values follow as its contents.
    fn holds(self) -> usize {
        match self {
            Self::Some | Self::Newtype(_) | Self::Enum(_) => 1,
            Self::List(len) | Self::TupleStruct(_, len) => len,
            Self::Map(len) | Self::Struct(_, len) => len.saturating_mul(2),
            _ => 0,
        }
    }
}

/// Its type, and never its value.
impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unit => "()",
            Self::Bool(_) => "bool",
            Self::U8(_) => "u8",
            Self::U16(_) => "u16",
            Self::U32(_) => "u32",
            Self::U64(_) => "u64",
            Self::U128(_) => "u128",
            Self::I8(_) => "i8",
            Self::I16(_) => "i16",
            Self::I32(_) => "i32",
            Self::I64(_) => "i64",
            Self::I128(_) => "i128",
            Self::F32(_) => "f32",
            Self::F64(_) => "f64",
            Self::Char(_) => "char",
            Self::Text(_) => "a string",
            Self::Bytes(_) => "a byte string",
            Self::None | Self::Some => "an option",
            Self::Map(_) => "a map",
            Self::List(len) => return write!(f, "a list or tuple of {len}"),
            Self::Newtype(name) => return write!(f, "`{name}(_)`"),
            Self::TupleStruct(name, len) => return write!(f, "`{name}(..)` with {len} fields"),
            Self::Struct(name, 0) => return write!(f, "`{name}` with no fields"),
            Self::Struct(name, _) => return write!(f, "`{name} {{..}}`"),
            Self::Enum(name) => return write!(f, "the enum `{name}`"),
        })
    }
}

/// What is left of a stream of tokens.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a>(pub &'a [u8]);

impl<'a> Tokens<'a> {
    #[inline]
    pub fn next(&mut self) -> Result<Token<'a>, Difference> {
        self.parse()
            .ok_or_else(|| Difference::new("its bytes are cut short or garbled"))
    }

    /// Passes over one whole value.
    pub fn skip(&mut self) -> Result<(), Difference> {
        let mut pending = 1usize;
        while pending > 0 {
            let token = self.next()?;
            pending = (pending - 1).saturating_add(token.holds());
        }
        Ok(())
    }

    #[inline]
    fn parse(&mut self) -> Option<Token<'a>> {
        let rest = &mut self.0;
        let marker = Marker::from_u8(*rest.first()?);

        Some(match marker {
            Marker::Null => {
                decode::read_nil(rest).ok()?;
                Token::Unit
            }
            Marker::True | Marker::False => Token::Bool(decode::read_bool(rest).ok()?),
            Marker::U8 => Token::U8(decode::read_u8(rest).ok()?),
            Marker::U16 => Token::U16(decode::read_u16(rest).ok()?),
            Marker::U32 => Token::U32(decode::read_u32(rest).ok()?),
            Marker::U64 => Token::U64(decode::read_u64(rest).ok()?),
            Marker::I8 => Token::I8(decode::read_i8(rest).ok()?),
            Marker::I16 => Token::I16(decode::read_i16(rest).ok()?),
            Marker::I32 => Token::I32(decode::read_i32(rest).ok()?),
            Marker::I64 => Token::I64(decode::read_i64(rest).ok()?),
            Marker::F32 => Token::F32(decode::read_f32(rest).ok()?),
            Marker::F64 => Token::F64(decode::read_f64(rest).ok()?),
            Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32 => {
                let len = decode::read_str_len(rest).ok()? as usize;
                Token::Text(str::from_utf8(rest.split_off(..len)?).ok()?)
            }
            Marker::Bin8 | Marker::Bin16 | Marker::Bin32 => {
                let len = decode::read_bin_len(rest).ok()? as usize;
                Token::Bytes(rest.split_off(..len)?)
            }
            Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => {
                Token::List(decode::read_array_len(rest).ok()? as usize)
            }
            Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => {
                Token::Map(decode::read_map_len(rest).ok()? as usize)
            }
            _ => self.parse_extension()?,
        })
    }

    fn parse_extension(&mut self) -> Option<Token<'a>> {
        let rest = &mut self.0;
        let extension = decode::read_ext_meta(rest).ok()?;
        let data = rest.split_off(..extension.size as usize)?;
        let name = || str::from_utf8(data).ok();

        Some(match extension.typeid {
            NONE => Token::None,
            SOME => Token::Some,
            CHAR => Token::Char(char::from_u32(u32::from_be_bytes(data.try_into().ok()?))?),
            U128 => Token::U128(u128::from_be_bytes(data.try_into().ok()?)),
            I128 => Token::I128(i128::from_be_bytes(data.try_into().ok()?)),
            NEWTYPE => Token::Newtype(name()?),
            TUPLE_STRUCT => {
                Token::TupleStruct(name()?, decode::read_array_len(rest).ok()? as usize)
            }
            STRUCT => Token::Struct(name()?, decode::read_map_len(rest).ok()? as usize),
            ENUM => Token::Enum(name()?),
            _ => return None,
        })
    }
}
