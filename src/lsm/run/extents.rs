//! A sorted run: tables, or parts of tables, whose ranges of keys do not overlap.
//!
//! A merge takes a range of keys out of its inputs by *cutting* their extents, which changes no
//! file. A table is deleted once no extent refers to it.

use std::collections::VecDeque;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Result;
use crate::lsm::encoding::fences::Fences;
use crate::lsm::encoding::keys::{self, KeyRange};
use crate::lsm::encoding::merge::{Cursor, MergingCursor};
use crate::lsm::files::damage::{Damage, Loss};
use crate::lsm::table::{CachedIndex, SsTable, TableCursor};

/// The part of a table that is in use.
#[derive(Clone)]
pub struct Extent {
    pub table: Arc<SsTable>,
    pub keys: KeyRange,
    /// Whether the table may have entries outside `keys`.
    pub is_cut: bool,
    /// Where the blocks for those keys are.
    pub blocks: Range<u64>,
    /// No later commit wrote any of its entries.
    pub last_commit: u64,
    /// There if the memory for indexes allows.
    pub cached_index: Option<Arc<CachedIndex>>,
}

impl Extent {
    pub fn new(table: Arc<SsTable>, keys: KeyRange, is_cut: bool) -> Self {
        let all = 0..table.meta.block_bytes;
        // The blocks only weigh the extent, so a guess will do where the index fails.
        let find = |key| table.find(key).ok().flatten();
        let blocks = if is_cut {
            let start = find(&keys.start).map_or(all.end, |first| first.start);
            start..find(&keys.end).map_or(all.end, |last| last.end)
        } else {
            all
        };
        Self {
            table,
            keys,
            is_cut,
            blocks,
            last_commit: u64::MAX,
            cached_index: None,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.blocks.end - self.blocks.start
    }

    /// The table's known damage that matters to this extent.
    pub fn damage(&self) -> impl Iterator<Item = (Range<u64>, Damage)> {
        self.table.flaws().into_iter().filter_map(|mut flaw| {
            if let Loss::Keys(lost) = &mut flaw.damage.loss {
                *lost = keys::overlap(lost, &self.keys)?;
            }
            Some((flaw.place, flaw.damage))
        })
    }

    /// The ranges of its damaged blocks.
    pub fn unreadable_ranges(&self) -> Vec<KeyRange> {
        let lost = self.damage().filter_map(|(_, damage)| match damage.loss {
            Loss::Keys(keys) => Some(keys),
            _ => None,
        });
        keys::coalesce(lost.collect())
    }

    pub fn part(&self, keys: KeyRange) -> Self {
        Self {
            last_commit: self.last_commit,
            cached_index: self.cached_index.clone(),
            ..Self::new(self.table.clone(), keys, true)
        }
    }
}

#[derive(Clone)]
pub struct Run {
    /// Not stored. A newer run has a higher one.
    pub id: u64,
    /// In order of key.
    pub extents: Vec<Extent>,
}

impl Run {
    pub fn overlapping(&self, keys: &KeyRange) -> &[Extent] {
        &self.extents[self.places_of(keys)]
    }

    /// The cursor lets go of each table once it has passed it.
    pub fn scan(&self, keys: &KeyRange, skips_damage: bool) -> Option<Box<RunCursor>> {
        let part = |extent: &Extent| {
            let keys = keys::overlap(&extent.keys, keys)?;
            Some((extent.table.clone(), keys))
        };
        let mut ahead = VecDeque::from_iter(self.overlapping(keys).iter().filter_map(part));
        let (table, keys) = ahead.pop_front()?;
        let present = TableCursor::new(table, keys).skipping_damage(skips_damage);
        Some(Box::new(RunCursor {
            present,
            ahead,
            skips_damage,
        }))
    }

    /// Puts `new`, which lie within `keys`, in the place of what it has there.
    pub fn replace(&mut self, keys: &KeyRange, new: impl IntoIterator<Item = Extent>) {
        let places = self.places_of(keys);
        let old = &self.extents[places.clone()];
        let before = old.first().filter(|first| first.keys.start < keys.start);
        let before = before.map(|first| first.part(first.keys.start.clone()..keys.start.clone()));
        let after = old.last().filter(|last| last.keys.end > keys.end);
        let after = after.map(|last| last.part(keys.end.clone()..last.keys.end.clone()));
        self.extents
            .splice(places, before.into_iter().chain(new).chain(after));
    }

    fn places_of(&self, keys: &KeyRange) -> Range<usize> {
        let first = (self.extents).partition_point(|extent| extent.keys.end <= keys.start);
        first..first + self.extents[first..].partition_point(|extent| extent.keys.start < keys.end)
    }
}

/// A store's runs, newest first, ready to be searched.
pub struct Runs {
    runs: Vec<Run>,
    /// Of the ends of each run's extents.
    ends: Vec<Fences>,
}

impl Runs {
    pub fn new(runs: Vec<Run>) -> Arc<Self> {
        let ends = |run: &Run| Fences::new(run.extents.len(), |nth| &run.extents[nth].keys.end);
        let ends = runs.iter().map(ends).collect();
        Arc::new(Self { runs, ends })
    }

    /// The first extent of the run at `place` that ends above `key`.
    #[inline]
    pub fn reaching(&self, place: usize, key: &[u8]) -> Option<&Extent> {
        let (extents, ends) = (&self.runs[place].extents, &self.ends[place]);
        let ties = ends.ties(ends.begin(key), key);
        extents.get(ties.count_up_to(key, |nth| &extents[nth].keys.end))
    }
}

impl Deref for Runs {
    type Target = [Run];

    fn deref(&self) -> &[Run] {
        &self.runs
    }
}

pub fn extents(runs: &[Run]) -> impl Iterator<Item = &Extent> {
    runs.iter().flat_map(|run| &run.extents)
}

/// The ranges of the blocks that are known to be damaged.
pub fn unreadable_ranges(runs: &[Run]) -> Vec<KeyRange> {
    keys::coalesce(extents(runs).flat_map(Extent::unreadable_ranges).collect())
}

/// A cursor over what `runs` have in a range.
pub fn merged(runs: &[Run], keys: &KeyRange) -> MergingCursor<RunCursor> {
    MergingCursor::new(
        runs.iter()
            .filter_map(|run| run.scan(keys, false))
            .collect(),
    )
}

/// Puts a new run on top of `runs`, which are listed newest first.
pub fn push_newest(runs: &mut Vec<Run>, extents: Vec<Extent>) {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let id = NEXT_ID.fetch_add(1, Relaxed);
    runs.insert(0, Run { id, extents });
}

pub struct RunCursor {
    skips_damage: bool,
    present: TableCursor,
    ahead: VecDeque<(Arc<SsTable>, KeyRange)>,
}

impl RunCursor {
    #[inline(never)]
    fn next_table(&mut self) -> Result<bool> {
        while let Some((table, keys)) = self.ahead.pop_front() {
            self.present = TableCursor::new(table, keys).skipping_damage(self.skips_damage);
            if self.present.advance()? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Cursor for RunCursor {
    #[inline]
    fn advance(&mut self) -> Result<bool> {
        Ok(self.present.advance()? || self.next_table()?)
    }

    #[inline]
    fn key(&self) -> &[u8] {
        self.present.key()
    }

    #[inline]
    fn shared(&self) -> Option<usize> {
        self.present.shared()
    }

    #[inline]
    fn value(&self) -> Option<&[u8]> {
        self.present.value()
    }
}
