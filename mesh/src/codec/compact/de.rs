//! Reads variants from their codes, and checks structs' digests.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{
        DeserializeSeed, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
        value::StrDeserializer,
    },
};

use super::names::{add_field, variant_of};
use crate::codec::faults::NO_FIXED_SHAPE;

/// Wraps a value, a seed, a deserializer, a visitor or an accessor. Each hands only wrapped things
/// to the next.
pub(super) struct Coded<T>(pub T);

/// The visitor or the accessor of an enum, with the names of its variants.
struct CodedEnum<T> {
    inner: T,
    variants: &'static [&'static str],
}

/// The visitor of a struct, with the names of its fields.
struct CodedStruct<V> {
    visitor: V,
    fields: &'static [&'static str],
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Coded<T> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(Coded(deserializer)).map(Self)
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Coded<S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.0.deserialize(Coded(deserializer))
    }
}

/// For what holds no other value.
macro_rules! scalars {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(
            self,
            $($argument: $type,)*
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            self.0.$method($($argument,)* visitor)
        }
    )*};
}

/// For what holds other values, which must be wrapped in turn.
macro_rules! compounds {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(
            self,
            $($argument: $type,)*
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            self.0.$method($($argument,)* Coded(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Coded<D> {
    type Error = D::Error;

    scalars! {
        deserialize_bool() deserialize_char() deserialize_f32() deserialize_f64()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
        deserialize_unit() deserialize_unit_struct(name: &'static str)
        deserialize_ignored_any()
    }

    compounds! {
        deserialize_option()
        deserialize_newtype_struct(name: &'static str)
        deserialize_seq()
        deserialize_tuple(len: usize)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_map()
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.0
            .deserialize_tuple(fields.len() + 1, CodedStruct { visitor, fields })
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.deserialize_any(visitor)
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        let visitor = CodedEnum {
            inner: visitor,
            variants,
        };
        self.0.deserialize_enum(name, variants, visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, D::Error> {
        Err(D::Error::custom(NO_FIXED_SHAPE))
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Coded<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    #[inline]
    fn visit_none<E: Error>(self) -> Result<V::Value, E> {
        self.0.visit_none()
    }

    #[inline]
    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.0.visit_some(Coded(inner))
    }

    #[inline]
    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.0.visit_newtype_struct(Coded(inner))
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        self.0.visit_seq(Coded(elements))
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.0.visit_map(Coded(entries))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Coded<A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.0.next_element_seed(Coded(seed))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Coded<A> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.0.next_key_seed(Coded(seed))
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.0.next_value_seed(Coded(seed))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint()
    }
}

/// A struct's fields, without the digest that follows them.
struct Fields<A> {
    elements: A,
    left: usize,
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Fields<A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        if self.left == 0 {
            return Ok(None);
        }

        self.left -= 1;
        self.elements.next_element_seed(Coded(seed))
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for CodedStruct<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.visitor.expecting(f)
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        let names = self.fields;
        let mut fields = Fields {
            elements,
            left: names.len(),
        };
        let value = self.visitor.visit_seq(&mut fields)?;
        let written = fields.elements.next_element::<u16>()?;

        // Names are left over if some are aliases, and there is no telling which.
        let read = names.iter().fold(0, |digest, name| add_field(digest, name));
        if fields.left > 0 || written == Some(read) {
            return Ok(value);
        }
        Err(A::Error::custom(format_args!(
            "a struct writes other fields than the {names:?} that it reads; \
             skip or rename them in both directions"
        )))
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for CodedEnum<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    #[inline]
    fn visit_enum<A: EnumAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        let access = CodedEnum {
            inner: access,
            variants: self.variants,
        };
        self.inner.visit_enum(access)
    }
}

impl<'de, A: EnumAccess<'de>> EnumAccess<'de> for CodedEnum<A> {
    type Error = A::Error;
    type Variant = Coded<A::Variant>;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        let Self { inner, variants } = self;
        let (code, contents) = inner.variant::<u32>()?;
        let Some(name) = variant_of(code, variants) else {
            return Err(A::Error::custom(format_args!(
                "a variant was sent that is not read as any of {variants:?}"
            )));
        };

        let variant = seed.deserialize(StrDeserializer::new(name))?;
        Ok((variant, Coded(contents)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Coded<A> {
    type Error = A::Error;

    compounds!(tuple_variant(len: usize));

    #[inline]
    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        self.0
            .tuple_variant(fields.len() + 1, CodedStruct { visitor, fields })
    }

    #[inline]
    fn unit_variant(self) -> Result<(), A::Error> {
        self.0.unit_variant()
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.0.newtype_variant_seed(Coded(seed))
    }
}
