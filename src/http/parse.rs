//! Reads a body of keys straight into a batch.
//!
//! The quick pass takes the keys as the JSON parser decodes them, with no allocation for each, and
//! gives up at the first that is not a plain key. The careful pass then reads the body again and
//! looks at each key's JSON text, so that a bad one is rejected alone.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::json::{bad_json, object_text};
use super::problem::{Answer, Code};
use crate::config::Settings;
use crate::input::json::from_hex;
use crate::key::{BatchBuilder, KeyBatch, KeyKind, KeyRules};
use crate::units::Span;

/// Clients' JSON parsers recurse, and a payload that they cannot read would spoil a whole reclaim.
const MAX_PAYLOAD_DEPTH: usize = 64;

/// Which fields a body may have beside its keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Keys,
    Claim,
    Removal,
}

#[derive(Default)]
pub struct KeysBody {
    pub batch: KeyBatch,
    /// Whether the body had `key`, which makes the answer a scalar.
    pub single: bool,
    pub ttl: Option<Span>,
    pub lease: Option<String>,
    /// By position; `None` stands for `null`.
    pub payloads: Option<Vec<Option<Box<str>>>>,
    pub prefix: Option<String>,
}

/// `expected` is about how many keys there are.
pub fn parse(
    body: &[u8],
    shape: Shape,
    rules: &KeyRules,
    settings: &Settings,
    expected: usize,
) -> Answer<KeysBody> {
    let text = object_text(body)?;
    let pass = |careful, faults| {
        let room = if rules.kind == KeyKind::Integer {
            8 * expected
        } else {
            text.len()
        };
        let max_key_bytes = settings.max_key_bytes.0 as usize;
        Pass {
            builder: BatchBuilder::new(rules, max_key_bytes, expected, room),
            integers: rules.kind == KeyKind::Integer,
            max_keys: settings.max_keys.0 as usize,
            shape,
            careful,
            faults,
            field: None,
            too_many: false,
            body: KeysBody::default(),
        }
        .run(text)
    };
    let mut body = pass(false, &[]).or_else(|problem| match problem.code {
        Code::TooLarge => Err(problem),
        _ => pass(true, &[]),
    })?;

    // Payloads may come after their keys, so a key with a bad one is only known now.
    let faults = payload_faults(&body, settings.max_payload_bytes.0 as usize)?;
    if !faults.is_empty() {
        drop(body);
        body = pass(true, &faults)?;
    }
    match body.batch.rejected() {
        [rejected] if body.single => Err(Code::Invalid.because(rejected.detail.clone())),
        _ => Ok(body),
    }
}

/// The positions whose payload cannot be kept, in order, and why.
fn payload_faults(body: &KeysBody, max_bytes: usize) -> Answer<Vec<(usize, String)>> {
    let Some(payloads) = &body.payloads else {
        return Ok(Vec::new());
    };
    if body.lease.is_none() {
        return Err(Code::Invalid
            .because("`payloads` are kept only while a key is unfinished: send a `lease` too"));
    }
    if payloads.len() != body.batch.positions() {
        return Err(Code::Invalid.because(format!(
            "there are {} `payloads` for {} keys: send one for each key, with null for none",
            payloads.len(),
            body.batch.positions()
        )));
    }
    let fault = |payload: &str| match payload.len() {
        length if length > max_bytes => Some(format!(
            "the payload is too long: {length} bytes, and the limit is {max_bytes}"
        )),
        _ if depth(payload) > MAX_PAYLOAD_DEPTH => Some(format!(
            "the payload is nested more than {MAX_PAYLOAD_DEPTH} deep"
        )),
        _ => None,
    };
    let faults = payloads.iter().enumerate();
    Ok(faults
        .filter_map(|(at, payload)| Some((at, fault(payload.as_deref()?)?)))
        .collect())
}

/// How deeply valid JSON text nests.
fn depth(json: &str) -> usize {
    let (mut depth, mut deepest, mut quoted) = (0, 0, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => quoted = !quoted,
            b'[' | b'{' if !quoted => depth += 1,
            b']' | b'}' if !quoted => depth -= 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

struct Pass<'a> {
    builder: BatchBuilder<'a>,
    integers: bool,
    max_keys: usize,
    shape: Shape,
    careful: bool,
    /// The payload faults that are still ahead.
    faults: &'a [(usize, String)],
    /// The field being read, for an error's message.
    field: Option<&'static str>,
    too_many: bool,
    body: KeysBody,
}

impl Pass<'_> {
    fn run(mut self, text: &str) -> Answer<KeysBody> {
        let mut reader = serde_json::Deserializer::from_str(text);
        match reader
            .deserialize_map(Fields(&mut self))
            .and_then(|()| reader.end())
        {
            Ok(()) => Ok(KeysBody {
                batch: self.builder.finish(),
                ..self.body
            }),
            Err(_) if self.too_many => Err(Code::TooLarge.because(format!(
                "the request has more than the limit of {} keys: send smaller batches, or raise \
                 `max_keys`",
                self.max_keys
            ))),
            Err(error) => Err(bad_json(self.field, &error)),
        }
    }

    fn check_count<E: de::Error>(&mut self, count: usize) -> Result<(), E> {
        self.too_many = count > self.max_keys;
        match self.too_many {
            true => Err(E::custom("too many")),
            false => Ok(()),
        }
    }

    fn push_carefully(&mut self, json: &str) {
        if let [(at, fault), later @ ..] = self.faults
            && *at == self.builder.positions()
        {
            self.faults = later;
            return self.builder.reject(fault.clone());
        }
        match json.as_bytes().first() {
            Some(b'"') => match serde_json::from_str::<String>(json) {
                Ok(key) => self.builder.push(key.as_bytes()),
                Err(_) => (self.builder).reject("the key is not Unicode: it has a lone surrogate"),
            },
            _ if self.integers => self.builder.push(json.as_bytes()),
            Some(b'{') if let Some(key) = from_hex(json.as_bytes()) => self.builder.push(&key),
            _ => self.builder.reject("the key is not a string"),
        }
    }
}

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
                return Err(de::Error::unknown_field(&name, known));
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
                "ttl" => pass.body.ttl = map.next_value()?,
                "lease" => pass.body.lease = map.next_value()?,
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

struct Keys<'p, 'a>(&'p mut Pass<'a>);

impl<'de> DeserializeSeed<'de> for Keys<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Keys<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of keys")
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
