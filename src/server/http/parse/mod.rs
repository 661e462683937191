//! Reads a body of keys straight into a batch.
//!
//! The quick pass takes the keys as the JSON parser decodes them, with no allocation for each, and
//! gives up at the first that is not a plain key. The careful pass then reads the body again and
//! looks at each key's JSON text, so that a bad one is rejected alone.

mod payloads;
mod visitors;

use serde::de::{self, Deserializer};

use super::json::{bad_json, object_text};
use super::problem::{Answer, Code};
use crate::cli::config::Settings;
use crate::model::key::{BatchBuilder, KeyBatch, KeyKind, KeyRules};
use crate::util::units::Span;
use crate::wire::key::from_hex;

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
    let faults = payloads::faults(&body, settings.max_payload_bytes.0 as usize)?;
    if !faults.is_empty() {
        drop(body);
        body = pass(true, &faults)?;
    }
    match body.batch.rejected() {
        [rejected] if body.single => Err(Code::Invalid.because(rejected.detail.clone())),
        _ => Ok(body),
    }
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
            .deserialize_map(visitors::Fields(&mut self))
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
            Some(b'{') => match from_hex(json.as_bytes()) {
                Some(key) => self.builder.push(&key),
                None => (self.builder)
                    .reject("the key is not a string, nor an object with pairs of digits in `hex`"),
            },
            _ => self.builder.reject("the key is not a string"),
        }
    }
}
