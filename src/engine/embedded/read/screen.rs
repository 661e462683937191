//! Finds out what is stored for a batch, in parallel with other batches: the hot cache first, then
//! the filter, whose "no" saves the read, then the store.

use std::sync::Arc;

use crate::Result;
use crate::engine::embedded::schema::{READ_ROWS, StoredRow, read_rows};
use crate::engine::embedded::state::cache::{CacheKey, Cached};
use crate::engine::embedded::state::{EngineState, SetState};
use crate::lsm::{Reach, Snapshot};
use crate::model::{KeyBatch, RetryId};
use crate::util::Millis;

/// A batch that reads this many keys, and mostly misses the cache, is likely part of a pass over
/// old keys. Only a few of them are cached, so that the pass pushes little out.
const COLD_READS: usize = 64;
const COLD_KEYS_PER_FILL: u8 = 4;

/// How much the caller needs to know of a stored key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Whether the key is live, and which request claimed it. The cache can answer that.
    Claimant,
    Row,
}

/// The request that claimed a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claimant {
    /// The key is absent, has expired, or has another version than the batch's.
    Nobody,
    Request {
        retry_id: Option<RetryId>,
        changed: bool,
    },
}

impl Claimant {
    /// The claimant of a key of a batch, given what is stored for it.
    #[inline]
    pub fn of(cached: &Cached<'_>, keys: &KeyBatch, index: usize, now: Millis) -> Self {
        if cached.expires_at <= now || keys.changes(index, cached.version.as_deref()) {
            return Self::Nobody;
        }
        Self::Request {
            retry_id: cached.retry_id,
            changed: cached.has_changed,
        }
    }
}

pub struct Screen {
    /// The screen has seen every transaction up to this number.
    pub settled: u64,
    pub now: Millis,
    /// For each key of the batch.
    pub claimants: Vec<Claimant>,
    need: Need,
    /// By ascending index, the rows that the store gave and that are needed, expired ones too.
    rows: Vec<(u32, StoredRow)>,
    /// The keys that only the store can answer for.
    unread: Vec<u32>,
    /// How many keys the filter ruled out, if it was complete.
    negatives: Option<usize>,
    /// How many of the others have not been found so far.
    false_positives: usize,
}

impl Screen {
    /// Does the part that needs no I/O.
    pub fn begin(engine: &EngineState, set: &SetState, keys: &KeyBatch, need: Need) -> Self {
        let mut screen = Self::new(engine.conflicts.settled(), engine.now(), keys.len(), need);
        let hits = match need {
            Need::Claimant => screen.ask_cache(engine, set, keys),
            Need::Row => 0,
        };
        if hits < keys.len() {
            screen.ask_filter(set, keys, hits);
        }
        screen.false_positives = screen.unread.len();
        set.counters.looked_up(hits, screen.unread.len());
        screen
    }

    /// For a batch whose rows a scan has read, one for each key, after `settled` was taken.
    pub fn of_rows(settled: u64, now: Millis, rows: Vec<StoredRow>) -> Self {
        let mut screen = Self::new(settled, now, rows.len(), Need::Row);
        screen.rows = (0..).zip(rows).collect();
        screen
    }

    fn new(settled: u64, now: Millis, keys: usize, need: Need) -> Self {
        Self {
            settled,
            now,
            claimants: vec![Claimant::Nobody; keys],
            need,
            rows: Vec::new(),
            unread: Vec::new(),
            negatives: None,
            false_positives: 0,
        }
    }

    pub fn reads_left(&self) -> usize {
        self.unread.len()
    }

    /// Reads the store. The screen is complete once no reads are left.
    pub fn read(
        &mut self,
        engine: &EngineState,
        set: &SetState,
        keys: &KeyBatch,
        reach: Reach,
    ) -> Result<()> {
        if !self.unread.is_empty() {
            self.ask_store(engine, set, keys, reach)?;
        }
        if self.unread.is_empty()
            && let Some(negatives) = self.negatives.take()
        {
            set.counters.filtered(negatives, self.false_positives);
        }
        set.check_exists()
    }

    /// The row of a key that has no claimant, or of any key if rows are needed.
    pub fn row(&self, index: usize) -> Option<StoredRow> {
        debug_assert!(self.unread.is_empty(), "an unread key would seem absent");
        let nth = self
            .rows
            .binary_search_by_key(&(index as u32), |&(index, _)| index)
            .ok()?;
        let (_, row) = &self.rows[nth];
        Some(row.clone())
    }

