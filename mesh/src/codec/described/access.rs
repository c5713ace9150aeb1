//! Gives visitors the parts of lists, maps, structs and enums. An error gains the part's place.

use serde::de::{
    DeserializeSeed, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
    value::BorrowedStrDeserializer,
};
use smallvec::SmallVec;

use super::{
    difference::Difference,
    place::Kind,
    reader::{Read, Reader},
    token::Token,
};

impl<'de> Reader<'de> {
    /// Has the visitor read the `len` elements that follow.
    pub fn elements<V: Visitor<'de>>(
        &mut self,
        kind: Kind,
        len: usize,
        visitor: V,
    ) -> Read<V::Value> {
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
    pub fn fields<V: Visitor<'de>>(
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

    /// Has the visitor read the `len` entries of a map that follow.
    pub fn entries<V: Visitor<'de>>(&mut self, len: usize, visitor: V) -> Read<V::Value> {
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
}

/// A visitor that stops early would leave tokens behind, to be misread as the next value.
fn check_all_read(done: usize, len: usize) -> Read<()> {
    if done == len {
        Ok(())
    } else {
        Err(Difference::between(format_args!("a length of {len}"), done))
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
pub(super) struct Variant<'a, 'de> {
    pub reader: &'a mut Reader<'de>,
    pub name: &'de str,
    pub sent: Token<'de>,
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
