//! The bodies and queries of requests, and the answers. Their doc comments appear in the OpenAPI
//! document.

use std::borrow::Cow;
use std::num::NonZeroU64;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use super::key::JsonKey;
use crate::engine::{Entry, SetAsidePage};
use crate::model::{Holder, HostCount, KeyKind, KeyState, Rejected, SetInfo, UnfinishedKey};
use crate::util::{END_OF_TIME, Millis, Span};

/// The names of the fields in the answers to requests with keys.
pub mod field {
    pub const NEW: &str = "new";
    pub const CHANGED: &str = "changed";
    pub const ADDED: &str = "added";
    pub const PRESENT: &str = "present";
    pub const MAYBE: &str = "maybe";
    pub const ENTRIES: &str = "entries";
    pub const REMOVED: &str = "removed";
    pub const ACKED: &str = "acked";
    pub const FAILED: &str = "failed";
    pub const REQUEUED: &str = "requeued";
    pub const ANSWERS: &str = "answers";
    pub const REJECTED: &str = "rejected";
}

/// A body of keys, as a client writes it.
#[derive(Default, Serialize)]
pub struct KeysToSend<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<Vec<JsonKey<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasons: Option<Vec<Option<&'a str>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub all: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payloads: Option<Vec<Option<&'a RawValue>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub versions: Option<Vec<Option<&'a str>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<Span>,
}

/// The answer to a request with keys: these fields, and `rejected` too if any key was rejected.
pub struct KeysAnswer<'a, T> {
    pub fields: &'a [(&'static str, T)],
    pub rejected: &'a [Rejected],
}