    /// If rows are needed: the keys that have one, live or not.
    pub fn rows(&self) -> impl Iterator<Item = (usize, &StoredRow)> {
        debug_assert!(self.need == Need::Row, "only some of the rows were kept");
        self.rows.iter().map(|(index, row)| (*index as usize, row))
    }

    /// Whether each key has a claimant.
    pub fn presence(&self) -> Vec<bool> {
        debug_assert!(self.unread.is_empty(), "an unread key would seem absent");
        let is_present = |&claimant| claimant != Claimant::Nobody;
        self.claimants.iter().map(is_present).collect()
    }

    /// Divides the reads that are left into at most `count` parts, which share one snapshot.
    pub fn split_reads(&self, engine: &EngineState, count: usize) -> Vec<ReadPart> {
        let snapshot = Arc::<dyn Snapshot>::from(engine.store.snapshot());
        let part = |indexes: &[u32]| ReadPart {
            lookup: self.store_lookup(),
            snapshot: snapshot.clone(),
            indexes: indexes.into(),
        };
        let part_reads = self.unread.len().div_ceil(count);
        self.unread.chunks(part_reads).map(part).collect()
    }

    /// Like `presence`, given what all the parts of `split_reads` found.
    pub fn presence_with(
        mut self,
        set: &SetState,
        found: impl Iterator<Item = FoundKey>,
    ) -> Result<Vec<bool>> {
        for FoundKey { index, claimant } in found {
            self.claimants[index as usize] = claimant;
            self.false_positives -= 1;
        }
        self.unread.clear();
        if let Some(negatives) = self.negatives {
            set.counters.filtered(negatives, self.false_positives);
        }
        set.check_exists()?;
        Ok(self.presence())
    }

    /// Returns the number of keys whose claimant the cache knows.
    fn ask_cache(&mut self, engine: &EngineState, set: &SetState, keys: &KeyBatch) -> usize {
        let mut hits = 0;
        let mut fading = Vec::new();
        engine.cache.get_each(
            set.id,
            keys.hashes(),
            |index| keys.key(index),
            |index, hit| {
                // A key with no claimant is about to be claimed again, and that needs its whole
                // row.
                self.claimants[index] = Claimant::of(&hit.cached, keys, index, self.now);
                if self.claimants[index] == Claimant::Nobody {
                    return;
                }
                hits += 1;
                if hit.fading {
                    let cached = hit.cached.into_owned();
                    fading.push(CacheFill { index, cached });
                }
            },
        );
        fill_cache(engine, set, keys, self.settled, &fading);
        hits
    }

    /// Leaves in `unread` the keys that missed the cache and that the filter does not rule out.
    fn ask_filter(&mut self, set: &SetState, keys: &KeyBatch, hits: usize) {
        let missed =
            || (0..keys.len() as u32).filter(|&i| self.claimants[i as usize] == Claimant::Nobody);
        let maybe = if hits == 0 {
            set.filter.contains(keys.hashes())
        } else {
            let hashes = missed().map(|index| keys.hashes()[index as usize]);
            set.filter.contains(&Vec::from_iter(hashes))
        };
        let Some(maybe) = maybe else {
            self.unread = missed().collect();
            return;
        };
        let passed = missed().zip(&maybe).filter(|(_, maybe)| **maybe);
        self.unread = passed.map(|(index, _)| index).collect();
        self.negatives = Some(maybe.len() - self.unread.len());
    }

    fn ask_store(
        &mut self,
        engine: &EngineState,
        set: &SetState,
        keys: &KeyBatch,
        reach: Reach,
    ) -> Result<()> {
        let snapshot = engine.store.snapshot();
        let lookup = self.store_lookup();
        let indexes = std::mem::take(&mut self.unread);
        let found = |FoundKey { index, claimant }, stored| {
            self.claimants[index as usize] = claimant;
            self.false_positives -= 1;
            if self.need == Need::Row || claimant == Claimant::Nobody {
                self.rows.push((index, stored));
            }
        };
        let source = RowSource {
            engine,
            set,
            snapshot: &*snapshot,
            reach,
        };
        self.unread = lookup.read(source, keys, &indexes, found)?;
        self.rows.sort_unstable_by_key(|&(index, _)| index);
        Ok(())
    }

