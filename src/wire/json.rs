//! Reading and writing bodies, with errors that name the field at fault.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::problem::{Code, Problem};
use crate::model::SetChange;

/// The limit on a body that holds settings and no keys.
const MAX_SETTINGS_BYTES: usize = 128 << 10;

/// A string, which is borrowed unless it has escapes.
#[derive(Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// A body's text without any byte order mark, if it is UTF-8 and starts like a JSON object.
pub fn object_text(body: &[u8]) -> Result<&str, Problem> {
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

/// The problem for an error that arose while `field` was being read.
pub fn bad_json(field: Option<&str>, error: &serde_json::Error) -> Problem {
    if !error.is_data() {
        return Code::Malformed.because(format!("the body is not valid JSON: {error}"));
    }
    match field {
        Some(field) => Code::Invalid.because(format!("`{field}`: {error}")),
        None => Code::Invalid.because(error.to_string()),
    }
}

pub fn write(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    serde_json::to_writer(out, value).expect("answers have text keys, and memory takes any write");
}

/// Reads a body that holds no keys. An empty body stands for `{}`.
pub fn settings<T: DeserializeOwned>(body: &[u8]) -> Result<T, Problem> {
    if body.len() > MAX_SETTINGS_BYTES {
        return Err(Code::TooLarge.because(format!(
            "this path takes a few settings, in a body of at most {MAX_SETTINGS_BYTES} bytes"
        )));
    }
    if body.trim_ascii().is_empty() {
        return read("{}");
    }
    read(object_text(body)?)
}

/// The body of `PUT /sets/{name}`.
pub struct PutSetBody {
    pub change: SetChange,
    /// Whether the body has `name`, as it does when a client sends an earlier answer back.
    pub is_sent_back: bool,
}

/// Reads the body of a `PUT` of the set with this name.
pub fn put_set_body(body: &[u8], set: &str) -> Result<PutSetBody, Problem> {
    let refusal = match settings(body) {
        Ok(change) => {
            return Ok(PutSetBody {
                change,
                is_sent_back: false,
            });
        }
        Err(refusal) => refusal,
    };

    // `SetChange` has no `name`, so reading an answer that was sent back stops at that field.
    let mut fields: Map<String, Value> = settings(body)?;
    let Some(name) = fields.remove("name") else {
        return Err(refusal);
    };
    if name != set {
        return Err(Code::Invalid.because(
            "`name` is not the name in the path, and a set cannot be renamed: to copy another \
             set's settings, leave it out",
        ));
    }
    Ok(PutSetBody {
        change: read(&Value::from(fields).to_string())?,
        is_sent_back: true,
    })
}

/// Reads JSON text. An error names the top-level field in which it arose.
pub fn read<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Problem> {
    let mut reader = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let field = error.path().iter().next().map(ToString::to_string);
        bad_json(field.as_deref(), error.inner())
    })?;
    reader.end().map_err(|error| bad_json(None, &error))?;
    Ok(value)
}

/// The most elements that any field of this object has, and at least 1. The text need not be valid
/// JSON: nothing is checked.
pub fn longest_list(object: &[u8]) -> usize {
    let mut longest = 1;
    // The number of elements so far in the field that is being read.
    let mut length = 1;
    // The object's fields are at depth 1, and their elements at depth 2.
    let mut depth = 0usize;
    let mut in_string = false;

    let mut bytes = object.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => {
                // Skip the escaped byte, which may be a quote.
                bytes.next();
            }
            _ if in_string => {}
            b'[' | b'{' => depth += 1,
            // A client can send more closing brackets than opening ones.
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' if depth == 1 => length = 1,
            b',' if depth == 2 => {
                length += 1;
                longest = longest.max(length);
            }
            _ => {}
        }
    }
    longest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_put_may_carry_its_own_name() {
        let plain = put_set_body(br#"{"ttl": "1h"}"#, "a").unwrap();
        let named = put_set_body(br#"{"ttl": "1h", "name": "a"}"#, "a").unwrap();
        assert!(!plain.is_sent_back);
        assert!(named.is_sent_back);
        assert_eq!(plain.change, named.change);
    }

    #[test]
    fn bad_json_and_then_a_wrong_name_are_reported_before_a_bad_setting() {
        for (body, start) in [
            (r#"{"ttl": 1, "name": "b""#, "the body is not valid JSON"),
            (r#"{"ttl": 1, "name": "b"}"#, "`name` is not the name"),
            (r#"{"ttl": 1, "name": "a"}"#, "`ttl`: "),
            (r#"{"ttl": 1}"#, "`ttl`: "),
        ] {
            let problem = put_set_body(body.as_bytes(), "a").err().unwrap();
            assert!(problem.detail.starts_with(start), "{}", problem.detail);
        }
    }
}
