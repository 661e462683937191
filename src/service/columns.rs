//! The checks on the lists that a request sends beside its keys: payloads and versions.

use super::request::{KeysRequest, Refusal};
use crate::model::MAX_VERSION_BYTES;
use crate::{Error, Result};

/// Clients' JSON parsers recurse, and a payload that they cannot read would spoil a whole reclaim.
const MAX_PAYLOAD_DEPTH: usize = 64;

/// The positions whose payload or version cannot be kept, in order. Fails if a whole list is wrong.
pub fn refusals(request: &KeysRequest, max_payload_bytes: usize) -> Result<Vec<Refusal>> {
    let mut refusals = Vec::new();

    if let Some(payloads) = &request.payloads {
        if request.lease.is_none() && !request.queue {
            return Err(Error::Invalid(
                "`payloads` are kept only while a key is unfinished: send a `lease` or `\"queue\": true` too".into(),
            ));
        }
        check_length("payloads", payloads.len(), request)?;
        for (position, payload) in payloads.iter().enumerate() {
            if let Some(payload) = payload
                && let Some(detail) = payload_fault(payload, max_payload_bytes)
            {
                refusals.push(Refusal { position, detail });
            }
        }
    }

    if let Some(versions) = &request.versions {
        check_length("versions", versions.positions(), request)?;
        for position in 0..versions.positions() {
            let length = versions.get(position).map_or(0, str::len);
            if length > MAX_VERSION_BYTES {
                let detail = format!(
                    "the version is too long: {length} bytes, and the limit is {MAX_VERSION_BYTES}"
                );
                refusals.push(Refusal { position, detail });
            }
        }
        for &position in &request.bad_versions {
            let detail = "the version is not a string of Unicode text".into();
            refusals.push(Refusal { position, detail });
        }
        refusals.sort_by_key(|refusal| refusal.position);
    }

    Ok(refusals)
}

fn check_length(name: &str, length: usize, request: &KeysRequest) -> Result<()> {
    let keys = request.keys.positions();
    if length == keys {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "there are {length} `{name}` for {keys} keys: send one for each key, with null for none"
    )))
}

/// Why a payload cannot be kept, if it cannot.
fn payload_fault(payload: &str, max_bytes: usize) -> Option<String> {
    let length = payload.len();
    if length > max_bytes {
        return Some(format!(
            "the payload is too long: {length} bytes, and the limit is {max_bytes}"
        ));
    }
    if depth(payload) > MAX_PAYLOAD_DEPTH {
        return Some(format!(
            "the payload is nested more than {MAX_PAYLOAD_DEPTH} deep"
        ));
    }
    None
}

/// How deeply valid JSON text nests.
fn depth(json: &str) -> usize {
    let mut depth = 0;
    let mut deepest = 0;
    let mut quoted = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => {
                // Skip the escaped character, which may be a quote.
                bytes.next();
            }
            b'"' => quoted = !quoted,
            b'[' | b'{' if !quoted => depth += 1,
            b']' | b'}' if !quoted => depth -= 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}
