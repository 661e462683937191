//! Reads the keys of a body into the batch. This is the hottest code of a request.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, SeqAccess, Unexpected, Visitor};
use serde_json::value::RawValue;

use super::pass::Pass;
use crate::wire::key::from_hex;

pub struct Keys<'p, 'a>(pub &'p mut Pass<'a>);

impl<'de> DeserializeSeed<'de> for Keys<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Keys<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of keys")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<Self::Value, E> {
        Err(E::invalid_type(Unexpected::Other("string"), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(OneKey(self.0))?.is_some() {
            self.0.check_count(self.0.builder.positions())?;
        }
        Ok(())
    }
}

pub struct OneKey<'p, 'a>(pub &'p mut Pass<'a>);

impl<'de> DeserializeSeed<'de> for OneKey<'_, '_> {
    type Value = ();

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        match (self.0.careful, self.0.integers) {
            (true, _) => {
                <&RawValue>::deserialize(reader).map(|key| self.0.push_carefully(key.get()))
            }
            (false, true) => reader.deserialize_any(self),
            (false, false) => reader.deserialize_str(self),
        }
    }
}

impl Visitor<'_> for OneKey<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    #[inline]
    fn visit_str<E>(self, key: &str) -> Result<(), E> {
        self.0.builder.push(key.as_bytes());
        Ok(())
    }

    #[inline]
    fn visit_u64<E>(self, key: u64) -> Result<(), E> {
        self.0.builder.push_stored(&key.to_be_bytes());
        Ok(())
    }
}

impl Pass<'_> {
    fn push_carefully(&mut self, json: &str) {
        if self.spec.refuses_next(&mut self.builder) {
            return;
        }
        match json.as_bytes().first() {
            Some(b'"') => match serde_json::from_str::<String>(json) {
                Ok(key) => self.builder.push(key.as_bytes()),
                Err(_) => (self.builder).reject("the key is not Unicode: it has a lone surrogate"),
            },
            _ if self.integers => self.builder.push(json.as_bytes()),
            Some(b'{') => match from_hex(json.as_bytes()) {
                Some(key) => self.builder.push(&key),
                None => (self.builder)
                    .reject("the key is not a string, nor an object with pairs of digits in `hex`"),
            },
            _ => self.builder.reject("the key is not a string"),
        }
    }
}
