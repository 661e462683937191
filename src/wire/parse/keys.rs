//! Reads the keys of a body into the batch. This is the hottest code of a request.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, SeqAccess, Unexpected, Visitor};
use serde_json::value::RawValue;

use super::pass::{Mode, Pass};
use crate::wire::key::from_hex;

/// The value of `keys` or `urls`.
pub struct ManyKeys<'p, 'a> {
    pub pass: &'p mut Pass<'a>,
}

impl<'de> DeserializeSeed<'de> for ManyKeys<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ManyKeys<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of keys")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<Self::Value, E> {
        Err(E::invalid_type(Unexpected::Other("string"), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let pass = self.pass;
        while list.next_element_seed(OneKey { pass })?.is_some() {
            pass.check_count(pass.builder.positions())?;
        }
        Ok(())
    }
}

/// An element of `keys`, or the value of `key` or `url`.
pub struct OneKey<'p, 'a> {
    pub pass: &'p mut Pass<'a>,
}

impl<'de> DeserializeSeed<'de> for OneKey<'_, '_> {
    type Value = ();

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        match self.pass.mode {
            Mode::Careful => {
                let json = <&RawValue>::deserialize(reader)?;
                push_carefully(self.pass, json.get());
                Ok(())
            }
            Mode::Quick if self.pass.has_integer_keys => reader.deserialize_any(self),
            Mode::Quick => reader.deserialize_str(self),
        }
    }
}

/// Only the quick pass uses this visitor.
impl Visitor<'_> for OneKey<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    #[inline]
    fn visit_str<E>(self, key: &str) -> Result<(), E> {
        self.pass.builder.push(key.as_bytes());
        Ok(())
    }

    #[inline]
    fn visit_u64<E>(self, key: u64) -> Result<(), E> {
        self.pass.builder.push_stored(&key.to_be_bytes());
        Ok(())
    }
}

/// Adds the key with this JSON text to the batch, or rejects its position.
fn push_carefully(pass: &mut Pass<'_>, json: &str) {
    let builder = &mut pass.builder;
    if pass.spec.refuses_next(builder) {
        return;
    }
    match json.as_bytes().first() {
        Some(b'"') => match serde_json::from_str::<String>(json) {
            Ok(key) => builder.push(key.as_bytes()),
            Err(_) => builder.reject("the key is not Unicode: it has a lone surrogate"),
        },
        _ if pass.has_integer_keys => builder.push(json.as_bytes()),
        Some(b'{') => match from_hex(json.as_bytes()) {
            Some(key) => builder.push(&key),
            None => builder
                .reject("the key is not a string, nor an object with pairs of digits in `hex`"),
        },
        _ => builder.reject("the key is not a string"),
    }
}
