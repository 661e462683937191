//! Reads a body of keys straight into a batch.
//!
//! The quick pass takes the keys as the JSON parser decodes them, with no allocation for each, and
//! gives up at the first that is not a plain key. The careful pass then reads the body again and
//! looks at each key's JSON text, so that a bad one is rejected alone.
//!
//! The visitors keep serde from quoting a long value in an error, which would take several times
//! the body's size.

use std::fmt;

use bytes::Bytes;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Unexpected, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::json::{bad_json, object_text};
use super::key::{JsonKey, from_hex};
use super::problem::{Code, Problem};
use crate::model::{BatchBuilder, KeyKind};
use crate::service::{KeySource, KeysRequest, Reading};
use crate::util::Span;

/// Which fields a body may have beside its keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Keys,
    Claim,
    Removal,
}

/// A body of keys, as a client writes it.
#[derive(Default, Serialize)]
pub struct KeysToSend<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<Vec<JsonKey<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payloads: Option<Vec<Option<&'a RawValue>>>,
}

/// A body as the server received it.
pub struct KeysBody(pub Shape, pub Bytes);

impl KeySource for KeysBody {
    type Error = Problem;

    fn size(&self) -> (usize, usize) {
        (self.1.len(), memchr::memchr_iter(b',', &self.1).count() + 1)
    }

    fn read(&self, reading: Reading<'_>) -> Result<KeysRequest, Problem> {
        let text = object_text(&self.1)?;
        let pass = |careful| Pass {
            builder: reading.builder(),
            reading,
            integers: reading.rules.kind == KeyKind::Integer,
            shape: self.0,
            careful,
            field: None,
            too_many: false,
            request: KeysRequest::default(),
        };
        let careful = !reading.refusals.is_empty();
        match pass(careful).run(text) {
            Err(problem) if problem.code != Code::TooLarge => pass(true).run(text),
            outcome => outcome,
        }
    }
}

struct Pass<'a> {
    builder: BatchBuilder<'a>,
    reading: Reading<'a>,
    integers: bool,
    shape: Shape,
    careful: bool,
    /// The field being read, for an error's message.
    field: Option<&'static str>,
    too_many: bool,
    request: KeysRequest,
}

impl Pass<'_> {
    fn run(mut self, text: &str) -> Result<KeysRequest, Problem> {
        let mut reader = serde_json::Deserializer::from_str(text);
        let read = reader.deserialize_map(Fields(&mut self));
        match read.and_then(|()| reader.end()) {
            Ok(()) => Ok(KeysRequest {
                keys: self.builder.finish(),
                ..self.request
            }),
            Err(_) if self.too_many => Err(Code::TooLarge.because(format!(
                "the request has more than the limit of {} keys: send smaller batches, or raise \
                 `max_keys`",
                self.reading.limits.max_keys
            ))),
            Err(error) => Err(bad_json(self.field, &error)),
        }
    }

    fn check_count<E: de::Error>(&mut self, count: usize) -> Result<(), E> {
        self.too_many = count > self.reading.limits.max_keys;
        if self.too_many {
            return Err(E::custom("too many"));
        }
        Ok(())
    }

    fn push_carefully(&mut self, json: &str) {
        if self.reading.refuses_next(&mut self.builder) {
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

/// More than any field's name, `ttl` or `lease` needs.
const MAX_WORD_BYTES: usize = 200;

/// A field's name, which is borrowed unless it has escapes.
#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] std::borrow::Cow<'a, str>);

struct Fields<'p, 'a>(&'p mut Pass<'a>);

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
                    pass.request.single = true;
                    map.next_value_seed(OneKey(pass))?;
                }
                "ttl" => {
                    pass.request.ttl = word::<Option<Span>, _>(map.next_value()?)?.map(|ttl| ttl.0)
                }
                "lease" => pass.request.lease = word(map.next_value()?)?,
                "payloads" => pass.request.payloads = map.next_value_seed(Payloads(pass))?,
                _ => pass.request.prefix = Some(map.next_value()?),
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
        while list.next_element_seed(OneKey(self.0))?.is_some() {
            self.0.check_count(self.0.builder.positions())?;
        }
        Ok(())
    }
}

struct OneKey<'p, 'a>(&'p mut Pass<'a>);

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
