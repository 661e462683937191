//! The serde visitors of a pass. They keep serde from quoting a long value in an error, which
//! would take several times the body's size.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Unexpected, Visitor};
use serde_json::value::RawValue;

use super::{Pass, Shape};

/// More than any field's name, `ttl` or `lease` needs.
const MAX_WORD_BYTES: usize = 200;

/// A field's name, which is borrowed unless it has escapes.
#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] std::borrow::Cow<'a, str>);

pub struct Fields<'p, 'a>(pub &'p mut Pass<'a>);

impl<'de> Visitor<'de> for Fields<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let pass = self.0;
        let (known, subjects): (&[&str], _) = match pass.shape {
            Shape::Keys => (&["keys", "key", "urls", "url"], "`keys` or `key`"),
            Shape::Claim => (
                &["keys", "key", "urls", "url", "ttl", "lease", "payloads"],
                "`keys` or `key`",
            ),
            Shape::Removal => (
                &["keys", "key", "urls", "url", "prefix"],
                "`keys`, `key` or `prefix`",
            ),
        };
        let one_subject = || de::Error::custom(format_args!("send exactly one of {subjects}"));
        let (mut seen, mut has_subject) = (0u8, false);
        while let Some(Name(name)) = map.next_key()? {
            let Some(at) = known.iter().position(|known| *known == name) else {
                let name = &name[..name.floor_char_boundary(MAX_WORD_BYTES)];
                return Err(de::Error::unknown_field(name, known));
            };
            let field = known[at];
            if seen & (1 << at) != 0 {
                return Err(de::Error::duplicate_field(field));
            }
            seen |= 1 << at;
            let is_subject = !matches!(field, "ttl" | "lease" | "payloads");
            if is_subject && std::mem::replace(&mut has_subject, true) {
                return Err(one_subject());
            }
            pass.field = Some(field);
            match field {
                "keys" | "urls" => map.next_value_seed(Keys(pass))?,
                "key" | "url" => {
                    pass.body.single = true;
                    map.next_value_seed(Key(pass))?;
                }
                "ttl" => pass.body.ttl = word(map.next_value()?)?,
                "lease" => pass.body.lease = word(map.next_value()?)?,
                "payloads" => pass.body.payloads = map.next_value_seed(Payloads(pass))?,
                _ => pass.body.prefix = Some(map.next_value()?),
            }
            pass.field = None;
        }
        if has_subject {
            Ok(())
        } else {
            Err(one_subject())
        }
    }
}

/// A short value. The outer error has the position, so the inner one's is left out.
fn word<'de, T: Deserialize<'de>, E: de::Error>(json: &'de RawValue) -> Result<T, E> {
    if json.get().len() > MAX_WORD_BYTES {
        return Err(E::custom("the value is too long"));
    }
    let value: serde_json::Value = serde_json::from_str(json.get()).map_err(E::custom)?;
    T::deserialize(value).map_err(E::custom)
}

struct Keys<'p, 'a>(&'p mut Pass<'a>);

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
        while list.next_element_seed(Key(self.0))?.is_some() {
            self.0.check_count(self.0.builder.positions())?;
        }
        Ok(())
    }
}

struct Key<'p, 'a>(&'p mut Pass<'a>);

impl<'de> DeserializeSeed<'de> for Key<'_, '_> {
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

impl Visitor<'_> for Key<'_, '_> {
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

struct Payloads<'p, 'a>(&'p mut Pass<'a>);

impl<'de> DeserializeSeed<'de> for Payloads<'_, '_> {
    type Value = Option<Vec<Option<Box<str>>>>;

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<Self::Value, D::Error> {
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Payloads<'_, '_> {
    type Value = Option<Vec<Option<Box<str>>>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list with one JSON value for each key")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<Self::Value, E> {
        Err(E::invalid_type(Unexpected::Other("string"), &self))
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut payloads = Vec::new();
        while let Some(payload) = list.next_element::<Option<&RawValue>>()? {
            payloads.push(payload.map(|json| json.get().into()));
            self.0.check_count(payloads.len())?;
        }
        Ok(Some(payloads))
    }
}
