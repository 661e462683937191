//! Reads that join rows with the lease index: lookups, lists, exports and dumps. Each works on one
//! snapshot, so it shows a single instant.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::schema::{self, PREFIX_LEN, SetId, Space, StoredRow};
use super::state::{Leases, SetState, decode_settings};
use crate::Result;
use crate::engine::{Chunks, Entry, MAX_WORK_BYTES};
use crate::lsm::{Slice, Snapshot};
use crate::model::key::RetryId;
use crate::model::{Holder, LeaseId, Record, Unfinished, UnfinishedKey};
use crate::util::clock::Millis;
use crate::util::threads::blocking;

const CHUNK_BYTES: usize = 256 << 10;

/// An entry of the lease index.
pub struct IndexEntry {
    pub index_key: Slice,
    pub unfinished: Unfinished,
    /// Roughly the memory that it takes.
    pub bytes: usize,
}

impl IndexEntry {
    pub fn key(&self) -> &[u8] {
        &self.index_key[PREFIX_LEN + 8..]
    }

    pub fn lease(&self) -> Option<LeaseId> {
        match self.unfinished.holder {
            Holder::Lease(id) => Some(id),
            Holder::SetAside => None,
        }
    }
}

pub fn held_by(
    snapshot: &dyn Snapshot,
    set: SetId,
    holder: Holder,
    from: Option<&[u8]>,
) -> impl Iterator<Item = Result<IndexEntry>> + use<> {
    let prefix = Space::Unfinished.key(set, &[holder.to_stored()]);
    snapshot
        .scan_from(&prefix, from.unwrap_or(&prefix))
        .map(move |pair| {
            let (index_key, value) = pair?;
            let unfinished = schema::decode_unfinished(holder, &value)?;
            Ok(IndexEntry {
                bytes: index_key.len() + value.len() + 64,
                index_key,
                unfinished,
            })
        })
}

pub fn work(key: &[u8], unfinished: Unfinished) -> UnfinishedKey {
    let Unfinished {
        spelling,
        payload,
        attempts,
        ..
    } = unfinished;
    UnfinishedKey {
        key: spelling.unwrap_or_else(|| key.to_vec()),
        payload,
        attempts,
    }
}

pub fn entry(
    snapshot: &dyn Snapshot,
    set: &SetState,
    key: &[u8],
    now: Millis,
) -> Result<Option<Entry>> {
    let Some(stored) = live_row(snapshot, set.id, key, now)? else {
        return Ok(None);
    };
    let reclaimable =
        matches!(stored.holder, Some(Holder::Lease(id)) if !set.leases.lock().is_live(id, now));
    let unfinished = unfinished(snapshot, set.id, key, stored)?;
    Ok(Some(Entry {
        row: stored.row,
        unfinished,
        reclaimable,
    }))
}

pub fn set_aside(
    snapshot: &dyn Snapshot,
    set: SetId,
    limit: usize,
    now: Millis,
) -> Result<Vec<UnfinishedKey>> {
    let (mut listed, mut bytes) = (Vec::new(), 0);
    for held in held_by(snapshot, set, Holder::SetAside, None) {
        if listed.len() >= limit || bytes >= MAX_WORK_BYTES {
            break;
        }
        let held = held?;
        if live_row(snapshot, set, held.key(), now)?.is_some() {
            bytes += held.bytes;
            listed.push(work(held.key(), held.unfinished.clone()));
        }
    }
    Ok(listed)
}

pub fn export(snapshot: &dyn Snapshot, set: SetId, now: Millis) -> Chunks<Vec<u8>> {
    let keys = live_rows(snapshot, set, now).map(|row| Ok(row?.0));
    in_chunks(keys, Vec::len)
}

pub fn dump(snapshot: Arc<dyn Snapshot>, now: Millis) -> Chunks<Record> {
    let sets = snapshot.scan(&[Space::Settings as u8]);
    let records = sets.flat_map(move |pair| {
        let records =
            pair.and_then(|(key, value)| dump_set(&snapshot, schema::set_of(&key)?, &value, now));
        records.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
    });
    in_chunks(records, |record| match record {
        Record::Key {
            key, unfinished, ..
        } => {
            let extra = |u: &Unfinished| u.payload.as_deref().map_or(0, str::len) + key.len();
            key.len() + unfinished.as_ref().map_or(0, extra)
        }
        Record::Receipt { keys, .. } => keys.iter().map(Vec::len).sum(),
        Record::Set(_) | Record::Lease { .. } => 0,
    })
}

