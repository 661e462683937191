//! Reads that join rows with the lease index: lookups, lists and dumps. Each works on one
//! snapshot, so it shows a single instant.

use std::iter::once;
use std::num::NonZeroU64;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::Result;
use crate::engine::embedded::schema::{
    self, NUMBER_LEN, PREFIX_LEN, Place, SetId, Space, StoredRow,
};
use crate::engine::embedded::state::decode_settings;
use crate::engine::embedded::state::holders::Holders;
use crate::engine::embedded::state::streams::{Revocable, Streams};
use crate::engine::{Chunks, Entry, SetAsidePage};
use crate::lsm::{Slice, Snapshot};
use crate::model::{Holder, LeaseId, Record, RetryId, Unfinished, UnfinishedKey};
use crate::util::{Millis, blocking};

type Items<T> = Box<dyn Iterator<Item = Result<T>> + Send>;

const CHUNK_BYTES: usize = 256 << 10;

/// An entry of the lease index.
pub struct IndexEntry {
    index_key: Slice,
    pub key: Vec<u8>,
    pub unfinished: Unfinished,
}

impl IndexEntry {
    /// The part of the store key that orders the entry among those of its holder.
    pub fn position(&self) -> &[u8] {
        &self.index_key[PREFIX_LEN + NUMBER_LEN..]
    }
}

/// One set in one snapshot, at one time.
pub struct SetReader {
    pub snapshot: Arc<dyn Snapshot>,
    pub set: SetId,
    pub now: Millis,
}

impl SetReader {
    /// A holder's entries of the lease index, from a position on. Work goes on past a damaged
    /// block, but a list of the keys that are set aside must be whole.
    pub fn held_by(
        &self,
        holder: Holder,
        from: &[u8],
    ) -> impl Iterator<Item = Result<IndexEntry>> + use<> {
        let prefix = Space::Unfinished.key(self.set, &[holder.to_stored()]);
        let from = [&prefix, from].concat();
        let pairs = match holder {
            Holder::SetAside => self.snapshot.scan_from(&prefix, &from),
            _ => self.snapshot.scan_readable(&prefix, &from),
        };
        pairs.map(move |pair| {
            let (index_key, value) = pair?;
            let (place, key) = Place::split(&index_key)?;
            Ok(IndexEntry {
                key: key.into(),
                unfinished: schema::decode_unfinished(place, &value)?,
                index_key,
            })
        })
    }

    /// What a lookup reports about a key, if the key is live.
    pub fn entry(&self, holders: &Mutex<Holders>, key: &[u8]) -> Result<Option<Entry>> {
        let Some(stored) = self.live_row(key)? else {
            return Ok(None);
        };
        let unfinished = self.unfinished(key, &stored)?;
        let has_lapsed = |id| !holders.lock().is_live(id, self.now);
        let is_reclaimable = |key: &Unfinished| key.is_reclaimable(self.now, has_lapsed);
        Ok(Some(Entry {
            row: stored.row,
            reclaimable: unfinished.as_ref().is_some_and(is_reclaimable),
            unfinished,
        }))
    }

    /// How many delayed keys are due but not yet in the queue. None comes before `head`.
    pub fn count_due(&self, head: &[u8]) -> Result<u64> {
        let mut due = 0;
        for entry in self.held_by(Holder::Delayed, head) {
            if entry?.unfinished.turn > self.now {
                break;
            }
            due += 1;
        }
        Ok(due)
    }

    pub fn set_aside(&self, from: &[u8], limit: usize) -> Result<SetAsidePage> {
        let mut page = SetAsidePage::default();
        for entry in self.held_by(Holder::SetAside, from) {
            let IndexEntry {
                key, unfinished, ..
            } = entry?;
            let Some(stored) = self.live_row(&key)? else {
                continue;
            };
            let listed = UnfinishedKey::new(&key, stored.row, Some(unfinished));
            if !page.push(&key, listed, limit) {
                break;
            }
        }
        Ok(page)
    }

    /// The set's records for a backup: its settings, open leases, their receipts, and its keys.
    fn records(self, settings: &[u8]) -> Result<Items<Record>> {
        let holders = Holders::read(&*self.snapshot, self.set, self.now)?;
        let mut first = vec![Ok(Record::Set(decode_settings(settings)?))];
        for (id, ttl) in holders.open_leases() {
            first.push(Ok(Record::Lease(id, ttl)));
        }

        let receipts = self.snapshot.scan(&Space::Receipt.prefix(self.set));
        let receipts = receipts.filter_map(move |pair| receipt_record(pair, &holders).transpose());

        let keys = self.live_rows(&[], &[]).map(move |row| {
            let (key, stored) = row?;
            let unfinished = self.unfinished(&key, &stored)?;
            Ok(Record::Key(key, stored.row, unfinished))
        });
        Ok(Box::new(first.into_iter().chain(receipts).chain(keys)))
    }

