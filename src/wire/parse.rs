//! Reads a body of keys straight into a batch.
//!
//! The quick pass takes the keys as the JSON parser decodes them, with no allocation for each, and
//! gives up at the first that is not a plain key. The careful pass then reads the body again and
//! looks at each key's JSON text, so that a bad one is rejected alone.
//!
//! The visitors keep serde from quoting a long value in an error, which would take several times
//! the body's size.

use std::collections::HashSet;
use std::fmt;
use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Unexpected, Visitor};
use serde_json::value::RawValue;

use super::json::{bad_json, longest_list, object_text};
use super::key::from_hex;
use super::problem::{Code, Problem};
use super::values::{MAX_WORD_BYTES, PlainVersions, Text, delay, string_or_null, text, word};
use crate::model::{BatchBuilder, KeyKind, MAX_REASON_BYTES, MAX_VERSION_BYTES, Versions};
use crate::service::{BatchSpec, Extras, KeySource, KeysRequest, Selection};
use crate::util::Span;

/// Which fields a body may have beside its keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Keys,
    Claim,
    Removal,
    Ack,
    Failure,
    Requeue,
}

impl Shape {
    /// Its fields, how many of the first ones say what to act on, and what those are called.
    fn fields(self) -> (&'static [&'static str], usize, &'static str) {
        macro_rules! keys_and {
            ($($field:literal),*) => { &["keys", "key", "urls", "url", $($field),*] };
        }
        let keys = "`keys` or `key`";
        match self {
            Self::Keys => (keys_and![], 4, keys),
            Self::Claim => (
                keys_and!["ttl", "lease", "queue", "payloads", "versions", "version"],
                4,
                keys,
            ),
            Self::Removal => (keys_and!["prefix"], 5, "`keys`, `key` or `prefix`"),
            Self::Ack => (keys_and!["versions", "version"], 4, keys),
            Self::Failure => (
                keys_and![
                    "lease",
                    "reason",
                    "retry_after",
                    "retry",
                    "versions",
                    "version"
                ],
                4,
                keys,
            ),
            Self::Requeue => (
                keys_and!["reasons", "all"],
                6,
                "`keys`, `key`, `reasons` or `all`",
            ),
        }
    }
}

/// A body as the server received it.
pub struct KeysBody(pub Shape, pub Bytes);

impl KeySource for KeysBody {
    type Error = Problem;

    fn size(&self) -> (usize, usize) {
        (self.1.len(), memchr::memchr_iter(b',', &self.1).count() + 1)
    }

    fn count(&self) -> usize {
        longest_list(&self.1)
    }

    fn extras(&self) -> Extras {
        static NAME_END: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new("\":"));
        let mut extras = Extras::default();
        let body = if self.0 == Shape::Claim {
            &self.1[..]
        } else {
            &[]
        };
        for end in NAME_END.find_iter(body) {
            let is = |name: &str| body[..end].ends_with(name.as_bytes());
            extras.is_unfinished |= is("\"lease") || is("\"queue");
            extras.has_versions |= is("\"version") || is("\"versions");
        }
        extras
    }

    fn read(&self, spec: BatchSpec<'_>) -> Result<KeysRequest, Problem> {
        let text = object_text(&self.1)?;
        let pass = |careful| Pass {
            builder: spec.builder(),
            spec,
            integers: spec.rules.kind == KeyKind::Integer,
            shape: self.0,
            careful,
            field: None,
            too_many: false,
            version: None,
            request: KeysRequest::default(),
        };
        let careful = !spec.refusals.is_empty();
        match pass(careful).run(text) {
            Err(problem) if problem.code != Code::TooLarge => pass(true).run(text),
            outcome => outcome,
        }
    }
}

struct Pass<'a> {
    builder: BatchBuilder<'a>,
    spec: BatchSpec<'a>,
    integers: bool,
    shape: Shape,
    careful: bool,
    /// The field being read, for an error's message.
    field: Option<&'static str>,
    too_many: bool,
    /// The one version for all keys, which may itself be none.
    version: Option<Option<String>>,
    request: KeysRequest,
}

