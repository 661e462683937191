//! Reads that join rows with the lease index: lookups, lists, exports and dumps. Each works on one
//! snapshot, so it shows a single instant.

use std::iter::once;
use std::num::NonZeroU64;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use super::schema::{self, PREFIX_LEN, SetId, Space, StoredRow};
use super::state::{Leases, decode_settings};
use crate::Result;
use crate::engine::{Chunks, Entry, MAX_WORK_BYTES};
use crate::lsm::{Slice, Snapshot};
use crate::model::{Holder, LeaseId, Record, RetryId, Unfinished, UnfinishedKey};
use crate::util::{Millis, blocking};

type Items<T> = Box<dyn Iterator<Item = Result<T>> + Send>;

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
}

/// One set in one snapshot, at one time.
pub struct SetReader {
    pub snapshot: Arc<dyn Snapshot>,
    pub set: SetId,
    pub now: Millis,
}

impl SetReader {
    /// A holder's entries of the lease index, from the store key `from` on.
    pub fn held_by(
        &self,
        holder: Holder,
        from: Option<&[u8]>,
    ) -> impl Iterator<Item = Result<IndexEntry>> {
        let prefix = Space::Unfinished.key(self.set, &[holder.to_stored()]);
        let pairs = self.snapshot.scan_from(&prefix, from.unwrap_or(&prefix));
        pairs.map(move |pair| {
            let (index_key, value) = pair?;
            Ok(IndexEntry {
                bytes: index_key.len() + value.len() + 64,
                unfinished: schema::decode_unfinished(holder, &value)?,
                index_key,
            })
        })
    }

    pub fn entry(&self, leases: &Mutex<Leases>, key: &[u8]) -> Result<Option<Entry>> {
        let Some(stored) = self.live_row(key)? else {
            return Ok(None);
        };
        let has_lapsed = |id| !leases.lock().is_live(id, self.now);
        Ok(Some(Entry {
            row: stored.row,
            unfinished: self.unfinished(key, stored)?,
            reclaimable: matches!(stored.holder, Some(Holder::Lease(id)) if has_lapsed(id)),
        }))
    }

    pub fn set_aside(&self, limit: usize) -> Result<Vec<UnfinishedKey>> {
        let (mut listed, mut bytes) = (Vec::new(), 0);
        for held in self.held_by(Holder::SetAside, None) {
            if listed.len() >= limit || bytes >= MAX_WORK_BYTES {
                break;
            }
            let held = held?;
            if self.live_row(held.key())?.is_some() {
                bytes += held.bytes;
                listed.push(held.unfinished.clone().with_key(held.key()));
            }
        }
        Ok(listed)
    }

    pub fn export(&self) -> Chunks<Vec<u8>> {
        in_chunks(self.live_rows().map(|row| Ok(row?.0)), Vec::len)
    }

    fn records(self, settings: &[u8]) -> Result<Items<Record>> {
        let leases = Leases::read(&*self.snapshot, self.set, self.now)?.open;
        let leases = (leases.into_iter()).map(|(id, lease)| Record::Lease(id, lease.ttl));
        let head = once(Record::Set(decode_settings(settings)?)).chain(leases);
        let receipts = self.snapshot.scan(&Space::Receipt.prefix(self.set));
        let receipts = receipts.map(|pair| {
            let (key, value) = pair?;
            let id =
                |at| NonZeroU64::new(schema::number_in(&key, at)?).ok_or_else(schema::malformed);
            let keys = schema::decode_receipt(&value)?;
            Ok(Record::Receipt(LeaseId(id(0)?), RetryId(id(1)?), keys))
        });
        let keys = self.live_rows().map(move |row| {
            let (key, stored) = row?;
            let unfinished = self.unfinished(&key, stored)?;
            Ok(Record::Key(key, stored.row, unfinished))
        });
        Ok(Box::new(head.map(Ok).chain(receipts).chain(keys)))
    }

    fn live_row(&self, key: &[u8]) -> Result<Option<StoredRow>> {
        let stored = schema::read_row(&*self.snapshot, &schema::row_key(self.set, key))?;
        Ok(stored.filter(|stored| stored.row.is_live(self.now)))
    }

    fn live_rows(&self) -> impl Iterator<Item = Result<(Vec<u8>, StoredRow)>> + use<> {
        let (pairs, now) = (self.snapshot.scan(&Space::Row.prefix(self.set)), self.now);
        let rows = pairs.map(move |pair| {
            let (key, value) = pair?;
            let stored = Some(StoredRow::decode(&value)?).filter(|stored| stored.row.is_live(now));
            Ok(stored.map(|stored| (key[PREFIX_LEN..].to_vec(), stored)))
        });
        rows.filter_map(Result::transpose)
    }

    fn unfinished(&self, key: &[u8], stored: StoredRow) -> Result<Option<Unfinished>> {
        let Some(holder) = stored.holder else {
            return Ok(None);
        };
        let index_key = [&Space::Unfinished.key(self.set, &[holder.to_stored()]), key].concat();
        let value = self.snapshot.get(&index_key)?;
        schema::decode_unfinished(holder, &value.ok_or_else(schema::malformed)?).map(Some)
    }
}

pub fn dump(snapshot: Arc<dyn Snapshot>, now: Millis) -> Chunks<Record> {
    let sets = snapshot.scan(&[Space::Settings as u8]);
    let records = sets.flat_map(move |pair| {
        let records = pair.and_then(|(key, settings)| {
            let (snapshot, set) = (snapshot.clone(), schema::set_of(&key)?);
            SetReader { snapshot, set, now }.records(&settings)
        });
        records.unwrap_or_else(|error| Box::new(once(Err(error))))
    });
    in_chunks(records, |record| match record {
        Record::Key(key, _, unfinished) => {
            let extra = |u: &Unfinished| u.payload.as_deref().map_or(0, str::len) + key.len();
            key.len() + unfinished.as_ref().map_or(0, extra)
        }
        Record::Receipt(_, _, keys) => keys.iter().map(Vec::len).sum(),
        Record::Set(_) | Record::Lease(..) => 0,
    })
}

/// Reads `items` on a blocking thread, one chunk each time that the consumer asks.
fn in_chunks<T: Send + 'static>(
    items: impl Iterator<Item = Result<T>> + Send + 'static,
    size: fn(&T) -> usize,
) -> Chunks<T> {
    let next_chunk = move |mut items: Items<T>| {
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
    stream::try_unfold(Box::new(items.fuse()) as Items<T>, next_chunk).boxed()
}
