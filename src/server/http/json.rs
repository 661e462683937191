//! What reading and writing JSON have in common across handlers.

use std::fmt::Write;

use axum::body::Body;
use axum::http::{HeaderValue, header};
use axum::response::Response;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::budget::{Permit, answer_bytes};
use super::problem::{Answer, Code, Problem};
use crate::model::key::{KeyKind, integer};

/// A body's text, if it is UTF-8 and starts like a JSON object.
pub fn object_text(body: &[u8]) -> Answer<&str> {
    let text = str::from_utf8(body).map_err(|error| {
        Code::Malformed.because(format!(
            "the body is not UTF-8 at byte {}: send JSON in UTF-8, uncompressed",
            error.valid_up_to()
        ))
    })?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    if !text.trim_ascii_start().starts_with('{') {
        return Err(Code::Malformed
            .because(r#"the body is not a JSON object: send one, such as {"keys": ["a", "b"]}"#));
    }
    Ok(text)
}

pub fn bad_json(field: Option<&str>, error: &serde_json::Error) -> Problem {
    match (error.is_data(), field) {
        (false, _) => Code::Malformed.because(format!("the body is not valid JSON: {error}")),
        (true, Some(field)) => Code::Invalid.because(format!("`{field}`: {error}")),
        (true, None) => Code::Invalid.because(error.to_string()),
    }
}

pub fn write(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    serde_json::to_writer(out, value).expect("answers have text keys, and memory takes any write");
}

/// An answer of rendered JSON, which ends the request's hold on the budget.
pub fn respond(json: Vec<u8>, permit: Permit) -> Response {
    let mut response = Response::new(Body::from(answer_bytes(json, permit)));
    let kind = HeaderValue::from_static("application/json");
    response.headers_mut().insert(header::CONTENT_TYPE, kind);
    response
}

/// A stored payload, to be written out as it was sent.
pub fn payload(text: &Option<Box<str>>) -> Option<&RawValue> {
    serde_json::from_str(text.as_deref()?).ok()
}

/// A key in an answer: a string, a number in an integer set, or `{"hex": ...}` if it is not UTF-8.
pub struct Key<'a>(pub KeyKind, pub &'a [u8]);

impl Serialize for Key<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(kind, key) = *self;
        if let (KeyKind::Integer, Some(number)) = (kind, integer::from_stored(key)) {
            return serializer.serialize_u64(number);
        }
        if let Ok(text) = str::from_utf8(key) {
            return serializer.serialize_str(text);
        }
        let mut hex = String::with_capacity(2 * key.len());
        for byte in key {
            write!(hex, "{byte:02x}").map_err(serde::ser::Error::custom)?;
        }
        let mut object = serializer.serialize_map(Some(1))?;
        object.serialize_entry("hex", &hex)?;
        object.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_key_is_written_lossily() {
        let json = |kind, key| serde_json::to_string(&Key(kind, key)).unwrap();
        assert_eq!(json(KeyKind::Bytes, b"a\n\"b"), r#""a\n\"b""#);
        assert_eq!(json(KeyKind::Bytes, b"\x00\xff"), r#"{"hex":"00ff"}"#);
        assert_eq!(json(KeyKind::Bytes, b"12345678"), r#""12345678""#);
        assert_eq!(json(KeyKind::Integer, &[0xff; 8]), u64::MAX.to_string());
    }
}
