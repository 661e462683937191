//! Reads the small values that stand beside a body's keys. No error quotes a long one.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, de};
use serde_json::value::RawValue;

use crate::util::Span;
use crate::wire::json::Text;

/// More than any field's name, `ttl` or `lease` needs.
pub const MAX_WORD_BYTES: usize = 200;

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
