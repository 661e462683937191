//! A transaction: the writes of one commit. Every change to a row goes through [`Txn::write_row`],
//! which keeps the counts, the lease index, the filter and the cache in step with it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use hashbrown::HashTable;

use super::cache::{CacheKey, Cached};
use super::schema::{self, Counts, PREFIX_LEN, Space, StoredRow};
use super::screen::Screen;
use super::state::{Core, SetState};
use crate::Result;
use crate::lsm::{OpKind, Snapshot, WriteBatch};
use crate::model::{Holder, KeyBatch, Row, Unfinished};
use crate::util::Millis;

/// Only one exists at a time.
pub struct Txn<'a> {
    pub core: &'a Core,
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
    changes: Vec<SetChanges>,
    on_commit: Vec<AfterCommit>,
}

type AfterCommit = Box<dyn FnOnce(&Core)>;

struct SetChanges {
    set: Arc<SetState>,
    counts: Counts,
    expiring_at: BTreeMap<Millis, i64>,
    held: HashMap<Holder, i64>,
    inserted: Vec<u64>,
    removed: Vec<u64>,
}

/// A key of a set, in its stored form.
#[derive(Clone, Copy)]
pub struct RowKey<'a> {
    pub set: &'a Arc<SetState>,
    pub key: &'a [u8],
    pub hash: u64,
}

impl<'a> RowKey<'a> {
    pub fn in_batch(set: &'a Arc<SetState>, keys: &'a KeyBatch, index: usize) -> Self {
        Self {
            set,
            key: keys.key(index),
            hash: keys.hashes()[index],
        }
    }
}

