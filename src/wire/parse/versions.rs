//! The quick pass's reader for `versions`.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, SeqAccess, Visitor};

use crate::model::Versions;

/// A list of up to `max_keys` strings and nulls, read with no allocation for each. No client sees
/// its errors, because the careful pass then reads the body again.
pub struct PlainVersions {
    pub max_keys: usize,
}

impl<'de> DeserializeSeed<'de> for PlainVersions {
    type Value = Versions;

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<Versions, D::Error> {
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for PlainVersions {
    type Value = Versions;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<Versions, E> {
        Err(E::custom("not a list"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Versions, A::Error> {
        let mut versions = Versions::default();
        while list
            .next_element_seed(NextVersion(&mut versions))?
            .is_some()
        {
            if versions.positions() > self.max_keys {
                return Err(de::Error::custom("too many"));
            }
        }
        Ok(versions)
    }
}

/// Appends one element of the list to the versions.
struct NextVersion<'a>(&'a mut Versions);

impl<'de> DeserializeSeed<'de> for NextVersion<'_> {
    type Value = ();

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_any(self)
    }
}

impl Visitor<'_> for NextVersion<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a version")
    }

    #[inline]
    fn visit_str<E>(self, version: &str) -> Result<(), E> {
        self.0.push(Some(version));
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.0.push(None);
        Ok(())
    }
}