    fn store_lookup(&self) -> StoreLookup {
        StoreLookup {
            settled: self.settled,
            now: self.now,
            need: self.need,
            is_cold: self.unread.len() > COLD_READS.max(self.claimants.len() / 4 * 3),
        }
    }
}

/// A key of the batch that has a row in the store.
#[derive(Clone, Copy)]
pub struct FoundKey {
    index: u32,
    claimant: Claimant,
}

/// Some of a screen's reads, for a thread of their own.
pub struct ReadPart {
    lookup: StoreLookup,
    snapshot: Arc<dyn Snapshot>,
    indexes: Vec<u32>,
}

impl ReadPart {
    /// May wait for the disk.
    pub fn read(
        self,
        engine: &EngineState,
        set: &SetState,
        keys: &KeyBatch,
    ) -> Result<Vec<FoundKey>> {
        let source = RowSource {
            engine,
            set,
            snapshot: &*self.snapshot,
            reach: Reach::Disk,
        };
        let mut found = Vec::with_capacity(self.indexes.len());
        self.lookup
            .read(source, keys, &self.indexes, |key, _| found.push(key))?;
        Ok(found)
    }
}

/// Where a screen reads rows.
struct RowSource<'a> {
    engine: &'a EngineState,
    set: &'a SetState,
    snapshot: &'a dyn Snapshot,
    reach: Reach,
}

/// What a screen's reads of the store need to know of the screen.
#[derive(Clone, Copy)]
struct StoreLookup {
    settled: u64,
    now: Millis,
    need: Need,
    /// See `COLD_READS`.
    is_cold: bool,
}

impl StoreLookup {
    /// Calls `found` for each of the keys at `indexes` that has a row, and fills the cache. Returns
    /// the indexes of those that are out of reach.
    #[inline]
    fn read(
        self,
        source: RowSource<'_>,
        keys: &KeyBatch,
        indexes: &[u32],
        mut found: impl FnMut(FoundKey, StoredRow),
    ) -> Result<Vec<u32>> {
        let RowSource {
            engine,
            set,
            snapshot,
            reach,
        } = source;
        let mut out_of_reach = Vec::new();
        let mut fills = Vec::new();
        for chunk in indexes.chunks(READ_ROWS) {
            let wanted = chunk.iter().map(|&index| keys.key(index as usize));
            fills.reserve(chunk.len());
            let unread = read_rows(snapshot, set.id, wanted, reach, |nth, stored| {
                let index = chunk[nth];
                let cached = Cached::of(&stored);
                let claimant = Claimant::of(&cached, keys, index as usize, self.now);
                if self.should_cache(claimant) {
                    fills.push(CacheFill {
                        index: index as usize,
                        cached: cached.into_owned(),
                    });
                }
                found(FoundKey { index, claimant }, stored);
            })?;
            out_of_reach.extend(unread.into_iter().map(|nth| chunk[nth]));
            fill_cache(engine, set, keys, self.settled, &fills);
            fills.clear();
        }
        Ok(out_of_reach)
    }

    #[inline]
    fn should_cache(self, claimant: Claimant) -> bool {
        if self.need == Need::Row || claimant == Claimant::Nobody {
            return false;
        }
        !self.is_cold || fastrand::u8(..).is_multiple_of(COLD_KEYS_PER_FILL)
    }
}

/// What to cache for the key of a batch at `index`.
struct CacheFill {
    index: usize,
    cached: Cached<'static>,
}

/// Skips the keys written after the transaction `settled`: what was read of them may be stale.
fn fill_cache(
    engine: &EngineState,
    set: &SetState,
    keys: &KeyBatch,
    settled: u64,
    fills: &[CacheFill],
) {
    let hash_of = |nth: usize| keys.hashes()[fills[nth].index];
    for nth in 0..fills.len() {
        engine.conflicts.prefetch(hash_of(nth));
    }
    engine.cache.change_each(fills.len(), hash_of, |ring, nth| {
        let key = CacheKey {
            set: set.id,
            hash: hash_of(nth),
            key: keys.key(fills[nth].index),
        };
        if engine.conflicts.last_write(key.hash) <= settled {
            ring.put(key, Some(&fills[nth].cached));
        }
    });
}
