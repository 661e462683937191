//! A key as a JSON value: a string, a whole number, or `{"hex": "..."}` for bytes that are not
//! UTF-8.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::value::RawValue;

use crate::model::{KeyKind, integer};

/// The limit on a line of keys. The longest key fits in it with every byte escaped.
pub const MAX_LINE_BYTES: usize = 1 << 20;

/// A key in its stored form, with the kind that says how to write it. Use `KeyKind::Bytes` for a
/// key as its caller spelled it. Deserialising always gives that kind.
pub struct JsonKey<'a>(pub KeyKind, pub Cow<'a, [u8]>);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Hex<'a> {
    hex: &'a str,
}

impl Serialize for JsonKey<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(kind, key) = self;
        if *kind == KeyKind::Integer
            && let Some(number) = integer::from_stored(key)
        {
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
        Some(b'"') => match serde_json::from_slice::<String>(value) {
            Ok(text) => Some(Cow::Owned(text.into_bytes())),
            Err(_) => None,
        },
        Some(b'{') => from_hex(value).map(Cow::Owned),
        _ if value.iter().all(u8::is_ascii_digit) => Some(Cow::Borrowed(value)),
        _ => None,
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
    hex.as_bytes().chunks(2).map(hex_byte).collect()
}

/// Returns `None` unless `pair` is two hexadecimal digits.
fn hex_byte(pair: &[u8]) -> Option<u8> {
    let &[high, low] = pair else {
        return None;
    };
    let high = char::from(high).to_digit(16)?;
    let low = char::from(low).to_digit(16)?;
    Some((high * 16 + low) as u8)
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
