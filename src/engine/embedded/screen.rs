//! Finds out what is stored for a batch, in parallel with other batches: the hot cache first, then
//! the filter, whose "no" saves the read, then the store.

use super::cache::{CacheKey, Cached};
use super::schema::{PREFIX_LEN, Space, StoredRow, read_row};
use super::state::{Core, SetState};
use crate::Result;
use crate::model::{KeyBatch, RetryId};
use crate::util::Millis;

/// How much the caller needs to know of a stored key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Whether it is live, and whose it is, which the cache can answer.
    Owner,
    Row,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// The key is absent, has expired, or has another version than the batch's.
    Nobody,
    Request {
        retry_id: Option<RetryId>,
        changed: bool,
    },
}

impl Owner {
    /// The owner of a key of a batch, given what is stored for it.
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
    pub owners: Vec<Owner>,
    need: Need,
    /// By ascending index, the rows that the store gave, expired ones too.
    rows: Vec<(u32, StoredRow)>,
    /// The keys that only the store can answer for.
    unread: Vec<u32>,
    /// How many keys the filter ruled out, if it was complete.
    negatives: Option<usize>,
}

impl Screen {
    /// Does the part that needs no I/O.
    pub fn begin(core: &Core, set: &SetState, keys: &KeyBatch, need: Need) -> Self {
        let mut screen = Self {
            settled: core.stamps.settled(),
            now: core.now(),
            owners: vec![Owner::Nobody; keys.len()],
            need,
            rows: Vec::new(),
            unread: Vec::new(),
            negatives: None,
        };
        let hits = match need {
            Need::Owner => screen.ask_cache(core, set, keys),
            Need::Row => 0,
        };
        if hits < keys.len() {
            screen.ask_filter(set, keys, hits);
        }
        set.counters.confirmed(hits, screen.unread.len());
        screen
    }

    pub fn reads_left(&self) -> usize {
        self.unread.len()
    }

    /// Reads the store.
    pub fn finish(mut self, core: &Core, set: &SetState, keys: &KeyBatch) -> Result<Self> {
        if !self.unread.is_empty() {
            self.ask_store(core, set, keys)?;
        }
        if let Some(negatives) = self.negatives {
            set.counters
                .filtered(negatives, self.unread.len() - self.rows.len());
        }
        set.check_exists()?;
        Ok(self)
    }

    /// The row of a key that the cache did not answer for.
    pub fn row(&self, index: usize) -> Option<StoredRow> {
        let found = self.rows.binary_search_by_key(&(index as u32), |row| row.0);
        found.ok().map(|at| self.rows[at].1.clone())
    }

    /// The keys that have a row, live or not.
    pub fn rows(&self) -> impl Iterator<Item = (usize, &StoredRow)> {
        self.rows.iter().map(|(index, row)| (*index as usize, row))
    }

    fn ask_cache(&mut self, core: &Core, set: &SetState, keys: &KeyBatch) -> usize {
        let (mut hits, mut fading) = (0, Vec::new());
        core.cache.read().get_each(
            set.id,
            keys.hashes(),
            |index| keys.key(index),
            |index, hit| {
                // A key with no owner is about to be claimed again, and that needs its whole row.
                self.owners[index] = Owner::of(&hit.cached, keys, index, self.now);
                if self.owners[index] != Owner::Nobody {
                    hits += 1;
                    fading.extend(hit.fading.then(|| (index, hit.cached.into_owned())));
                }
            },
        );
        self.fill_cache(core, set, keys, &fading);
        hits
    }

    fn ask_filter(&mut self, set: &SetState, keys: &KeyBatch, hits: usize) {
        let missed =
            || (0..keys.len() as u32).filter(|&i| self.owners[i as usize] == Owner::Nobody);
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

    fn ask_store(&mut self, core: &Core, set: &SetState, keys: &KeyBatch) -> Result<()> {
        let snapshot = core.store.snapshot();
        let mut store_key = Space::Row.prefix(set.id).to_vec();
        for &index in &self.unread {
            store_key.truncate(PREFIX_LEN);
            store_key.extend_from_slice(keys.key(index as usize));
            let stored = read_row(&*snapshot, &store_key)?;
            self.rows.extend(stored.map(|stored| (index, stored)));
        }
        let mut fills = Vec::new();
        for (index, stored) in &self.rows {
            let (index, cached) = (*index as usize, Cached::of(stored));
            self.owners[index] = Owner::of(&cached, keys, index, self.now);
            if self.need == Need::Owner && self.owners[index] != Owner::Nobody {
                fills.push((index, cached));
            }
        }
        self.fill_cache(core, set, keys, &fills);
        Ok(())
    }

    /// Skips keys written since the screen began: what was read of them may be stale.
    fn fill_cache(
        &self,
        core: &Core,
        set: &SetState,
        keys: &KeyBatch,
        fills: &[(usize, Cached<'_>)],
    ) {
        if fills.is_empty() {
            return;
        }
        let mut cache = core.cache.write();
        fills.iter().for_each(|&(index, _)| {
            cache.prefetch(keys.hashes()[index]);
            core.stamps.prefetch(keys.hashes()[index]);
        });
        for &(index, ref cached) in fills {
            let (set, hash, key) = (set.id, keys.hashes()[index], keys.key(index));
            if core.stamps.get(hash) <= self.settled {
                cache.put(CacheKey { set, hash, key }, Some(cached));
            }
        }
    }
}
