//! Reads the fields of a body that do not hold keys.

use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Unexpected, Visitor};
use serde_json::value::RawValue;

use super::pass::Pass;
use super::values::{delay, string_or_null, text, word};
use super::versions::PlainVersions;
use crate::model::{MAX_REASON_BYTES, MAX_VERSION_BYTES, Versions};
use crate::service::Selection;
use crate::util::Span;

impl Pass<'_> {
    /// Reads the value of a field that does not hold keys.
    pub fn read_option<'de, A: MapAccess<'de>>(
        &mut self,
        field: &str,
        map: &mut A,
    ) -> Result<(), A::Error> {
        let request = &mut self.request;
        match field {
            "ttl" => request.ttl = word::<Option<Span>, _>(map.next_value()?)?.map(|ttl| ttl.0),
            "lease" => request.lease = word(map.next_value()?)?,
            "queue" => request.queue = word::<Option<bool>, _>(map.next_value()?)? == Some(true),
            "retry" => {
                request.no_retry = word::<Option<bool>, _>(map.next_value()?)? == Some(false)
            }
            "retry_after" => request.retry_after = delay(map.next_value()?)?,
            "reason" => request.reason = text(map.next_value()?, MAX_REASON_BYTES)?.map(Box::from),
            "version" => self.version = Some(text(map.next_value()?, MAX_VERSION_BYTES)?),
            "prefix" => request.prefix = Some(map.next_value()?),
            "all" if word(map.next_value()?)? => request.selection = Some(Selection::All),
            "all" => {
                return Err(de::Error::custom(
                    "send true, or `keys` or `reasons` in its place",
                ));
            }
            "reasons" => {
                let mut reasons = HashSet::new();
                let is_list = self.read_list(map, |json| {
                    let reason = text(json, MAX_REASON_BYTES)?.filter(|text| !text.is_empty());
                    reasons.insert(reason.map(Box::from));
                    Ok(())
                })?;
                if !is_list {
                    return Err(de::Error::custom("send a list"));
                }
                self.request.selection = Some(Selection::Reasons(reasons));
            }
            "versions" if !self.careful => {
                let plain = PlainVersions(self.spec.limits.max_keys);
                request.versions = Some(map.next_value_seed(plain)?);
            }
            "versions" => {
                let (mut versions, mut bad) = (Versions::default(), Vec::new());
                let is_list = self.read_list(map, |json| {
                    let version = string_or_null(json);
                    bad.extend(version.is_none().then_some(versions.positions()));
                    versions.push(version.flatten().as_deref());
                    Ok(())
                })?;
                (self.request.versions, self.request.bad_versions) =
                    (is_list.then_some(versions), bad);
            }
            _ => {
                let mut payloads = Vec::new();
                let is_list = self.read_list(map, |json| {
                    payloads.push((json.get() != "null").then(|| json.get().into()));
                    Ok(())
                })?;
                self.request.payloads = is_list.then_some(payloads);
            }
        }
        Ok(())
    }

    /// Passes each element of the next value to `each`. Returns false if the value is `null`.
    fn read_list<'de, A: MapAccess<'de>>(
        &mut self,
        map: &mut A,
        each: impl FnMut(&'de RawValue) -> serde_json::Result<()>,
    ) -> Result<bool, A::Error> {
        map.next_value_seed(List(self, each))
    }
}

/// A list of at most `max_keys` values, or `null`.
struct List<'p, 'a, F>(&'p mut Pass<'a>, F);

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
            self.1(json).map_err(de::Error::custom)?;
            count += 1;
            self.0.check_count(count)?;
        }
        Ok(true)
    }
}
