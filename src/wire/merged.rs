//! Splits the body of a merged request into the claims that it carries.
//!
//! Each claim's body is passed on byte for byte, so it is read exactly as it would be alone.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::json;
use super::parse::{KeysBody, Shape};
use super::problem::{Code, Problem};
use crate::service::budget::LARGE_BODY;

pub const MAX_CLAIMS: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Merged<'a> {
    #[serde(borrow)]
    claims: Vec<MergedClaim<'a>>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with `idempotency_key` and `body`"
)]
struct MergedClaim<'a> {
    idempotency_key: String,
    #[serde(borrow)]
    body: &'a RawValue,
}

/// Returns each claim's body and idempotency key. The bodies share the memory of `body`.
pub fn split(body: &Bytes) -> Result<Vec<(KeysBody, String)>, Problem> {
    let too_large = || {
        Code::TooLarge.because(format!(
            "a merged request has at most {MAX_CLAIMS} claims and {LARGE_BODY} bytes: merge fewer, \
             and send a large claim alone"
        ))
    };
    if body.len() > LARGE_BODY {
        return Err(too_large());
    }
    let Merged { claims } = json::read(json::object_text(body)?)?;
    if claims.len() > MAX_CLAIMS {
        return Err(too_large());
    }

    let mut sources = Vec::with_capacity(claims.len());
    for (at, claim) in claims.into_iter().enumerate() {
        let text = claim.body.get();
        let invalid = |fault| Code::Invalid.because(format!("`claims[{at}]`: {fault}"));
        if !fits_the_header(&claim.idempotency_key) {
            return Err(invalid(
                "`idempotency_key` must be one line of ASCII text, with no space at an end",
            ));
        }
        if !text.starts_with('{') {
            return Err(invalid(
                r#"`body` must be an object, such as {"keys": ["a"]}"#,
            ));
        }
        let keys = KeysBody {
            shape: Shape::Claim,
            bytes: body.slice_ref(text.as_bytes()),
        };
        sources.push((keys, claim.idempotency_key));
    }
    Ok(sources)
}

/// Whether a claim that is retried alone can send this as its `Idempotency-Key`.
fn fits_the_header(key: &str) -> bool {
    let is_printable = key.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    is_printable && key.trim_ascii() == key && !matches!(key, "" | "\"\"")
}
