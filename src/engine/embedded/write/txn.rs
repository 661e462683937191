//! A transaction: the writes of one commit. Every change to a row goes through [`Txn::write_row`],
//! which keeps the counts, the lease index, the filter and the cache in step with it.

use std::sync::Arc;

use hashbrown::HashTable;

use super::delta::TxnDelta;
use crate::engine::embedded::read::screen::Screen;
use crate::engine::embedded::schema::{self, Counts, PREFIX_LEN, Place, Space, StoredRow};
use crate::engine::embedded::state::cache::CacheKey;
use crate::engine::embedded::state::{EngineState, SetState};
use crate::lsm::{OpKind, Snapshot, WriteBatch};
use crate::model::{KeyBatch, Row, Unfinished};
use crate::util::Millis;
use crate::{Error, Result};

/// Only one exists at a time.
pub struct Txn<'a> {
    pub engine: &'a EngineState,
    /// The store as it was before this transaction.
    pub snapshot: Box<dyn Snapshot>,
    pub now: Millis,
    pub batch: WriteBatch,
    number: u64,
    /// Each row written, in order: its key's hash and its offset in `batch`.
    written: Vec<(u64, usize)>,
    /// Those of `written` that replace or delete a row.
    replaced: Vec<(u64, usize)>,
    /// The last write of each key among `written[..indexed]`; filled only when a race needs it.
    latest: HashTable<(u64, usize)>,
    indexed: usize,
    /// Where a row is encoded.
    row_bytes: Vec<u8>,
    deltas: Vec<TxnDelta>,
    on_commit: Vec<AfterCommit>,
}

