//! A transaction: the writes of one commit. Every change to a row goes through [`Txn::write_row`],
//! which keeps the counts, the lease index, the filter and the cache in step with it.

use std::sync::Arc;

use hashbrown::HashTable;

use super::delta::TxnDelta;
use crate::engine::embedded::read::screen::Screen;
use crate::engine::embedded::schema::{self, Counts, PREFIX_LEN, Place, Space, StoredRow};
use crate::engine::embedded::state::cache::{CacheKey, Ring};
use crate::engine::embedded::state::{EngineState, SetState};
use crate::lsm::{OpKind, Snapshot, WriteBatch};
use crate::model::{KeyBatch, Row, Unfinished};
use crate::util::Millis;
use crate::{Error, Result};

/// Only one transaction exists at a time.
pub struct Txn<'a> {
    pub engine: &'a EngineState,
    /// The store as it was before this transaction.
    pub snapshot: Box<dyn Snapshot>,
    pub now: Millis,
    pub batch: WriteBatch,
    /// See `ConflictTable`.
    number: u64,
    /// Each row written, in order.
    written: Vec<RowWrite>,
    /// Those of `written` that replace or delete a row.
    replaced: Vec<RowWrite>,
    /// The last write of each key among `written[..indexed]`; filled only when a race needs it.
    latest: HashTable<RowWrite>,
    indexed: usize,
    /// Where a row is encoded.
    row_bytes: Vec<u8>,
    /// One for each set that is touched.
    deltas: Vec<TxnDelta>,
    on_commit: Vec<AfterCommit>,
}

type AfterCommit = Box<dyn FnOnce(&EngineState)>;

#[derive(Clone, Copy)]
struct RowWrite {
    /// The hash of the row's key.
    hash: u64,
    /// Where the write is in the transaction's `batch`.
    offset: usize,
}

/// A key of a set, in its stored form.
#[derive(Clone, Copy)]
pub struct RowKey<'a> {
    pub set: &'a Arc<SetState>,
    pub key: &'a [u8],
    pub hash: u64,
}

impl<'a> RowKey<'a> {
    pub fn new(set: &'a Arc<SetState>, key: &'a [u8]) -> Self {
        let hash = set.rules.hash(key);
        Self { set, key, hash }
    }

    pub fn in_batch(set: &'a Arc<SetState>, keys: &'a KeyBatch, index: usize) -> Self {
        Self {
            set,
            key: keys.key(index),
            hash: keys.hashes()[index],
        }
    }
}

/// An unfinished key's row, with its entry in the lease index.
pub struct UnfinishedRow {
    pub stored: StoredRow,
    pub unfinished: Unfinished,
}

impl<'a> Txn<'a> {
    pub fn begin(engine: &'a EngineState) -> Self {
        Self {
            engine,
            snapshot: engine.store.snapshot(),
            now: engine.now(),
            batch: WriteBatch::default(),
            number: engine.conflicts.settled() + 1,
            written: Vec::new(),
            replaced: Vec::new(),
            latest: HashTable::new(),
            indexed: 0,
            row_bytes: Vec::new(),
            deltas: Vec::new(),
            on_commit: Vec::new(),
        }
    }

    /// A key's row as of this transaction. It reuses the screen's read unless a write raced that.
    pub fn row(
        &mut self,
        at: RowKey<'_>,
        screen: &Screen,
        index: usize,
    ) -> Result<Option<StoredRow>> {
        if self.engine.conflicts.last_write(at.hash) <= screen.settled {
            return Ok(screen.row(index));
        }
        if let Some(offset) = self.offset_of_write(at) {
            let written = self.batch.op_at(offset).outcome();
            return written.map(StoredRow::decode).transpose();
        }
        match at.set.filter.contains(&[at.hash]).as_deref() {
            Some([false]) => Ok(None),
            _ => schema::read_row(&*self.snapshot, &schema::row_key(at.set.id, at.key)),
        }
    }

    /// A key's row and entry as of this transaction, if it is unfinished. It reuses `read`, which
    /// has seen every transaction up to `settled`, unless a write raced that.
    pub fn unfinished(
        &mut self,
        at: RowKey<'_>,
        settled: u64,
        read: UnfinishedRow,
    ) -> Result<Option<UnfinishedRow>> {
        if self.engine.conflicts.last_write(at.hash) <= settled {
            return Ok(Some(read));
        }
        let Some(offset) = self.offset_of_write(at) else {
            return self.read_unfinished(at);
        };

        let write = self.batch.op_at(offset);
        let Some(value) = write.outcome() else {
            return Ok(None);
        };
        let stored = StoredRow::decode(value)?;
        let Some(place) = stored.place else {
            return Ok(None);
        };
        // `write_row` puts an entry right after its row.
        let entry = self.batch.op_at(offset + write.encoded_len());
        let unfinished = schema::decode_unfinished(place, entry.value)?;
        Ok(Some(UnfinishedRow { stored, unfinished }))
    }

