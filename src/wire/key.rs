//! A key as a JSON value: a string, a whole number, or `{"hex": "..."}` for bytes that are not
//! UTF-8.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::value::RawValue;

use crate::model::{KeyKind, integer};

/// A line of this length has room for the longest key with every byte escaped.
pub const MAX_LINE_BYTES: usize = 1 << 20;

/// A key in its stored form. Under `KeyKind::Bytes` that is also a key as sent, and as read.
pub struct JsonKey<'a>(pub KeyKind, pub Cow<'a, [u8]>);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Hex<'a> {
    hex: &'a str,
}

impl Serialize for JsonKey<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(kind, key) = self;
        if let (KeyKind::Integer, Some(number)) = (kind, integer::from_stored(key)) {
            return serializer.serialize_u64(number);
        }
        if let Ok(text) = str::from_utf8(key) {
            return serializer.serialize_str(text);
        }
        let hex: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
        Hex { hex: &hex }.serialize(serializer)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for JsonKey<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let key = read_key(json.as_bytes()).map_err(de::Error::custom)?;
        Ok(Self(KeyKind::Bytes, key))
    }
}

/// The key that a value stands for. A number gives its digits, so none is ever rounded.
pub fn read_key(value: &[u8]) -> Result<Cow<'_, [u8]>, &'static str> {
    let key = match value.first() {
        Some(b'"') => (serde_json::from_slice(value).ok()).map(|s: String| s.into_bytes().into()),
        Some(b'{') => from_hex(value).map(Cow::Owned),
        _ => (value.iter().all(u8::is_ascii_digit)).then_some(value.into()),
    };
    match key {
        Some(key) if key.is_empty() => Err("the key is empty"),
        Some(key) => Ok(key),
        None => Err(r#"the line is not one JSON string, whole number or {"hex": "..."}"#),
    }
}

/// Reads a key that is written as `{"hex": "..."}`.
pub fn from_hex(json: &[u8]) -> Option<Vec<u8>> {
    let Hex { hex } = serde_json::from_slice(json).ok()?;
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let byte = |pair: &[u8]| Some((digit(pair[0])? * 16 + digit(*pair.get(1)?)?) as u8);
    hex.as_bytes().chunks(2).map(byte).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_key_is_written_lossily() {
        let json = |kind, key: &[u8]| serde_json::to_string(&JsonKey(kind, key.into())).unwrap();
        assert_eq!(json(KeyKind::Bytes, b"a\n\"b"), r#""a\n\"b""#);
        assert_eq!(json(KeyKind::Bytes, b"\x00\xff"), r#"{"hex":"00ff"}"#);
        assert_eq!(json(KeyKind::Bytes, b"12345678"), r#""12345678""#);
        assert_eq!(json(KeyKind::Integer, &[0xff; 8]), u64::MAX.to_string());
    }
}
