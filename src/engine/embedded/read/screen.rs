//! Finds out what is stored for a batch, in parallel with other batches: the hot cache first, then
//! the filter, whose "no" saves the read, then the store.

use crate::Result;
use crate::engine::embedded::schema::{READ_ROWS, StoredRow, read_rows};
use crate::engine::embedded::state::cache::{CacheKey, Cached};
use crate::engine::embedded::state::{EngineState, SetState};
use crate::lsm::Reach;
use crate::model::{KeyBatch, RetryId};
use crate::util::Millis;

/// A batch that reads this many keys, and mostly misses the cache, is likely part of a pass over old
/// keys. Only a few of them are cached, so that it pushes little out.
const COLD_READS: usize = 64;
const COLD_KEYS_PER_FILL: u8 = 4;

/// How much the caller needs to know of a stored key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Whether it is live, and whose it is, which the cache can answer.
    Claimant,
    Row,
}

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
        set.counters.confirmed(hits, screen.unread.len());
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
        if let Some(negatives) = self.negatives.take_if(|_| self.unread.is_empty()) {
            set.counters.filtered(negatives, self.false_positives);
        }
        set.check_exists()
    }

    /// The row of a key that has no claimant, or of any key if rows are needed.
    pub fn row(&self, index: usize) -> Option<StoredRow> {
        let found = self.rows.binary_search_by_key(&(index as u32), |row| row.0);
        found.ok().map(|at| self.rows[at].1.clone())
    }

    /// If rows are needed: the keys that have one, live or not.
    pub fn rows(&self) -> impl Iterator<Item = (usize, &StoredRow)> {
        self.rows.iter().map(|(index, row)| (*index as usize, row))
    }

    fn ask_cache(&mut self, engine: &EngineState, set: &SetState, keys: &KeyBatch) -> usize {
        let (mut hits, mut fading) = (0, Vec::new());
        engine.cache.get_each(
            set.id,
            keys.hashes(),
            |index| keys.key(index),
            |index, hit| {
                // A key with no claimant is about to be claimed again, and that needs its whole row.
                self.claimants[index] = Claimant::of(&hit.cached, keys, index, self.now);
                if self.claimants[index] != Claimant::Nobody {
                    hits += 1;
                    fading.extend(hit.fading.then(|| (index, hit.cached.into_owned())));
                }
            },
        );
        self.fill_cache(engine, set, keys, &fading);
        hits
    }

    fn ask_filter(&mut self, set: &SetState, keys: &KeyBatch, hits: usize) {
        let missed =
            || (0..keys.len() as u32).filter(|&i| self.claimants[i as usize] == Claimant::Nobody);
        let maybe = match hits {
            0 => set.filter.contains(keys.hashes()),
            _ => {
                let hashes = missed().map(|index| keys.hashes()[index as usize]);
                set.filter.contains(&Vec::from_iter(hashes))
            }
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
        let (snapshot, mut fills) = (engine.store.snapshot(), Vec::new());
        let is_cold = self.unread.len() > COLD_READS.max(keys.len() / 4 * 3);
        for step in std::mem::take(&mut self.unread).chunks(READ_ROWS) {
            let wanted = step.iter().map(|&index| keys.key(index as usize));
            fills.reserve(step.len());
            let unread = read_rows(&*snapshot, set.id, wanted, reach, |nth, stored| {
                let index = step[nth] as usize;
                let cached = Cached::of(&stored);
                self.claimants[index] = Claimant::of(&cached, keys, index, self.now);
                self.false_positives -= 1;
                if self.need == Need::Claimant && self.claimants[index] != Claimant::Nobody {
                    let is_kept = !is_cold || fastrand::u8(..).is_multiple_of(COLD_KEYS_PER_FILL);
                    fills.extend(is_kept.then(|| (index, cached.into_owned())));
                } else {
                    self.rows.push((step[nth], stored));
                }
            })?;
            self.unread.extend(unread.into_iter().map(|nth| step[nth]));
            self.fill_cache(engine, set, keys, &fills);
            fills.clear();
        }
        self.rows.sort_unstable_by_key(|row| row.0);
        Ok(())
    }

    /// Skips keys written since the screen began: what was read of them may be stale.
    fn fill_cache(
        &self,
        engine: &EngineState,
        set: &SetState,
        keys: &KeyBatch,
        fills: &[(usize, Cached<'_>)],
    ) {
        let hash_of = |nth: usize| keys.hashes()[fills[nth].0];
        (0..fills.len()).for_each(|nth| engine.conflicts.prefetch(hash_of(nth)));
        engine.cache.change_each(fills.len(), hash_of, |ring, nth| {
            let (index, cached) = &fills[nth];
            let (set, hash, key) = (set.id, hash_of(nth), keys.key(*index));
            if engine.conflicts.get(hash) <= self.settled {
                ring.put(CacheKey { set, hash, key }, Some(cached));
            }
        });
    }
}