type AfterCommit = Box<dyn FnOnce(&EngineState)>;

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
        if self.engine.conflicts.get(at.hash) <= screen.settled {
            return Ok(screen.row(index));
        }
        if let Some(offset) = self.last_write(at) {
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
        if self.engine.conflicts.get(at.hash) <= settled {
            return Ok(Some(read));
        }
        let written = self
            .last_write(at)
            .map(|offset| (offset, self.batch.op_at(offset)));
        let stored = match written {
            Some((_, op)) => op.outcome().map(StoredRow::decode).transpose()?,
            None => schema::read_row(&*self.snapshot, &schema::row_key(at.set.id, at.key))?,
        };
        let Some(
            stored @ StoredRow {
                place: Some(place), ..
            },
        ) = stored
        else {
            return Ok(None);
        };
        let unfinished = match written {
            // `write_row` puts an entry right after its row.
            Some((offset, op)) => {
                let entry = self.batch.op_at(offset + op.encoded_len());
                schema::decode_unfinished(place, entry.value)?
            }
            None => schema::read_unfinished(&*self.snapshot, at.set.id, place, at.key)?,
        };
        Ok(Some(UnfinishedRow { stored, unfinished }))
    }

    /// The offset of this transaction's last write of a key's row.
    fn last_write(&mut self, at: RowKey<'_>) -> Option<usize> {
        if self.engine.conflicts.get(at.hash) != self.number {
            return None;
        }
        let (batch, hash) = (&self.batch, at.hash);
        let store_key = schema::row_key(at.set.id, at.key);
        for &(hash, offset) in &self.written[self.indexed..] {
            let same = |&(h, o): &_| h == hash && batch.op_at(o).key == batch.op_at(offset).key;
            let latest = self.latest.entry(hash, same, |write| write.0);
            latest.insert((hash, offset));
        }
        self.indexed = self.written.len();
        let same = |&(h, offset): &_| h == hash && batch.op_at(offset).key == store_key;
        self.latest.find(hash, same).map(|write| write.1)
    }

    /// Replaces `old`, which must be the key's present row, with `new`.
    pub fn write_row(
        &mut self,
        at: RowKey<'_>,
        old: Option<&StoredRow>,
        new: Option<(Row, Option<&Unfinished>)>,
    ) {
        let unfinished = new.as_ref().and_then(|new| new.1);
        let place = unfinished.map(Place::of);
        let new = new.map(|(row, _)| StoredRow { row, place });
        let delta = self.delta_of(at.set);
        let (swept_through, has_row) = (delta.counts.swept_through, old.is_some());
        let old = old.filter(|old| !old.is_swept(swept_through));
        let new = new.filter(|new| !new.is_swept(swept_through));
        old.inspect(|old| delta.count(old, -1));
        new.as_ref().inspect(|new| delta.count(new, 1));
        // A filter holds every row until it is swept, so an overwrite leaves them alone.
        let kind = match (old, &new) {
            (_, None) => {
                delta.removed.extend(old.map(|_| at.hash));
                OpKind::Delete
            }
            (None, Some(_)) => {
                delta.inserted.push(at.hash);
                OpKind::Insert
            }
            (Some(_), Some(_)) => OpKind::Put,
        };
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
        if let Some((place, unfinished)) = place.zip(unfinished) {
            let (prefix, value) = (
                place.prefix(at.set.id),
                schema::encode_unfinished(unfinished),
            );
            self.batch.push(OpKind::Insert, &prefix, at.key, &value);
        }
        self.written.push((at.hash, offset));
        self.replaced.extend(has_row.then_some((at.hash, offset)));
        self.engine.conflicts.set(at.hash, self.number);
    }

    /// Refuses a job that would add about `bytes` to a full disk. It must not have written yet.
    pub fn check_free_disk(&self, bytes: usize) -> Result<()> {
        // Once in the log, and once in the reserve for its flush.
        let bytes = 2 * (self.batch.as_bytes().len() + bytes);
        self.engine.store.check_free_disk(bytes)
    }

    /// Counts a stored row that the counts do not know of.
    pub fn count_row(&mut self, set: &Arc<SetState>, stored: &StoredRow) {
        let (delta, row) = (self.delta_of(set), &stored.row);
        delta.count(stored, 1);
        delta.counts.as_of = delta
            .counts
            .as_of
            .max(row.changed_at.unwrap_or(row.first_seen));
    }

    /// Takes a row that expires at `time` out of the counts of expiring rows.
    pub fn uncount_expiry(&mut self, set: &Arc<SetState>, time: Millis) {
        self.delta_of(set).count_expiry(time, -1);
    }

    pub fn counts_mut(&mut self, set: &Arc<SetState>) -> &mut Counts {
        &mut self.delta_of(set).counts
    }

    /// Runs if the commit succeeds, before anybody hears of it.
    pub fn on_commit(&mut self, effect: impl FnOnce(&EngineState) + 'static) {
        self.on_commit.push(Box::new(effect));
    }

    pub fn is_empty(&self) -> bool {
        self.batch.op_count() == 0 && self.deltas.is_empty()
    }

    /// On failure nothing changes but the cache and the filters, whose extra bits do no harm.
    pub fn commit(mut self) -> Result<()> {
        let mut deltas = std::mem::take(&mut self.deltas);
        for delta in &mut deltas {
            delta.counts.as_of = delta.counts.as_of.max(self.now);
            self.write_counts(delta)?;
            delta.cancel_opposites();
            // Before the rows are visible: a filter must never deny a stored key.
            delta.set.filter.insert(&delta.inserted);
        }
        // On a full disk the commit waits for merges, whose inputs a snapshot would keep.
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
        deltas.into_iter().for_each(TxnDelta::apply);
        on_commit.into_iter().for_each(|effect| effect(engine));
        engine.conflicts.settle(number);
        Ok(())
    }

    #[inline]
    fn delta_of(&mut self, set: &Arc<SetState>) -> &mut TxnDelta {
        let at = self.deltas.iter().rposition(|of| of.set.id == set.id);
        let at = at.unwrap_or_else(|| {
            self.deltas.push(TxnDelta::new(set));
            self.deltas.len() - 1
        });
        &mut self.deltas[at]
    }

    fn write_counts(&mut self, delta: &TxnDelta) -> Result<()> {
        let id = delta.set.id;
        self.batch
            .put(&Space::Counts.prefix(id), &delta.counts.encode());
        for (&time, &change) in &delta.expiring_at {
            let key = Space::Expiry.key(id, &[time]);
            let old = match schema::read_number(&*self.snapshot, &key) {
                // Failing would fail every job of the commit. A repair counts again.
                Err(Error::Damaged { .. }) => 0,
                read => read?.unwrap_or(0),
            };
            self.write_count(&key, old, change);
        }
        for (holder, &change) in &delta.held {
            let old = delta.set.holders.lock().held(*holder);
            let key = Space::HolderCount.key(id, &[holder.to_stored()]);
            self.write_count(&key, old, change);
        }
        Ok(())
    }

    fn write_count(&mut self, key: &[u8], old: u64, change: i64) {
        match old.saturating_add_signed(change) {
            new if new == old => {}
            0 => self.batch.delete(key),
            new if old == 0 => {
                _ = self
                    .batch
                    .push(OpKind::Insert, key, &[], &new.to_le_bytes())
            }
            new => self.batch.put(key, &new.to_le_bytes()),
        }
    }
}

fn forget_cached(engine: &EngineState, batch: &WriteBatch, writes: &[(u64, usize)]) {
    let hash_of = |nth: usize| writes[nth].0;
    engine
        .cache
        .change_each(writes.len(), hash_of, |ring, nth| {
            let (hash, offset) = writes[nth];
            let store_key = batch.op_at(offset).key;
            let set = schema::set_of(store_key).expect("a key that write_row made");
            let key = &store_key[PREFIX_LEN..];
            ring.put(CacheKey { set, hash, key }, None);
        });
}
