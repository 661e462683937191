//! Reads a memtable in order of key.
//!
//! Commits sort nothing. A scan sorts the records that its space has gained since the last scan
//! into a list, and merges lists of similar length. So frequent short scans stay cheap, however
//! large the memtable is.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use super::{ArenaRecord, CACHE_LINE, Memtable, SPACES};
use crate::Result;
use crate::lsm::encoding::block::shared_len;
use crate::lsm::encoding::keys::{self, DIGIT_BYTES, KeyRange, digit, goes_on};
use crate::lsm::encoding::merge::Cursor;
use crate::lsm::encoding::write_batch::OpKind;
use crate::util::prefetch;

const SAMPLES_PER_PART: usize = 64;

/// How many offsets are copied for each time that the tally is locked.
const OFFSETS_PER_LOCK: usize = 16 << 10;

// How many records ahead of the present one are prefetched.
const SORT_AHEAD: usize = 12;
const CURSOR_AHEAD: usize = 8;

/// A record that is being sorted.
struct SortEntry {
    /// The key's digit at the depth that the sort has reached.
    digit: u64,
    offset: u32,
}

/// Neighbouring entries that are still to be sorted among themselves.
struct Unsorted {
    entries: Range<usize>,
    /// How many bytes their keys are known to share.
    depth: usize,
}

impl Memtable {
    /// Cursors over the space of `from`, starting at that key. The newest comes first.
    pub fn scan(self: &Arc<Self>, from: &[u8], instant: usize) -> Vec<Box<dyn Cursor>> {
        let cursor = |offsets: Arc<[u32]>| {
            Box::new(MemtableCursor {
                memtable: self.clone(),
                next: offsets.partition_point(|&offset| self.key(offset) < from),
                offsets,
                present: None,
                instant,
                is_whole: false,
            }) as Box<dyn Cursor>
        };
        let lists = self.sorted_lists(from[0].into());
        lists.into_iter().rev().map(cursor).collect()
    }

    /// At most `parts` ranges that cover all keys, with about as many records in each.
    pub fn divide(&self, parts: usize) -> Vec<KeyRange> {
        let tally = self.tally.lock();
        let step = tally.records / (SAMPLES_PER_PART * parts) + 1;
        let offsets = tally.by_space.iter().flatten().step_by(step);
        let sample = offsets.map(|&offset| self.key(offset)).collect();
        keys::divide(&keys::everything(), sample, parts)
    }

    /// What a table must keep of this memtable's records in a range.
    pub fn scan_whole(self: &Arc<Self>, keys: &KeyRange) -> Box<dyn Cursor> {
        let is_everything = *keys == keys::everything();
        let range = &*keys.start..&*keys.end;
        let is_inside = |&offset: &u32| is_everything || range.contains(&self.key(offset));
        let mut offsets = Vec::new();
        for space in 0..SPACES {
            // Copy in pieces, since other scans and the other parts of a flush need the lock too.
            let mut at = 0;
            while let Some(piece) = self.offsets_from(space, at) {
                at += piece.len();
                offsets.extend(piece.into_iter().filter(is_inside));
            }
        }

        self.sort(&mut offsets);
        Box::new(MemtableCursor {
            memtable: self.clone(),
            offsets: offsets.into(),
            next: 0,
            present: None,
            instant: usize::MAX,
            is_whole: true,
        })
    }

    /// The next piece of a space's offsets, unless there are none from `at` on.
    fn offsets_from(&self, space: usize, at: usize) -> Option<Vec<u32>> {
        let tally = self.tally.lock();
        let piece = tally.by_space[space][at..]
            .chunks(OFFSETS_PER_LOCK)
            .next()?;
        Some(piece.to_vec())
    }

    /// Brings a space's sorted lists up to date, and returns them, oldest first.
    fn sorted_lists(&self, space: usize) -> Vec<Arc<[u32]>> {
        let mut lists = self.sorted[space].lock();
        let covered: usize = lists.iter().map(|list| list.len()).sum();
        let mut newest = self.tally.lock().by_space[space][covered..].to_vec();
        if !newest.is_empty() {
            self.sort(&mut newest);
            while let Some(older) = lists.pop_if(|older| older.len() <= 2 * newest.len()) {
                newest.extend_from_slice(&older);
                // The stable sort finds the two sorted halves and merges them.
                newest.sort_by_key(|&offset| (self.key(offset), Reverse(offset)));
            }
            lists.push(newest.into());
        }
        lists.clone()
    }

