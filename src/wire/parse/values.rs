//! Reads the small values that stand beside a body's keys. No error quotes a long value.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, de};
use serde_json::value::RawValue;

use crate::util::Span;
use crate::wire::json::Text;

/// The limit on a short value. It is more than any field's name, `ttl` or `lease` needs.
pub const MAX_WORD_BYTES: usize = 200;

/// Reads a short value. It goes through `Value`, whose errors have no position, because the body's
/// reader adds the position in the body.
pub fn word<'de, T: Deserialize<'de>, E: de::Error>(json: &'de RawValue) -> Result<T, E> {
    if json.get().len() > MAX_WORD_BYTES {
        return Err(E::custom("the value is too long"));
    }
    let value: serde_json::Value = serde_json::from_str(json.get()).map_err(E::custom)?;
    T::deserialize(value).map_err(E::custom)
}

/// Reads a length of time that, unlike a `Span`, may be zero. `null` stands for zero too.
pub fn delay<E: de::Error>(json: &RawValue) -> Result<Duration, E> {
    let text = word::<Option<String>, E>(json)?.unwrap_or("0s".into());
    if humantime::parse_duration(text.trim()) == Ok(Duration::ZERO) {
        return Ok(Duration::ZERO);
    }
    let Span(delay) = text.parse().map_err(E::custom)?;
    Ok(delay)
}

/// Returns `Some(None)` for `null`. Returns `None` for any other JSON that is not a string, and for
/// a string with a lone surrogate.
#[inline]
pub fn string_or_null(json: &RawValue) -> Option<Option<Cow<'_, str>>> {
    let json = json.get();
    if json == "null" {
        return Some(None);
    }
    let unquoted = json.strip_prefix('"')?.strip_suffix('"')?;
    if !unquoted.contains('\\') {
        return Some(Some(unquoted.into()));
    }
    let Text(unescaped) = serde_json::from_str(json).ok()?;
    Some(Some(unescaped))
}

/// Reads a string of at most `max_bytes`, or `null`.
pub fn bounded_text<E: de::Error>(json: &RawValue, max_bytes: usize) -> Result<Option<String>, E> {
    let Some(text) = string_or_null(json) else {
        return Err(E::custom("it is not a string of Unicode text"));
    };
    let length = text.as_deref().map_or(0, str::len);
    if length > max_bytes {
        return Err(E::custom(format_args!(
            "it is too long: {length} bytes, and the limit is {max_bytes}"
        )));
    }
    Ok(text.map(Cow::into_owned))
}
