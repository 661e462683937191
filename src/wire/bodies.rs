//! The bodies and queries of requests, and the answers. Their doc comments appear in the OpenAPI
//! document.

use std::num::NonZeroU64;
use std::time::{Duration, SystemTime};

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use super::key::JsonKey;
use crate::engine::Entry;
use crate::model::{Holder, KeyKind, Rejected, SetInfo, UnfinishedKey};
use crate::util::{END_OF_TIME, Millis, Span};

/// The name of the field that holds the answer to a request with keys.
pub mod field {
    pub const NEW: &str = "new";
    pub const ADDED: &str = "added";
    pub const PRESENT: &str = "present";
    pub const MAYBE: &str = "maybe";
    pub const ENTRIES: &str = "entries";
    pub const REMOVED: &str = "removed";
    pub const ACKED: &str = "acked";
    pub const REJECTED: &str = "rejected";
}

/// A field and its value, with `rejected` beside it if any key was.
pub struct KeysAnswer<'a, T>(pub &'static str, pub T, pub &'a [Rejected]);

impl<T: Serialize> Serialize for KeysAnswer<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(name, value, rejected) = self;
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry(name, value)?;
        if !rejected.is_empty() {
            object.serialize_entry(field::REJECTED, rejected)?;
        }
        object.end()
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CheckQuery {
    /// `false` asks the filter alone, whose `false` is certain and whose `true` is not.
    #[param(nullable = false)]
    pub confirm: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SetAsideQuery {
    /// The most keys to list; 100 if absent.
    #[param(value_type = Option<u64>, format = "uint64", minimum = 1, nullable = false)]
    pub limit: Option<NonZeroU64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewLease {
    /// How long the lease lasts from each renewal; 30 seconds if absent.
    #[schema(value_type = Option<String>, example = "30s")]
    pub ttl: Option<Span>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Opened {
    pub lease: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Renewed {
    pub lease: String,
    #[schema(value_type = String, example = "30s")]
    pub ttl: Span,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Reclaim)]
pub struct ReclaimBody {
    /// The lease that takes the keys over.
    pub lease: String,
    /// The most keys to take; 100 if absent.
    #[schema(value_type = Option<u64>, format = "uint64", minimum = 1)]
    pub limit: Option<NonZeroU64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct WorkList<'a> {
    /// Spelled as first sent.
    #[schema(value_type = Vec<Value>)]
    #[serde(borrow)]
    pub keys: Vec<JsonKey<'a>>,
    /// `null` for a key that has none.
    #[schema(value_type = Vec<Value>)]
    pub payloads: Vec<Option<&'a RawValue>>,
    /// Only in the list of keys that were set aside.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<Vec<u32>>,
}

impl<'a> WorkList<'a> {
    pub fn new(kind: KeyKind, work: &'a [UnfinishedKey], with_attempts: bool) -> Self {
        let key = |one: &'a UnfinishedKey| JsonKey(kind, (&one.key).into());
        Self {
            keys: work.iter().map(key).collect(),
            payloads: work.iter().map(|one| payload(&one.payload)).collect(),
            attempts: with_attempts.then(|| work.iter().map(|one| one.attempts).collect()),
        }
    }
}

/// A stored payload, to be written out as it was sent.
fn payload(text: &Option<Box<str>>) -> Option<&RawValue> {
    serde_json::from_str(text.as_deref()?).ok()
}

#[derive(Serialize, ToSchema)]
#[schema(as = Entry)]
pub struct EntryView<'a> {
    #[schema(format = DateTime)]
    first_seen: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime)]
    expires_at: Option<String>,
    /// The lease that holds or last held an unfinished key.
    #[serde(skip_serializing_if = "Option::is_none")]
    lease: Option<String>,
    /// `unfinished`, `reclaimable` or `set_aside`; absent once the key is finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<&'static str>,
    /// How many leases have held it.
    #[serde(skip_serializing_if = "Option::is_none")]
    attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Value, required = false)]
    payload: Option<&'a RawValue>,
}

impl<'a> From<&'a Entry> for EntryView<'a> {
    fn from(entry: &'a Entry) -> Self {
        let unfinished = entry.unfinished.as_ref();
        let (lease, state) = match unfinished.map(|key| key.holder) {
            None => (None, None),
            Some(Holder::SetAside) => (None, Some("set_aside")),
            Some(Holder::Lease(id)) if entry.reclaimable => (Some(id), Some("reclaimable")),
            Some(Holder::Lease(id)) => (Some(id), Some("unfinished")),
        };
        Self {
            first_seen: rfc3339(entry.row.first_seen),
            expires_at: entry.row.expires_at.map(rfc3339),
            lease: lease.map(|id| id.to_string()),
            state,
            attempts: unfinished.map(|key| key.attempts),
            payload: unfinished.and_then(|key| payload(&key.payload)),
        }
    }
}

fn rfc3339(time: Millis) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(time.min(END_OF_TIME));
    humantime::format_rfc3339_millis(time).to_string()
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        EntryView::from(self).serialize(serializer)
    }
}

#[derive(Serialize, ToSchema)]
pub struct Sets {
    pub sets: Vec<SetInfo>,
}

#[derive(Serialize, ToSchema)]
pub struct Rebuilding {
    pub rebuilding: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Health {
    pub status: &'static str,
}