impl Pass<'_> {
    fn run(mut self, text: &str) -> Result<KeysRequest, Problem> {
        let mut reader = serde_json::Deserializer::from_str(text);
        let read = reader.deserialize_map(Fields(&mut self));
        match read.and_then(|()| reader.end()) {
            Ok(()) => {
                let keys = self.builder.finish();
                let repeat =
                    |one: Option<String>| Versions::repeat(one.as_deref(), keys.positions());
                Ok(KeysRequest {
                    versions: self.request.versions.or_else(|| self.version.map(repeat)),
                    keys,
                    ..self.request
                })
            }
            Err(_) if self.too_many => Err(Code::TooLarge.because(format!(
                "the request has more than the limit of {} keys: send smaller batches, or raise \
                 `max_keys`",
                self.spec.limits.max_keys
            ))),
            Err(error) => Err(bad_json(self.field, &error)),
        }
    }

    fn check_count<E: de::Error>(&mut self, count: usize) -> Result<(), E> {
        self.too_many = count > self.spec.limits.max_keys;
        if self.too_many {
            return Err(E::custom("too many"));
        }
        Ok(())
    }

    /// Reads the value of a field that does not hold keys.
    fn read_option<'de, A: MapAccess<'de>>(
        &mut self,
        field: &str,
        map: &mut A,
    ) -> Result<(), A::Error> {
        let request = &mut self.request;
        match field {
            "ttl" => request.ttl = word::<Option<Span>, _>(map.next_value()?)?.map(|ttl| ttl.0),
            "lease" => request.lease = word(map.next_value()?)?,
            "queue" => request.queue = word::<Option<bool>, _>(map.next_value()?)? == Some(true),
            "retry" => {
                request.no_retry = word::<Option<bool>, _>(map.next_value()?)? == Some(false)
            }
            "retry_after" => request.retry_after = delay(map.next_value()?)?,
            "reason" => request.reason = text(map.next_value()?, MAX_REASON_BYTES)?.map(Box::from),
            "version" => self.version = Some(text(map.next_value()?, MAX_VERSION_BYTES)?),
            "prefix" => request.prefix = Some(map.next_value()?),
            "all" if word(map.next_value()?)? => request.selection = Some(Selection::All),
            "all" => {
                return Err(de::Error::custom(
                    "send true, or `keys` or `reasons` in its place",
                ));
            }
            "reasons" => {
                let mut reasons = HashSet::new();
                let is_list = self.read_list(map, |json| {
                    let reason = text(json, MAX_REASON_BYTES)?.filter(|text| !text.is_empty());
                    reasons.insert(reason.map(Box::from));
                    Ok(())
                })?;
                if !is_list {
                    return Err(de::Error::custom("send a list"));
                }
                self.request.selection = Some(Selection::Reasons(reasons));
            }
            "versions" if !self.careful => {
                let plain = PlainVersions(self.spec.limits.max_keys);
                request.versions = Some(map.next_value_seed(plain)?);
            }
            "versions" => {
                let (mut versions, mut bad) = (Versions::default(), Vec::new());
                let is_list = self.read_list(map, |json| {
                    let version = string_or_null(json);
                    bad.extend(version.is_none().then_some(versions.positions()));
                    versions.push(version.flatten().as_deref());
                    Ok(())
                })?;
                (self.request.versions, self.request.bad_versions) =
                    (is_list.then_some(versions), bad);
            }
            _ => {
                let mut payloads = Vec::new();
                let is_list = self.read_list(map, |json| {
                    payloads.push((json.get() != "null").then(|| json.get().into()));
                    Ok(())
                })?;
                self.request.payloads = is_list.then_some(payloads);
            }
        }
        Ok(())
    }

    /// Passes each element of the next value to `each`. Returns false if the value is `null`.
    fn read_list<'de, A: MapAccess<'de>>(
        &mut self,
        map: &mut A,
        each: impl FnMut(&'de RawValue) -> serde_json::Result<()>,
    ) -> Result<bool, A::Error> {
        map.next_value_seed(List(self, each))
    }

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

struct Fields<'p, 'a>(&'p mut Pass<'a>);

impl<'de> Visitor<'de> for Fields<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let pass = self.0;
        let (known, subjects, subject_names) = pass.shape.fields();
        let one_subject = || de::Error::custom(format_args!("send exactly one of {subject_names}"));
        let (mut seen, mut has_subject) = (0u16, false);
        while let Some(Text(name)) = map.next_key()? {
            let Some(at) = known.iter().position(|known| *known == name) else {
                let name = &name[..name.floor_char_boundary(MAX_WORD_BYTES)];
                return Err(de::Error::unknown_field(name, known));
            };
            let field = known[at];
            if seen & (1 << at) != 0 {
                return Err(de::Error::duplicate_field(field));
            }
            seen |= 1 << at;
            if at < subjects && std::mem::replace(&mut has_subject, true) {
                return Err(one_subject());
            }
            pass.field = Some(field);
            match field {
                "keys" | "urls" => map.next_value_seed(Keys(pass))?,
                "key" | "url" => {
                    pass.request.single = true;
                    map.next_value_seed(OneKey(pass))?;
                }
                _ => pass.read_option(field, &mut map)?,
            }
            pass.field = None;
        }
        if matches!(pass.version, Some(Some(_))) && pass.request.versions.is_some() {
            return Err(de::Error::custom("send `versions` or `version`, not both"));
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

/// A list of at most `max_keys` values, or `null`.
struct List<'p, 'a, F>(&'p mut Pass<'a>, F);

impl<'de, F: FnMut(&'de RawValue) -> serde_json::Result<()>> DeserializeSeed<'de>
    for List<'_, '_, F>
{
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<bool, D::Error> {
        reader.deserialize_any(self)
    }
}

impl<'de, F: FnMut(&'de RawValue) -> serde_json::Result<()>> Visitor<'de> for List<'_, '_, F> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<bool, E> {
        Err(E::invalid_type(Unexpected::Other("string"), &self))
    }

    fn visit_unit<E>(self) -> Result<bool, E> {
        Ok(false)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<bool, A::Error> {
        let mut count = 0;
        while let Some(json) = list.next_element()? {
            self.1(json).map_err(de::Error::custom)?;
            count += 1;
            self.0.check_count(count)?;
        }
        Ok(true)
    }
}
