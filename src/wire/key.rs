//! A key as a JSON value: a string, a whole number, or `{"hex": "..."}` for bytes that are not
//! UTF-8.

use std::borrow::Cow;

use serde::Deserialize;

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

pub fn write_key(out: &mut Vec<u8>, key: &[u8]) {
    match str::from_utf8(key) {
        Ok(text) => serde_json::to_writer(out, text).expect("a vector takes every write"),
        Err(_) => {
            let hex: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
            out.extend(format!(r#"{{"hex":"{hex}"}}"#).bytes());
        }
    }
}

/// Reads a key that is written as `{"hex": "..."}`.
pub fn from_hex(json: &[u8]) -> Option<Vec<u8>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Hex<'a> {
        hex: &'a str,
    }
    let Hex { hex } = serde_json::from_slice(json).ok()?;
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let byte = |pair: &[u8]| Some((digit(pair[0])? * 16 + digit(*pair.get(1)?)?) as u8);
    hex.as_bytes().chunks(2).map(byte).collect()
}
