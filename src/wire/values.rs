//! Reads the small values that stand beside a body's keys. No error quotes a long one.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use serde::de::{self, DeserializeSeed, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::model::Versions;
use crate::util::Span;

/// More than any field's name, `ttl` or `lease` needs.
pub const MAX_WORD_BYTES: usize = 200;

/// A string, which is borrowed unless it has escapes.
#[derive(Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// A short value. The outer error has the position, so the inner one's is left out.
pub fn word<'de, T: Deserialize<'de>, E: de::Error>(json: &'de RawValue) -> Result<T, E> {
    if json.get().len() > MAX_WORD_BYTES {
        return Err(E::custom("the value is too long"));
    }
    let value: serde_json::Value = serde_json::from_str(json.get()).map_err(E::custom)?;
    T::deserialize(value).map_err(E::custom)
}

/// A time that may be zero, which `null` stands for too.
pub fn delay<E: de::Error>(json: &RawValue) -> Result<Duration, E> {
    let text = word::<Option<String>, E>(json)?.unwrap_or("0s".into());
    if humantime::parse_duration(text.trim()) == Ok(Duration::ZERO) {
        return Ok(Duration::ZERO);
    }
    text.parse().map(|Span(delay)| delay).map_err(E::custom)
}

/// `None` for any other JSON, and for a string with a lone surrogate.
#[inline]
pub fn string_or_null(json: &RawValue) -> Option<Option<Cow<'_, str>>> {
    match json
        .get()
        .strip_prefix('"')
        .and_then(|text| text.strip_suffix('"'))
    {
        Some(plain) if !plain.contains('\\') => Some(Some(plain.into())),
        Some(_) => serde_json::from_str(json.get())
            .ok()
            .map(|Text(text)| Some(text)),
        None => (json.get() == "null").then_some(None),
    }
}

pub fn text<E: de::Error>(json: &RawValue, max_bytes: usize) -> Result<Option<String>, E> {
    let text =
        string_or_null(json).ok_or_else(|| E::custom("it is not a string of Unicode text"))?;
    match text.as_deref().map_or(0, str::len) {
        length if length > max_bytes => Err(E::custom(format_args!(
            "it is too long: {length} bytes, and the limit is {max_bytes}"
        ))),
        _ => Ok(text.map(Cow::into_owned)),
    }
}

/// A list of up to this many strings and nulls, read with no allocation for each. It is for the
/// quick pass, whose errors nobody sees.
pub struct PlainVersions(pub usize);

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
            if versions.positions() > self.0 {
                return Err(de::Error::custom("too many"));
            }
        }
        Ok(versions)
    }
}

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