impl<'a> Txn<'a> {
    pub fn begin(core: &'a Core) -> Self {
        Self {
            core,
            snapshot: core.store.snapshot(),
            now: core.now(),
            batch: WriteBatch::default(),
            number: core.stamps.settled() + 1,
            written: Vec::new(),
            replaced: Vec::new(),
            latest: HashTable::new(),
            indexed: 0,
            changes: Vec::new(),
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
        let stamp = self.core.stamps.get(at.hash);
        if stamp <= screen.settled {
            return Ok(screen.row(index));
        }
        let store_key = schema::row_key(at.set.id, at.key);
        if stamp == self.number
            && let Some(offset) = self.last_write(at.hash, &store_key)
        {
            let written = self.batch.op_at(offset).outcome();
            return written.map(StoredRow::decode).transpose();
        }
        match at.set.filter.contains(&[at.hash]).as_deref() {
            Some([false]) => Ok(None),
            _ => schema::read_row(&*self.snapshot, &store_key),
        }
    }

    fn last_write(&mut self, hash: u64, store_key: &[u8]) -> Option<usize> {
        let batch = &self.batch;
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
        old: Option<StoredRow>,
        new: Option<(Row, Option<&Unfinished>)>,
    ) {
        let index_key = |holder: Holder| Space::Unfinished.key(at.set.id, &[holder.to_stored()]);
        if let Some(holder) = old.and_then(|old| old.holder) {
            self.batch
                .push(OpKind::Delete, &index_key(holder), at.key, &[]);
        }
        if let Some((_, Some(unfinished))) = new {
            let value = schema::encode_unfinished(unfinished);
            let index_key = index_key(unfinished.holder);
            self.batch.push(OpKind::Insert, &index_key, at.key, &value);
        }
        let new = new.map(|(row, held)| StoredRow {
            row,
            holder: held.map(|held| held.holder),
        });
        let mut buffer = [0; StoredRow::MAX_LEN];
        let value = new.map_or(&[][..], |new| new.encode(&mut buffer));
        let changes = self.changes_of(at.set);
        old.inspect(|old| changes.count(old, -1));
        new.inspect(|new| changes.count(new, 1));
        // A filter holds every stored row, expired or not, so an overwrite leaves them alone.
        let kind = match (old, new) {
            (_, None) => {
                changes.removed.extend(old.map(|_| at.hash));
                OpKind::Delete
            }
            (None, Some(_)) => {
                changes.inserted.push(at.hash);
                OpKind::Insert
            }
            (Some(_), Some(_)) => OpKind::Put,
        };
        let prefix = Space::Row.prefix(at.set.id);
        let offset = self.batch.push(kind, &prefix, at.key, value);
        self.written.push((at.hash, offset));
        self.replaced.extend(old.map(|_| (at.hash, offset)));
        self.core.stamps.set(at.hash, self.number);
    }

    pub fn counts_mut(&mut self, set: &Arc<SetState>) -> &mut Counts {
        &mut self.changes_of(set).counts
    }

    /// Runs if the commit succeeds, before anybody hears of it.
    pub fn on_commit(&mut self, effect: impl FnOnce(&Core) + 'static) {
        self.on_commit.push(Box::new(effect));
    }

    pub fn is_empty(&self) -> bool {
        self.batch.op_count() == 0 && self.changes.is_empty()
    }

    /// On failure nothing changes but the cache and the filters, whose extra bits do no harm.
    pub fn commit(mut self) -> Result<()> {
        let mut changes = std::mem::take(&mut self.changes);
        for changes in &mut changes {
            changes.counts.as_of = self.now;
            self.write_counts(changes)?;
            changes.cancel_opposites();
            // Before the rows are visible: a filter must never deny a stored key.
            changes.set.filter.insert(&changes.inserted);
        }
        if self.batch.op_count() > 0 {
            // Likewise the cache must never hold a row that the store already shows as gone.
            self.update_cache(&self.replaced, |_| None);
            self.core.store.commit(&self.batch)?;
            self.update_cache(&self.written, |value| StoredRow::decode(value).ok());
        }
        changes.into_iter().for_each(SetChanges::apply);
        self.on_commit
            .into_iter()
            .for_each(|effect| effect(self.core));
        self.core.stamps.settle(self.number);
        Ok(())
    }

    #[inline]
    fn changes_of(&mut self, set: &Arc<SetState>) -> &mut SetChanges {
        let at = self.changes.iter().rposition(|of| of.set.id == set.id);
        let at = at.unwrap_or_else(|| {
            self.changes.push(SetChanges {
                set: set.clone(),
                counts: set.counts(),
                expiring_at: BTreeMap::new(),
                held: HashMap::new(),
                inserted: Vec::new(),
                removed: Vec::new(),
            });
            self.changes.len() - 1
        });
        &mut self.changes[at]
    }

    fn write_counts(&mut self, changes: &SetChanges) -> Result<()> {
        let id = changes.set.id;
        self.batch
            .put(&Space::Counts.prefix(id), &changes.counts.encode());
        for (&time, &delta) in &changes.expiring_at {
            let key = Space::Expiry.key(id, &[time]);
            let old = schema::read_number(&*self.snapshot, &key)?;
            self.write_count(&key, old, delta);
        }
        for (holder, &delta) in &changes.held {
            let old = changes.set.leases.lock().held.get(holder).copied();
            let key = Space::HolderCount.key(id, &[holder.to_stored()]);
            self.write_count(&key, old, delta);
        }
        Ok(())
    }

    fn write_count(&mut self, key: &[u8], old: Option<u64>, delta: i64) {
        let old = old.unwrap_or(0);
        match old.saturating_add_signed(delta) {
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

    fn update_cache(&self, writes: &[(u64, usize)], row: impl Fn(&[u8]) -> Option<StoredRow>) {
        // In pieces, so that screening goes on in between.
        for writes in writes.chunks(256) {
            let mut cache = self.core.cache.write();
            writes.iter().for_each(|&(hash, _)| cache.prefetch(hash));
            for &(hash, offset) in writes {
                let op = self.batch.op_at(offset);
                let set = schema::set_of(op.key).expect("a key that write_row made");
                let stored = op.outcome().and_then(&row);
                let cached = stored.map(|stored| Cached::of(&stored.row));
                let key = &op.key[PREFIX_LEN..];
                cache.put(CacheKey { set, hash, key }, cached);
            }
        }
    }
}

impl SetChanges {
    #[inline]
    fn count(&mut self, stored: &StoredRow, delta: i64) {
        let add = |count: &mut u64| *count = count.saturating_add_signed(delta);
        add(&mut self.counts.rows);
        match stored.row.expires_at {
            Some(time) if time <= self.counts.folded_through => add(&mut self.counts.expired),
            Some(time) => {
                add(&mut self.counts.expiring);
                *self.expiring_at.entry(time).or_default() += delta;
            }
            None => {}
        }
        if let Some(holder) = stored.holder {
            *self.held.entry(holder).or_default() += delta;
        }
    }

    /// Removals reach the filter after inserts, whatever their order here. So a key that is deleted
    /// and claimed again must do neither, or a bitmap would lose it.
    fn cancel_opposites(&mut self) {
        if self.inserted.is_empty() || self.removed.is_empty() {
            return;
        }
        let mut removals = HashMap::<u64, usize>::new();
        self.removed
            .drain(..)
            .for_each(|hash| *removals.entry(hash).or_default() += 1);
        self.inserted.retain(|hash| {
            let opposite = removals.get_mut(hash).filter(|left| **left > 0);
            opposite.map(|left| *left -= 1).is_none()
        });
        for (hash, left) in removals {
            self.removed.extend(std::iter::repeat_n(hash, left));
        }
    }

    fn apply(self) {
        *self.set.counts.lock() = self.counts;
        if !self.removed.is_empty() {
            self.set.filter.remove(&self.removed);
        }
        for (holder, delta) in self.held {
            let held = &mut self.set.leases.lock().held;
            match held.get(&holder).unwrap_or(&0).saturating_add_signed(delta) {
                0 => held.remove(&holder),
                keys => held.insert(holder, keys),
            };
        }
    }
}
