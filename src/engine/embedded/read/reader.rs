//! Reads that join rows with the lease index: lookups, lists and dumps. Each works on one
//! snapshot, so it shows a single instant.

use std::iter::once;
use std::num::NonZeroU64;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::Result;
use crate::engine::embedded::schema::{self, PREFIX_LEN, Place, SetId, Space, StoredRow};
use crate::engine::embedded::state::decode_settings;
use crate::engine::embedded::state::holders::Holders;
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
    /// What orders it among its holder's entries.
    pub fn position(&self) -> &[u8] {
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
        let is_later = |entry: &IndexEntry| entry.unfinished.turn > self.now;
        let entries = self.held_by(Holder::Delayed, head);
        let due = entries.take_while(|entry| !entry.as_ref().is_ok_and(is_later));
        due.map(|entry| entry.map(|_| 1)).sum()
    }

    pub fn set_aside(&self, from: &[u8], limit: usize) -> Result<SetAsidePage> {
        let mut page = SetAsidePage::default();
        for entry in self.held_by(Holder::SetAside, from) {
            let IndexEntry {
                key, unfinished, ..
            } = entry?;
            if let Some(stored) = self.live_row(&key)?
                && !page.push(
                    &key,
                    UnfinishedKey::new(&key, stored.row, Some(unfinished)),
                    limit,
                )
            {
                break;
            }
        }
        Ok(page)
    }

    fn records(self, settings: &[u8]) -> Result<Items<Record>> {
        let holders = Holders::read(&*self.snapshot, self.set, self.now)?;
        let mut head = vec![Record::Set(decode_settings(settings)?)];
        head.extend(
            holders
                .open_leases()
                .map(|(id, ttl)| Record::Lease(id, ttl)),
        );
        let receipts = self.snapshot.scan(&Space::Receipt.prefix(self.set));
        let receipts = receipts.map(move |pair| {
            let (key, value) = pair?;
            let id =
                |at| NonZeroU64::new(schema::number_in(&key, at)?).ok_or_else(schema::malformed);
            let (lease, keys) = (LeaseId(id(0)?), schema::decode_receipt(&value)?);
            let receipt = Record::Receipt(lease, RetryId(id(1)?), keys);
            Ok(holders.is_open(lease).then_some(receipt))
        });
        let receipts = receipts.filter_map(Result::transpose);
        let keys = self.live_rows(&[], &[]).map(move |row| {
            let (key, stored) = row?;
            let unfinished = self.unfinished(&key, &stored)?;
            Ok(Record::Key(key, stored.row, unfinished))
        });
        Ok(Box::new(
            head.into_iter().map(Ok).chain(receipts).chain(keys),
        ))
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
        let [prefix, from] = [prefix, from].map(|key| schema::row_key(self.set, key));
        let (pairs, now) = (self.snapshot.scan_from(&prefix, &from), self.now);
        let rows = pairs.map(move |pair| {
            let (key, value) = pair?;
            let stored = Some(StoredRow::decode(&value)?).filter(|stored| stored.is_live(now));
            let mut key = key.into_vec();
            key.drain(..PREFIX_LEN);
            Ok(stored.map(|stored| (key, stored)))
        });
        rows.filter_map(Result::transpose)
    }

    pub fn unfinished(&self, key: &[u8], stored: &StoredRow) -> Result<Option<Unfinished>> {
        let read = |place| schema::read_unfinished(&*self.snapshot, self.set, place, key);
        stored.place.map(read).transpose()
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
        Record::Key(key, row, unfinished) => {
            let extra = |u: &Unfinished| u.payload.as_deref().map_or(0, str::len) + key.len();
            let version = row.version.as_deref().map_or(0, str::len);
            key.len() + version + unfinished.as_ref().map_or(0, extra)
        }
        Record::Receipt(_, _, keys) => keys.iter().map(Vec::len).sum(),
        Record::Set(_) | Record::Lease(..) => 0,
    })
}

/// Reads `items` on a blocking thread, one chunk each time that the consumer asks.
pub fn in_chunks<T: Send + 'static>(
    items: impl Iterator<Item = Result<T>> + Send + 'static,
    size: fn(&T) -> usize,
) -> Chunks<T> {
    let next_chunk = move |mut items: Items<T>| {
        blocking(move || {
            let chunk = take_chunk(&mut items, size)?;
            Ok((!chunk.is_empty()).then_some((chunk, items)))
        })
    };
    stream::try_unfold(Box::new(items.fuse()) as Items<T>, next_chunk).boxed()
}

/// It is empty only at the end of `items`.
pub fn take_chunk<T>(
    mut items: impl Iterator<Item = Result<T>>,
    size: fn(&T) -> usize,
) -> Result<Vec<T>> {
    let (mut chunk, mut bytes) = (Vec::new(), 0);
    while bytes < CHUNK_BYTES
        && let Some(item) = items.next().transpose()?
    {
        bytes += size(&item) + size_of::<T>();
        chunk.push(item);
    }
    Ok(chunk)
}