impl<T: Serialize> Serialize for KeysAnswer<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        for (name, value) in self.fields {
            object.serialize_entry(name, value)?;
        }
        if !self.rejected.is_empty() {
            object.serialize_entry(field::REJECTED, self.rejected)?;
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
    #[param(value_type = Option<u64>, format = "uint64", nullable = false)]
    #[param(minimum = 1, maximum = 18446744073709551615u64)]
    pub limit: Option<NonZeroU64>,
    /// The last page's `cursor`.
    #[param(value_type = Option<String>, nullable = false)]
    pub cursor: Option<Cursor>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CountQuery {
    /// Count only the keys under it. It is read as `/remove` reads it.
    #[param(nullable = false, min_length = 1)]
    pub prefix: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExportQuery {
    /// Only the keys under it. It is read as `/remove` reads it.
    #[param(nullable = false, min_length = 1)]
    pub prefix: Option<String>,
    /// Only the keys in this state.
    #[param(value_type = KeyState, required = false)]
    pub state: Option<KeyState>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HostsQuery {
    /// The most hosts to list; 20 if absent.
    #[param(value_type = Option<u64>, format = "uint64", nullable = false)]
    #[param(minimum = 1, maximum = 18446744073709551615u64)]
    pub limit: Option<NonZeroU64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct KeyCount {
    pub count: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Hosts {
    /// Largest first, and by name among equals.
    pub hosts: Vec<HostCount>,
}

/// Where the next page of a list starts. It needs no escaping in a URL.
pub struct Cursor(pub Vec<u8>);

impl std::fmt::Display for Cursor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&BASE64_URL_SAFE_NO_PAD.encode(&self.0))
    }
}

impl Serialize for Cursor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Cursor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        match BASE64_URL_SAFE_NO_PAD.decode(text) {
            Ok(bytes) => Ok(Self(bytes)),
            Err(_) => Err(de::Error::custom(
                "it is not one that a page of this list gave",
            )),
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReleaseQuery {
    /// `true` says that the worker has crashed, so the lease ends as if it had lapsed.
    #[param(nullable = false)]
    pub lapse: Option<bool>,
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
    /// `null` for a key that has none.
    #[schema(value_type = Vec<Option<String>>)]
    pub versions: Vec<Option<Cow<'a, str>>>,
}

impl<'a> WorkList<'a> {
    pub fn new(kind: KeyKind, work: &'a [UnfinishedKey]) -> Self {
        let key = |one: &'a UnfinishedKey| JsonKey(kind, (&one.key).into());
        Self {
            keys: work.iter().map(key).collect(),
            payloads: work.iter().map(|one| payload(&one.payload)).collect(),
            versions: work
                .iter()
                .map(|one| one.version.as_deref().map(Cow::from))
                .collect(),
        }
    }
}

/// What a page of set-aside keys has beside a `WorkList`.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Failures<'a> {
    pub attempts: Vec<u32>,
    /// `null` for a key that has none.
    #[schema(value_type = Vec<Option<String>>)]
    pub reasons: Vec<Option<Cow<'a, str>>>,
    /// Pass it back for the next page; `null` on the last.
    #[schema(value_type = Option<String>, required)]
    pub cursor: Option<Cursor>,
}

#[derive(Serialize, ToSchema)]
pub struct SetAsideList<'a> {
    #[serde(flatten)]
    work: WorkList<'a>,
    #[serde(flatten)]
    failures: Failures<'a>,
}

impl<'a> SetAsideList<'a> {
    pub fn new(kind: KeyKind, page: &'a SetAsidePage) -> Self {
        let keys = || page.keys.iter();
        let failures = Failures {
            attempts: keys().map(|key| key.attempts).collect(),
            reasons: keys()
                .map(|key| key.reason.as_deref().map(Cow::from))
                .collect(),
            cursor: page.next.clone().map(Cursor),
        };
        let work = WorkList::new(kind, &page.keys);
        Self { work, failures }
    }
}

/// A stored payload, to be written out as it was sent.
fn payload(text: &Option<Box<str>>) -> Option<&RawValue> {
    serde_json::from_str(text.as_deref()?).ok()
}

#[derive(Default, Serialize, ToSchema)]
#[schema(as = Entry)]
pub struct EntryView<'a> {
    #[schema(format = DateTime)]
    first_seen: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime)]
    expires_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<&'a str>,
    /// When a claim last replaced its version.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime)]
    changed_at: Option<String>,
    /// The lease that holds or last held an unfinished key.
    #[serde(skip_serializing_if = "Option::is_none")]
    lease: Option<String>,
    /// `unfinished`, `waiting`, `reclaimable` or `set_aside`; absent once the key is finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<&'static str>,
    /// When a waiting key becomes reclaimable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime)]
    reclaimable_at: Option<String>,
    /// Why its last attempt failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    /// The attempts that failed, and the one under way.
    #[serde(skip_serializing_if = "Option::is_none")]
    attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Value, required = false)]
    payload: Option<&'a RawValue>,
}

impl<'a> From<&'a Entry> for EntryView<'a> {
    fn from(entry: &'a Entry) -> Self {
        let row = &entry.row;
        let unfinished = entry.unfinished.as_ref();
        let expiry = row.expiry(unfinished.map(|key| (key.holder, key.turn)));
        let mut view = Self {
            first_seen: rfc3339(row.first_seen),
            expires_at: expiry.or(row.expires_at).map(rfc3339),
            version: row.version.as_deref(),
            changed_at: row.changed_at.map(rfc3339),
            ..Self::default()
        };
        let Some(key) = unfinished else {
            return view;
        };

        view.state = Some(match key.holder {
            _ if entry.reclaimable => "reclaimable",
            Holder::SetAside => "set_aside",
            Holder::Delayed => "waiting",
            Holder::Lease(_) | Holder::Queue(_) => "unfinished",
        });
        if key.holder == Holder::Delayed && !entry.reclaimable {
            view.reclaimable_at = Some(rfc3339(key.turn));
        }
        let lease = key.holder.lease().or(key.last_lease);
        view.lease = lease.map(|id| id.to_string());
        view.reason = key.reason.as_deref();
        view.attempts = Some(key.attempts);
        view.payload = payload(&key.payload);
        view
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

#[derive(Serialize, Deserialize, ToSchema)]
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