    pub fn live_row(&self, key: &[u8]) -> Result<Option<StoredRow>> {
        let stored = schema::read_row(&*self.snapshot, &schema::row_key(self.set, key))?;
        Ok(stored.filter(|stored| stored.is_live(self.now)))
    }

    /// The rows under `prefix`, from the key `from` on, which starts with it.
    pub fn live_rows(
        &self,
        prefix: &[u8],
        from: &[u8],
    ) -> impl Iterator<Item = Result<(Vec<u8>, StoredRow)>> + use<> {
        let prefix = schema::row_key(self.set, prefix);
        let from = schema::row_key(self.set, from);
        let now = self.now;
        let rows = self.snapshot.scan_from(&prefix, &from).map(move |pair| {
            let (store_key, value) = pair?;
            let stored = StoredRow::decode(&value)?;
            if !stored.is_live(now) {
                return Ok(None);
            }
            let mut key = store_key.into_vec();
            key.drain(..PREFIX_LEN);
            Ok(Some((key, stored)))
        });
        rows.filter_map(Result::transpose)
    }

    pub fn unfinished(&self, key: &[u8], stored: &StoredRow) -> Result<Option<Unfinished>> {
        let read = |place| schema::read_unfinished(&*self.snapshot, self.set, place, key);
        stored.place.map(read).transpose()
    }
}

/// Gives `None` for the receipt of a lease that has ended.
fn receipt_record(pair: Result<(Slice, Slice)>, holders: &Holders) -> Result<Option<Record>> {
    let (key, value) = pair?;
    let id_at = |nth| NonZeroU64::new(schema::number_in(&key, nth)?).ok_or_else(schema::malformed);
    let lease = LeaseId(id_at(0)?);
    let keys = schema::decode_receipt(&value)?;
    let retry_id = RetryId(id_at(1)?);
    if !holders.is_open(lease) {
        return Ok(None);
    }
    Ok(Some(Record::Receipt(lease, retry_id, keys)))
}

/// The records of every set, for a backup.
pub fn dump(streams: &Streams, snapshot: Arc<dyn Snapshot>, now: Millis) -> Chunks<Record> {
    let sets = snapshot.scan(&[Space::Settings as u8]);
    let records_of = move |pair: Result<(Slice, Slice)>| {
        let (key, settings) = pair?;
        let reader = SetReader {
            snapshot: snapshot.clone(),
            set: schema::set_of(&key)?,
            now,
        };
        reader.records(&settings)
    };
    let records = sets.flat_map(move |pair| match records_of(pair) {
        Ok(records) => records,
        Err(error) => Box::new(once(Err(error))),
    });
    in_chunks(streams, records, record_bytes)
}

/// About how much a record holds on the heap.
fn record_bytes(record: &Record) -> usize {
    match record {
        Record::Key(key, row, unfinished) => {
            let mut bytes = key.len() + row.version.as_deref().map_or(0, str::len);
            if let Some(unfinished) = unfinished {
                // The key again stands in for its spelling.
                bytes += key.len() + unfinished.payload.as_deref().map_or(0, str::len);
            }
            bytes
        }
        Record::Receipt(_, _, keys) => keys.iter().map(Vec::len).sum(),
        Record::Set(_) | Record::Lease(..) => 0,
    }
}

/// Reads `items` on a blocking thread, one chunk each time that the consumer asks.
pub fn in_chunks<T: Send + 'static>(
    streams: &Streams,
    items: impl Iterator<Item = Result<T>> + Send + 'static,
    size: fn(&T) -> usize,
) -> Chunks<T> {
    let next_chunk = move |items: Arc<Revocable<Items<T>>>| {
        blocking(move || {
            let chunk = items.read(|items| take_chunk(items, size))?;
            if chunk.is_empty() {
                return Ok(None);
            }
            Ok(Some((chunk, items)))
        })
    };
    let items = streams.open(Box::new(items.fuse()) as Items<T>);
    stream::try_unfold(items, next_chunk).boxed()
}

/// The chunk is empty only at the end of `items`.
pub fn take_chunk<T>(
    mut items: impl Iterator<Item = Result<T>>,
    size: fn(&T) -> usize,
) -> Result<Vec<T>> {
    let mut chunk = Vec::new();
    let mut bytes = 0;
    while bytes < CHUNK_BYTES
        && let Some(item) = items.next().transpose()?
    {
        bytes += size(&item) + size_of::<T>();
        chunk.push(item);
    }
    Ok(chunk)
}
