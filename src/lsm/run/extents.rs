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
    /// Where the blocks for `keys` are in the file.
    pub blocks: Range<u64>,
    /// No later commit wrote any of its entries.
    pub last_commit: u64,
    /// The table's index and filter, if the memory for indexes allows.
    pub cached_index: Option<Arc<CachedIndex>>,
}

/// A damaged part of a table. A loss of keys is limited to the range of one extent.
pub struct ExtentDamage {
    /// Where the part is in the file.
    pub place: Range<u64>,
    pub damage: Damage,
}

impl Extent {
    pub fn new(table: Arc<SsTable>, keys: KeyRange, is_cut: bool) -> Self {
        let all = 0..table.meta.block_bytes;
        // `blocks` only gives the extent's size, so a guess will do where the index fails.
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
    pub fn damage(&self) -> Vec<ExtentDamage> {
        let mut found = Vec::new();
        for flaw in self.table.flaws() {
            let mut damage = flaw.damage;
            if let Loss::Keys(unreadable) = &mut damage.loss {
                let Some(within_extent) = keys::overlap(unreadable, &self.keys) else {
                    continue;
                };
                *unreadable = within_extent;
            }
            let place = flaw.place;
            found.push(ExtentDamage { place, damage });
        }
        found
    }

    /// The key ranges of the extent's damaged blocks, in order and without overlaps.
    pub fn unreadable_ranges(&self) -> Vec<KeyRange> {
        let mut ranges = Vec::new();
        for found in self.damage() {
            if let Loss::Keys(range) = found.damage.loss {
                ranges.push(range);
            }
        }
        keys::coalesce(ranges)
    }

    /// This extent, cut down to `keys`.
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
    /// A newer run has a higher id. Ids are not stored.
    pub id: u64,
    /// In order of key, and without overlaps.
    pub extents: Vec<Extent>,
}

impl Run {
    pub fn overlapping(&self, keys: &KeyRange) -> &[Extent] {
        &self.extents[self.places_of(keys)]
    }

    /// A cursor over `keys`, unless the run has nothing there. The cursor lets go of each table
    /// once it has passed it.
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

    /// Puts the `new` extents, which lie within `keys`, in the place of what the run has there.
    pub fn replace(&mut self, keys: &KeyRange, mut new: Vec<Extent>) {
        let places = self.places_of(keys);
        let old = &self.extents[places.clone()];
        // The extents at either end keep their parts outside `keys`.
        if let Some(first) = old.first()
            && first.keys.start < keys.start
        {
            new.insert(0, first.part(first.keys.start.clone()..keys.start.clone()));
        }
        if let Some(last) = old.last()
            && last.keys.end > keys.end
        {
            new.push(last.part(keys.end.clone()..last.keys.end.clone()));
        }
        self.extents.splice(places, new);
        self.assert_ordered();
    }

    /// Every search of a run relies on this order. A manifest that breaks it is refused when it is
    /// read, so only a bug can break it here.
    #[track_caller]
    pub fn assert_ordered(&self) {
        assert!(
            are_ordered(self.extents.iter().map(|extent| &extent.keys)),
            "a run's extents must be in order of key, not empty, and without overlaps"
        );
    }

    /// The places of the extents that overlap `keys`.
    fn places_of(&self, keys: &KeyRange) -> Range<usize> {
        let extents = &self.extents;
        let first = extents.partition_point(|extent| extent.keys.end <= keys.start);
        let count = extents[first..].partition_point(|extent| extent.keys.start < keys.end);
        first..first + count
    }
}

/// Whether no range is empty, and each starts at or after the end of the one before.
pub fn are_ordered<'a>(ranges: impl IntoIterator<Item = &'a KeyRange>) -> bool {
    let mut previous_end: &[u8] = &[];
    for range in ranges {
        if range.is_empty() || *range.start < *previous_end {
            return false;
        }
        previous_end = &range.end;
    }
    true
}

/// A store's runs, newest first, ready to be searched.
pub struct Runs {
    runs: Vec<Run>,
    /// For each run, a search structure over the ends of its extents.
    ends: Vec<Fences>,
}

impl Runs {
    pub fn new(runs: Vec<Run>) -> Arc<Self> {
        debug_assert!(
            runs.is_sorted_by(|newer, older| newer.id > older.id),
            "merges find their runs by id, so ids must fall from the newest run to the oldest"
        );
        let ends = |run: &Run| Fences::new(run.extents.len(), |nth| &run.extents[nth].keys.end);
        let ends = runs.iter().map(ends).collect();
        Arc::new(Self { runs, ends })
    }

    /// The first extent of the run at `place` that ends above `key`.
    #[inline]
    pub fn reaching(&self, place: usize, key: &[u8]) -> Option<&Extent> {
        let extents = &self.runs[place].extents;
        let ends = &self.ends[place];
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

/// The key ranges of the blocks that are known to be damaged, in order and without overlaps.
pub fn unreadable_ranges(runs: &[Run]) -> Vec<KeyRange> {
    keys::coalesce(extents(runs).flat_map(Extent::unreadable_ranges).collect())
}

/// A cursor over what `runs` have in a range.
pub fn merged(runs: &[Run], keys: &KeyRange) -> MergingCursor<RunCursor> {
    let cursors = runs.iter().filter_map(|run| run.scan(keys, false));
    MergingCursor::new(cursors.collect())
}

/// Puts a new run on top of `runs`, which are listed newest first.
pub fn push_newest(runs: &mut Vec<Run>, extents: Vec<Extent>) {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let id = NEXT_ID.fetch_add(1, Relaxed);
    runs.insert(0, Run { id, extents });
}

/// Reads a range of a run, one table after another.
pub struct RunCursor {
    skips_damage: bool,
    present: TableCursor,
    /// The tables still to read, each with the range to read of it.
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
