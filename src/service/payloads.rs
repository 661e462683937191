//! The checks on a claim's payloads.

use super::request::{KeysRequest, Refusal};
use crate::{Error, Result};

/// Clients' JSON parsers recurse, and a payload that they cannot read would spoil a whole reclaim.
const MAX_PAYLOAD_DEPTH: usize = 64;

/// The positions whose payload cannot be kept, in order, and why.
pub fn refusals(request: &KeysRequest, max_bytes: usize) -> Result<Vec<Refusal>> {
    let Some(payloads) = &request.payloads else {
        return Ok(Vec::new());
    };
    if request.lease.is_none() {
        return Err(Error::Invalid(
            "`payloads` are kept only while a key is unfinished: send a `lease` too".into(),
        ));
    }
    if payloads.len() != request.keys.positions() {
        return Err(Error::Invalid(format!(
            "there are {} `payloads` for {} keys: send one for each key, with null for none",
            payloads.len(),
            request.keys.positions()
        )));
    }
    let fault = |payload: &str| match payload.len() {
        length if length > max_bytes => Some(format!(
            "the payload is too long: {length} bytes, and the limit is {max_bytes}"
        )),
        _ if depth(payload) > MAX_PAYLOAD_DEPTH => Some(format!(
            "the payload is nested more than {MAX_PAYLOAD_DEPTH} deep"
        )),
        _ => None,
    };
    let faults = payloads.iter().enumerate();
    Ok(faults
        .filter_map(|(at, payload)| Some((at, fault(payload.as_deref()?)?)))
        .collect())
}

/// How deeply valid JSON text nests.
fn depth(json: &str) -> usize {
    let (mut depth, mut deepest, mut quoted) = (0, 0, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => quoted = !quoted,
            b'[' | b'{' if !quoted => depth += 1,
            b']' | b'}' if !quoted => depth -= 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}
