//! Why a key is a duplicate.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde_json::value::RawValue;

use crate::engine::{Entry, MAX_WORK_BYTES};
use crate::model::Holder;
use crate::model::key::{BatchBuilder, MAX_KEY_BYTES};
use crate::server::http::batch::Batch;
use crate::server::http::call::Call;
use crate::server::http::json;
use crate::server::http::parse::Shape;
use crate::server::http::problem::{Answer, Code};
use crate::util::clock::Millis;

/// Any key may bring a payload with it, so the engine is asked for this many at a time.
const STEP: usize = 128;

/// The last moment that RFC 3339 can write, at the end of the year 9999.
const END_OF_TIME: Millis = 253_402_300_799_999;

#[derive(Serialize, utoipa::ToSchema)]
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
            payload: unfinished.and_then(|key| json::payload(&key.payload)),
        }
    }
}

fn rfc3339(time: Millis) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(time.min(END_OF_TIME));
    humantime::format_rfc3339_millis(time).to_string()
}

/// Ask why each key is a duplicate
#[utoipa::path(
    post, path = "/lookup", tag = "keys",
    request_body(content = ref("#/components/schemas/Keys"), content_type = "application/json"),
    responses((status = 200, description = "What is stored about each key, or `null`",
        body = ref("#/components/schemas/Entries"), content_type = "application/json"))
)]
pub async fn lookup(mut call: Call) -> Answer {
    let max_payload = call.app.settings.max_payload_bytes.0 as usize;
    let room = |keys: usize| keys.saturating_mul(max_payload).min(MAX_WORK_BYTES);
    let batch = Batch::read_for_answer(&mut call, Shape::Keys, room).await?;
    let keys = &batch.keys;

    let mut repeats = vec![0; keys.len()];
    keys.places()
        .flatten()
        .for_each(|(index, _)| repeats[index] += 1);
    let (mut entries, mut payload_bytes) = (Vec::with_capacity(keys.len()), 0);
    for start in (0..keys.len()).step_by(STEP) {
        let mut step = BatchBuilder::new(batch.set.rules(), MAX_KEY_BYTES, STEP, 0);
        (start..keys.len().min(start + STEP)).for_each(|index| step.push_stored(keys.key(index)));
        for mut entry in batch.set.lookup(Arc::new(step.finish())).await? {
            if let Some(unfinished) = entry.as_mut().and_then(|entry| entry.unfinished.as_mut()) {
                unfinished.spelling = None;
                let length = unfinished.payload.as_deref().map_or(0, str::len);
                payload_bytes += length * repeats[entries.len()];
            }
            entries.push(entry);
        }
        if payload_bytes > MAX_WORK_BYTES {
            return Err(Code::TooLarge.because(format!(
                "these keys' payloads come to more than {MAX_WORK_BYTES} bytes: look up fewer at once"
            )));
        }
    }
    Ok(batch.each("entries", 48, |out, index, _| {
        json::write(out, &entries[index].as_ref().map(EntryView::from));
    }))
}