    /// Sorts by key, and a key's records newest first.
    ///
    /// Keys share long prefixes and lie all over the arena, so comparing them whole is slow. This
    /// sorts by seven bytes at a time, each read once, and goes deeper only among equals.
    fn sort(&self, offsets: &mut [u32]) {
        let entry = |&offset| SortEntry { digit: 0, offset };
        let mut entries: Vec<SortEntry> = offsets.iter().map(entry).collect();
        let mut pending = vec![Unsorted {
            entries: 0..entries.len(),
            depth: 0,
        }];
        while let Some(unsorted) = pending.pop() {
            let mut start = unsorted.entries.start;
            let group = &mut entries[unsorted.entries];
            let depth = self.read_digits(group, unsorted.depth);
            group.sort_unstable_by_key(|entry| entry.digit);

            for equal in group.chunk_by_mut(|a, b| a.digit == b.digit) {
                let end = start + equal.len();
                if equal.len() > 1 && goes_on(equal[0].digit) {
                    pending.push(Unsorted {
                        entries: start..end,
                        depth: depth + DIGIT_BYTES,
                    });
                } else {
                    // These are the records of one key.
                    equal.sort_unstable_by_key(|entry| Reverse(entry.offset));
                }
                start = end;
            }
        }

        for (offset, entry) in offsets.iter_mut().zip(entries) {
            *offset = entry.offset;
        }
    }

    /// Gives each entry its first digit past what all of their keys share, and returns that depth.
    /// The keys are known to share `depth` bytes.
    fn read_digits(&self, group: &mut [SortEntry], depth: usize) -> usize {
        let Some(first) = group.first() else {
            return depth;
        };
        let records = self.records();
        // What the keys that have been read so far share, past `depth`.
        let mut common = &self.key(first.offset)[depth..];
        let prefetch_key = |entry: &SortEntry| {
            prefetch(records, entry.offset as usize);
            prefetch(records, entry.offset as usize + depth + CACHE_LINE / 2);
        };
        for entry in group.iter().take(SORT_AHEAD) {
            prefetch_key(entry);
        }

        // How many entries were read while `common` was still too long.
        let mut too_deep = 0;
        for nth in 0..group.len() {
            if let Some(later) = group.get(nth + SORT_AHEAD) {
                prefetch_key(later);
            }
            let rest = &self.key(group[nth].offset)[depth..];
            let shared = shared_len(common, rest);
            if shared < common.len() {
                common = &common[..shared];
                too_deep = nth;
            }
            group[nth].digit = digit(&rest[shared..]);
        }

        let depth = depth + common.len();
        for entry in &mut group[..too_deep] {
            entry.digit = digit(&self.key(entry.offset)[depth..]);
        }
        depth
    }
}

/// Gives each key's newest record in one sorted list, as of an instant.
struct MemtableCursor {
    memtable: Arc<Memtable>,
    offsets: Arc<[u32]>,
    /// The place in `offsets` to go on from.
    next: usize,
    /// The offset of the present record.
    present: Option<u32>,
    instant: usize,
    /// Whether the list has all of the memtable's records for its keys.
    is_whole: bool,
}

impl MemtableCursor {
    fn record(&self) -> ArenaRecord<'_> {
        let offset = self
            .present
            .expect("a cursor is advanced before it is read");
        self.memtable.record(offset as usize)
    }
}

impl Cursor for MemtableCursor {
    fn advance(&mut self) -> Result<bool> {
        let memtable = &self.memtable;
        while let Some(&offset) = self.offsets.get(self.next) {
            if let Some(&later) = self.offsets.get(self.next + CURSOR_AHEAD) {
                prefetch(memtable.records(), later as usize);
                prefetch(memtable.records(), later as usize + CACHE_LINE);
            }
            self.next += 1;

            let ArenaRecord { is_fresh, op, .. } = memtable.record(offset as usize);
            let is_superseded = self
                .present
                .is_some_and(|newer| memtable.key(newer) == op.key);
            if offset as usize >= self.instant || is_superseded {
                continue;
            }
            self.present = Some(offset);

            // A deletion with nothing older to hide need not outlive this memtable.
            let is_needless = self.is_whole && is_fresh && op.kind == OpKind::Delete;
            if !is_needless {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn key(&self) -> &[u8] {
        self.record().op.key
    }

    fn value(&self) -> Option<&[u8]> {
        self.record().op.outcome()
    }
}
