//! Reads the fields of a body that do not hold keys.

use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Unexpected, Visitor};
use serde_json::value::RawValue;

use super::pass::{Mode, Pass};
use super::values::{bounded_text, delay, string_or_null, word};
use super::versions::PlainVersions;
use crate::model::{MAX_REASON_BYTES, MAX_VERSION_BYTES, Versions};
use crate::service::Selection;
use crate::util::Span;

/// Reads the next value of `map`, which is that of `field`.
pub fn read_option<'de, A: MapAccess<'de>>(
    pass: &mut Pass<'_>,
    field: &str,
    map: &mut A,
) -> Result<(), A::Error> {
    let request = &mut pass.request;
    match field {
        "ttl" => {
            let ttl: Option<Span> = word(map.next_value()?)?;
            request.ttl = ttl.map(|Span(ttl)| ttl);
        }
        "lease" => request.lease = word(map.next_value()?)?,
        "queue" => {
            let queue: Option<bool> = word(map.next_value()?)?;
            request.queue = queue == Some(true);
        }
        "retry" => {
            let retry: Option<bool> = word(map.next_value()?)?;
            request.no_retry = retry == Some(false);
        }
        "retry_after" => request.retry_after = delay(map.next_value()?)?,
        "reason" => {
            let reason = bounded_text(map.next_value()?, MAX_REASON_BYTES)?;
            request.reason = reason.map(Box::from);
        }
        "version" => pass.version = Some(bounded_text(map.next_value()?, MAX_VERSION_BYTES)?),
        "prefix" => request.prefix = Some(map.next_value()?),
        "all" => {
            let all: bool = word(map.next_value()?)?;
            if !all {
                return Err(de::Error::custom(
                    "send true, or `keys` or `reasons` in its place",
                ));
            }
            request.selection = Some(Selection::All);
        }
        "reasons" => read_reasons(pass, map)?,
        "versions" if pass.mode == Mode::Quick => {
            let max_keys = pass.spec.limits.max_keys;
            request.versions = Some(map.next_value_seed(PlainVersions { max_keys })?);
        }
        "versions" => read_versions_carefully(pass, map)?,
        "payloads" => read_payloads(pass, map)?,
        _ => unreachable!("the field `{field}` is in a shape, but has no reader"),
    }
    Ok(())
}

/// An empty reason stands for no reason, as `null` does.
fn read_reasons<'de, A: MapAccess<'de>>(pass: &mut Pass<'_>, map: &mut A) -> Result<(), A::Error> {
    let mut reasons = HashSet::new();
    let is_list = read_list(pass, map, |json| {
        let reason = bounded_text(json, MAX_REASON_BYTES)?.filter(|text| !text.is_empty());
        reasons.insert(reason.map(Box::from));
        Ok(())
    })?;
    if !is_list {
        return Err(de::Error::custom("send a list"));
    }
    pass.request.selection = Some(Selection::Reasons(reasons));
    Ok(())
}

/// Notes the positions whose version is not text, so that the service can reject those keys alone.
fn read_versions_carefully<'de, A: MapAccess<'de>>(
    pass: &mut Pass<'_>,
    map: &mut A,
) -> Result<(), A::Error> {
    let mut versions = Versions::default();
    let mut bad_positions = Vec::new();
    let is_list = read_list(pass, map, |json| {
        match string_or_null(json) {
            Some(version) => versions.push(version.as_deref()),
            None => {
                bad_positions.push(versions.positions());
                versions.push(None);
            }
        }
        Ok(())
    })?;
    if is_list {
        pass.request.versions = Some(versions);
        pass.request.bad_versions = bad_positions;
    }
    Ok(())
}

fn read_payloads<'de, A: MapAccess<'de>>(pass: &mut Pass<'_>, map: &mut A) -> Result<(), A::Error> {
    let mut payloads = Vec::new();
    let is_list = read_list(pass, map, |json| {
        match json.get() {
            "null" => payloads.push(None),
            payload => payloads.push(Some(payload.into())),
        }
        Ok(())
    })?;
    if is_list {
        pass.request.payloads = Some(payloads);
    }
    Ok(())
}

/// Passes each element of the next value to `each`. Returns false if the value is `null`.
fn read_list<'de, A: MapAccess<'de>>(
    pass: &mut Pass<'_>,
    map: &mut A,
    each: impl FnMut(&'de RawValue) -> serde_json::Result<()>,
) -> Result<bool, A::Error> {
    map.next_value_seed(List { pass, each })
}

/// A list of at most `max_keys` values, or `null`.
struct List<'p, 'a, F> {
    pass: &'p mut Pass<'a>,
    each: F,
}

impl<'de, F: FnMut(&'de RawValue) -> serde_json::Result<()>> DeserializeSeed<'de>
    for List<'_, '_, F>
{
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<bool, D::Error> {
        reader.deserialize_any(self)
    }
}

impl<'de, F: FnMut(&'de RawValue) -> serde_json::Result<()>> Visitor<'de> for List<'_, '_, F> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<bool, E> {
        Err(E::invalid_type(Unexpected::Other("string"), &self))
    }

    fn visit_unit<E>(self) -> Result<bool, E> {
        Ok(false)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<bool, A::Error> {
        let mut count = 0;
        while let Some(json) = list.next_element()? {
            (self.each)(json).map_err(de::Error::custom)?;
            count += 1;
            self.pass.check_count(count)?;
        }
        Ok(true)
    }
}