fn dump_set(
    snapshot: &Arc<dyn Snapshot>,
    set: SetId,
    settings: &[u8],
    now: Millis,
) -> Result<Box<dyn Iterator<Item = Result<Record>> + Send>> {
    let leases = Leases::read(&**snapshot, set, now)?.open.into_iter();
    let head = std::iter::once(Record::Set(decode_settings(settings)?))
        .chain(leases.map(|(id, lease)| Record::Lease { id, ttl: lease.ttl }));
    let receipts = snapshot.scan(&Space::Receipt.prefix(set)).map(|pair| {
        let (key, value) = pair?;
        let number = |index| {
            schema::number_in(&key, index)?
                .try_into()
                .map_err(|_| schema::malformed())
        };
        let (lease, retry_id) = (LeaseId(number(0)?), RetryId(number(1)?));
        Ok(Record::Receipt {
            lease,
            retry_id,
            keys: schema::decode_receipt(&value)?,
        })
    });
    let snapshot = snapshot.clone();
    let keys = live_rows(&*snapshot, set, now).map(move |row| {
        let (key, stored) = row?;
        let unfinished = unfinished(&*snapshot, set, &key, stored)?;
        Ok(Record::Key {
            key,
            row: stored.row,
            unfinished,
        })
    });
    Ok(Box::new(head.map(Ok).chain(receipts).chain(keys)))
}

fn live_row(
    snapshot: &dyn Snapshot,
    set: SetId,
    key: &[u8],
    now: Millis,
) -> Result<Option<StoredRow>> {
    let value = snapshot.get(&schema::row_key(set, key))?;
    let stored = value.as_deref().map(StoredRow::decode).transpose()?;
    Ok(stored.filter(|stored| stored.row.is_live(now)))
}

fn live_rows(
    snapshot: &dyn Snapshot,
    set: SetId,
    now: Millis,
) -> impl Iterator<Item = Result<(Vec<u8>, StoredRow)>> + use<> {
    let rows = snapshot.scan(&Space::Row.prefix(set)).map(move |pair| {
        let (key, value) = pair?;
        let stored = StoredRow::decode(&value)?;
        Ok(stored
            .row
            .is_live(now)
            .then(|| (key[PREFIX_LEN..].to_vec(), stored)))
    });
    rows.filter_map(Result::transpose)
}

fn unfinished(
    snapshot: &dyn Snapshot,
    set: SetId,
    key: &[u8],
    stored: StoredRow,
) -> Result<Option<Unfinished>> {
    let Some(holder) = stored.holder else {
        return Ok(None);
    };
    let index_key = [&Space::Unfinished.key(set, &[holder.to_stored()]), key].concat();
    let value = snapshot.get(&index_key)?.ok_or_else(schema::malformed)?;
    schema::decode_unfinished(holder, &value).map(Some)
}

/// Reads `items` off the runtime, one chunk each time that the consumer asks.
fn in_chunks<T: Send + 'static>(
    items: impl Iterator<Item = Result<T>> + Send + 'static,
    size: fn(&T) -> usize,
) -> Chunks<T> {
    let next_chunk = move |mut items: Box<dyn Iterator<Item = Result<T>> + Send>| {
        blocking(move || {
            let (mut chunk, mut bytes) = (Vec::new(), 0);
            while bytes < CHUNK_BYTES
                && let Some(item) = items.next().transpose()?
            {
                bytes += size(&item) + size_of::<T>();
                chunk.push(item);
            }
            Ok((!chunk.is_empty()).then_some((chunk, items)))
        })
    };
    stream::try_unfold(
        Box::new(items.fuse()) as Box<dyn Iterator<Item = _> + Send>,
        next_chunk,
    )
    .boxed()
}