    /// A key's row and entry as they were before this transaction, if it was unfinished.
    fn read_unfinished(&self, at: RowKey<'_>) -> Result<Option<UnfinishedRow>> {
        let store_key = schema::row_key(at.set.id, at.key);
        let Some(stored) = schema::read_row(&*self.snapshot, &store_key)? else {
            return Ok(None);
        };
        let Some(place) = stored.place else {
            return Ok(None);
        };
        let unfinished = schema::read_unfinished(&*self.snapshot, at.set.id, place, at.key)?;
        Ok(Some(UnfinishedRow { stored, unfinished }))
    }

    /// The offset of this transaction's last write of a key's row.
    fn offset_of_write(&mut self, at: RowKey<'_>) -> Option<usize> {
        if self.engine.conflicts.last_write(at.hash) != self.number {
            return None;
        }
        let key_of = |write: &RowWrite| self.batch.op_at(write.offset).key;

        for write in &self.written[self.indexed..] {
            let is_same =
                |other: &RowWrite| other.hash == write.hash && key_of(other) == key_of(write);
            let latest = self.latest.entry(write.hash, is_same, |other| other.hash);
            latest.insert(*write);
        }
        self.indexed = self.written.len();

        let store_key = schema::row_key(at.set.id, at.key);
        let is_wanted = |write: &RowWrite| write.hash == at.hash && key_of(write) == store_key;
        let write = self.latest.find(at.hash, is_wanted)?;
        Some(write.offset)
    }

    /// Replaces `old`, which must be the key's present row, with `new`: a row and, if the key is to
    /// be unfinished, its entry.
    pub fn write_row(
        &mut self,
        at: RowKey<'_>,
        old: Option<&StoredRow>,
        new: Option<(Row, Option<&Unfinished>)>,
    ) {
        debug_assert_eq!(
            at.hash,
            at.set.rules.hash(at.key),
            "a key is hashed by its set's rules"
        );
        let has_row = old.is_some();
        let unfinished = new.as_ref().and_then(|&(_, unfinished)| unfinished);
        let place = unfinished.map(Place::of);
        let new = new.map(|(row, _)| StoredRow { row, place });

        // A swept row is in neither the counts nor the filter.
        let delta = self.delta_of(at.set);
        let swept_through = delta.counts.swept_through;
        let old = old.filter(|old| !old.is_swept(swept_through));
        let new = new.filter(|new| !new.is_swept(swept_through));
        if let Some(old) = old {
            delta.count(old, -1);
        }
        if let Some(new) = &new {
            delta.count(new, 1);
        }
        // A filter holds every row until it is swept, so an overwrite leaves the filter alone.
        let kind = match (old, &new) {
            (None, None) => OpKind::Delete,
            (Some(_), None) => {
                delta.removed.push(at.hash);
                OpKind::Delete
            }
            (None, Some(_)) => {
                delta.inserted.push(at.hash);
                OpKind::Insert
            }
            (Some(_), Some(_)) => OpKind::Put,
        };

        // The old entry of the lease index, the row, and the new entry.
        if let Some(place) = old.and_then(|old| old.place) {
            let prefix = place.prefix(at.set.id);
            self.batch.push(OpKind::Delete, &prefix, at.key, &[]);
        }
        match new {
            Some(new) => new.encode(&mut self.row_bytes),
            None => self.row_bytes.clear(),
        }
        let prefix = Space::Row.prefix(at.set.id);
        let offset = self.batch.push(kind, &prefix, at.key, &self.row_bytes);
        if let Some(unfinished) = unfinished {
            let prefix = Place::of(unfinished).prefix(at.set.id);
            let value = schema::encode_unfinished(unfinished);
            self.batch.push(OpKind::Insert, &prefix, at.key, &value);
        }

        let write = RowWrite {
            hash: at.hash,
            offset,
        };
        self.written.push(write);
        if has_row {
            self.replaced.push(write);
        }
        self.engine.conflicts.record_write(at.hash, self.number);
    }

    /// Counts a stored row that the counts do not know of.
    pub fn count_row(&mut self, set: &Arc<SetState>, stored: &StoredRow) {
        let delta = self.delta_of(set);
        delta.count(stored, 1);
        let written_at = stored.row.changed_at.unwrap_or(stored.row.first_seen);
        delta.counts.as_of = delta.counts.as_of.max(written_at);
    }

