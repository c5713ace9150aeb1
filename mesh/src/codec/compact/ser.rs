//! Writes variants as codes, and structs with their digests.

use serde::{
    Serialize, Serializer,
    ser::{self, Error},
};

use super::names::{add_field, code_of};
use crate::codec::faults::{NO_FIXED_SHAPE, skipped_field};

/// Wraps a value, a serializer, or the state of one. Each hands only wrapped things to the next.
pub(super) struct Coded<T>(pub T);

/// The state of a serializer within a struct.
pub(super) struct Fields<S> {
    state: S,
    digest: u16,
}

impl<T: Serialize + ?Sized> Serialize for Coded<&T> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Coded(serializer))
    }
}

/// For what holds no other value.
macro_rules! unchanged {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method(self, $($argument: $type),*) -> Result<S::Ok, S::Error> {
            self.0.$method($($argument),*)
        }
    )*};
}

/// For what holds other values, which must be wrapped in turn.
macro_rules! compounds {
    ($($method:ident($($argument:ident: $type:ty),*) -> $state:ident)*) => {$(
        type $state = Coded<S::$state>;

        #[inline]
        fn $method(self, $($argument: $type),*) -> Result<Self::$state, S::Error> {
            self.0.$method($($argument),*).map(Coded)
        }
    )*};
}

impl<S: Serializer> Serializer for Coded<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    unchanged! {
        serialize_bool(value: bool)
        serialize_i8(value: i8)
        serialize_i16(value: i16)
        serialize_i32(value: i32)
        serialize_i64(value: i64)
        serialize_i128(value: i128)
        serialize_u8(value: u8)
        serialize_u16(value: u16)
        serialize_u32(value: u32)
        serialize_u64(value: u64)
        serialize_u128(value: u128)
        serialize_f32(value: f32)
        serialize_f64(value: f64)
        serialize_char(value: char)
        serialize_str(value: &str)
        serialize_bytes(value: &[u8])
        serialize_none()
        serialize_unit()
        serialize_unit_struct(name: &'static str)
    }

    compounds! {
        serialize_seq(len: Option<usize>) -> SerializeSeq
        serialize_tuple(len: usize) -> SerializeTuple
        serialize_tuple_struct(name: &'static str, len: usize) -> SerializeTupleStruct
    }

    type SerializeTupleVariant = Coded<S::SerializeTupleVariant>;
    type SerializeMap = Coded<S::SerializeMap>;
    type SerializeStruct = Fields<S::SerializeStruct>;
    type SerializeStructVariant = Fields<S::SerializeStructVariant>;

    #[inline]
    fn serialize_map(self, len: Option<usize>) -> Result<Self::SerializeMap, S::Error> {
        match len {
            Some(_) => self.0.serialize_map(len).map(Coded),
            None => Err(S::Error::custom(NO_FIXED_SHAPE)),
        }
    }

    #[inline]
    fn serialize_struct(
        self,
        name: &'static str,
        len: usize,
    ) -> Result<Self::SerializeStruct, S::Error> {
        let state = self.0.serialize_struct(name, len + 1)?;
        Ok(Fields { state, digest: 0 })
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Self::SerializeStructVariant, S::Error> {
        let code = code_of(index, variant);
        let state = self
            .0
            .serialize_struct_variant(name, code, variant, len + 1)?;
        Ok(Fields { state, digest: 0 })
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Self::SerializeTupleVariant, S::Error> {
        let code = code_of(index, variant);
        self.0
            .serialize_tuple_variant(name, code, variant, len)
            .map(Coded)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        self.0.serialize_some(&Coded(value))
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        self.0.serialize_newtype_struct(name, &Coded(value))
    }

    #[inline]
    fn serialize_unit_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
    ) -> Result<S::Ok, S::Error> {
        let code = code_of(index, variant);
        self.0.serialize_unit_variant(name, code, variant)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        let code = code_of(index, variant);
        self.0
            .serialize_newtype_variant(name, code, variant, &Coded(value))
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

/// For the states whose parts have no names.
macro_rules! by_position {
    ($($state:ident: $($method:ident)+;)*) => {$(
        impl<S: ser::$state> ser::$state for Coded<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(
                #[inline]
                fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), S::Error> {
                    self.0.$method(&Coded(value))
                }
            )+

            unchanged!(end());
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

/// For the states whose parts have names, which go into a digest.
macro_rules! by_name {
    ($($state:ident)*) => {$(
        impl<S: ser::$state> ser::$state for Fields<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            #[inline]
            fn serialize_field<T: Serialize + ?Sized>(
                &mut self,
                name: &'static str,
                value: &T,
            ) -> Result<(), S::Error> {
                self.digest = add_field(self.digest, name);
                self.state.serialize_field(name, &Coded(value))
            }

            fn skip_field(&mut self, name: &'static str) -> Result<(), S::Error> {
                Err(S::Error::custom(skipped_field(name)))
            }

            #[inline]
            fn end(mut self) -> Result<S::Ok, S::Error> {
                self.state.serialize_field("digest", &self.digest)?;
                self.state.end()
            }
        }
    )*};
}

by_name!(SerializeStruct SerializeStructVariant);
