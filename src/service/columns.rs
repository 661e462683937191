//! The checks on the lists that a request sends beside its keys: payloads and versions.

use super::request::{KeysRequest, Refusal};
use crate::model::MAX_VERSION_BYTES;
use crate::{Error, Result};

/// Clients' JSON parsers recurse, and a payload that they cannot read would spoil a whole reclaim.
const MAX_PAYLOAD_DEPTH: usize = 64;

/// The positions whose payload or version cannot be kept, in order, and why.
pub fn refusals(request: &KeysRequest, max_payload_bytes: usize) -> Result<Vec<Refusal>> {
    let mut refusals = of_payloads(request, max_payload_bytes)?;
    if let Some(versions) = &request.versions {
        check_length("versions", versions.positions(), request)?;
        for at in 0..versions.positions() {
            let length = versions.get(at).map_or(0, str::len);
            if length > MAX_VERSION_BYTES {
                let why = format!(
                    "the version is too long: {length} bytes, and the limit is {MAX_VERSION_BYTES}"
                );
                refusals.push((at, why));
            }
        }
        let not_text = |&at| (at, "the version is not a string of Unicode text".into());
        refusals.extend(request.bad_versions.iter().map(not_text));
        refusals.sort_by_key(|refusal| refusal.0);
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

fn of_payloads(request: &KeysRequest, max_bytes: usize) -> Result<Vec<Refusal>> {
    let Some(payloads) = &request.payloads else {
        return Ok(Vec::new());
    };
    if request.lease.is_none() && !request.queue {
        return Err(Error::Invalid(
            "`payloads` are kept only while a key is unfinished: send a `lease` or `\"queue\": true` too".into(),
        ));
    }
    check_length("payloads", payloads.len(), request)?;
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