    /// Takes a row that expires at `time` out of the counts of expiring rows.
    pub fn uncount_expiry(&mut self, set: &Arc<SetState>, time: Millis) {
        self.delta_of(set).count_expiry(time, -1);
    }

    pub fn counts_mut(&mut self, set: &Arc<SetState>) -> &mut Counts {
        &mut self.delta_of(set).counts
    }

    /// Runs `effect` if the commit succeeds, before anybody hears of it.
    pub fn on_commit(&mut self, effect: impl FnOnce(&EngineState) + 'static) {
        self.on_commit.push(Box::new(effect));
    }

    pub fn is_empty(&self) -> bool {
        self.batch.op_count() == 0 && self.deltas.is_empty()
    }

    /// For a job that takes the snapshot or the state in memory for the whole truth, which they are
    /// only until something is written.
    pub fn assert_untouched(&self) {
        assert!(self.is_empty(), "this job needs a transaction of its own");
    }

    /// On failure nothing changes but the cache and the filters, whose extra bits do no harm.
    pub fn commit(mut self) -> Result<()> {
        let is_next = self.number == self.engine.conflicts.settled() + 1;
        assert!(is_next, "only one transaction exists at a time");

        let mut deltas = std::mem::take(&mut self.deltas);
        for delta in &mut deltas {
            delta.counts.as_of = delta.counts.as_of.max(self.now);
            self.write_counts(delta)?;
            delta.cancel_opposites();
            // Before the rows are visible: a filter must never deny a stored key.
            delta.set.filter.insert(&delta.inserted);
        }

        // The commit may wait for merges, whose inputs a snapshot would keep.
        let Self {
            engine,
            snapshot,
            mut batch,
            replaced,
            on_commit,
            number,
            ..
        } = self;
        drop(snapshot);
        if batch.op_count() > 0 {
            // Likewise the cache must never hold a row that the store already shows as gone.
            forget_cached(engine, &batch, &replaced);
            engine
                .time
                .commit_with_jump(&mut batch, |batch| engine.store.commit(batch))?;
        }

        for delta in deltas {
            delta.apply();
        }
        for effect in on_commit {
            effect(engine);
        }
        engine.conflicts.settle(number);
        Ok(())
    }

    #[inline]
    fn delta_of(&mut self, set: &Arc<SetState>) -> &mut TxnDelta {
        let nth = match self.deltas.iter().rposition(|delta| delta.set.id == set.id) {
            Some(nth) => nth,
            None => {
                self.deltas.push(TxnDelta::new(set));
                self.deltas.len() - 1
            }
        };
        &mut self.deltas[nth]
    }

    fn write_counts(&mut self, delta: &TxnDelta) -> Result<()> {
        let id = delta.set.id;
        self.batch
            .put(&Space::Counts.prefix(id), &delta.counts.encode());
        for (&time, &change) in &delta.expiring_at {
            let key = Space::Expiry.key(id, &[time]);
            match schema::read_number(&*self.snapshot, &key) {
                // Failing would fail every job of the commit, so the change is stored beside the
                // count, under a number that no other commit has.
                Err(Error::Damaged { .. }) => {
                    let commit = self.engine.store.last_commit() + 1;
                    self.write_count(&Space::Expiry.key(id, &[time, commit]), 0, change);
                }
                read => self.write_count(&key, read?.unwrap_or(0), change),
            }
        }
        for (holder, &change) in &delta.held {
            let old = delta.set.holders.lock().held(*holder);
            let key = Space::HolderCount.key(id, &[holder.to_stored()]);
            // A folder of format 2 may have a count that is too low.
            self.write_count(&key, old, change.max(-(old as i64)));
        }
        Ok(())
    }

    /// A count of zero is not stored.
    fn write_count(&mut self, key: &[u8], old: u64, change: i64) {
        // One of several counts for the same time may be negative.
        let new = old.wrapping_add_signed(change);
        if new == old {
            return;
        }
        if new == 0 {
            self.batch.delete(key);
        } else if old == 0 {
            self.batch
                .push(OpKind::Insert, key, &[], &new.to_le_bytes());
        } else {
            self.batch.put(key, &new.to_le_bytes());
        }
    }
}

fn forget_cached(engine: &EngineState, batch: &WriteBatch, writes: &[RowWrite]) {
    let hash_of = |nth: usize| writes[nth].hash;
    let forget = |ring: &mut Ring, nth: usize| {
        let RowWrite { hash, offset } = writes[nth];
        let store_key = batch.op_at(offset).key;
        let set = schema::set_of(store_key).expect("a key that write_row made");
        let key = &store_key[PREFIX_LEN..];
        ring.put(CacheKey { set, hash, key }, None);
    };
    engine.cache.change_each(writes.len(), hash_of, forget);
}
