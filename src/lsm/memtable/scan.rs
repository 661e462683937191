//! Reads a memtable in order of key.
//!
//! Commits sort nothing. A scan sorts the records that its space has gained since the last scan
//! into a run, and merges runs of similar length. So frequent short scans stay cheap, however
//! large the memtable is.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{ArenaRecord, Memtable, SPACES};
use crate::Result;
use crate::lsm::OpKind;
use crate::lsm::encoding::block::shared_len;
use crate::lsm::encoding::keys::{self, DIGIT_BYTES, KeyRange, digit};
use crate::lsm::encoding::merge::Cursor;
use crate::util::prefetch;

const SAMPLES_PER_PART: usize = 64;
const AHEAD: usize = 12;

impl Memtable {
    /// Cursors over the space of `from`, starting at that key. The newest comes first.
    pub fn scan(self: &Arc<Self>, from: &[u8], instant: usize) -> Vec<Box<dyn Cursor>> {
        let cursor = |offsets: Arc<[u32]>| {
            Box::new(MemtableCursor {
                table: self.clone(),
                next: offsets.partition_point(|&offset| self.key(offset) < from),
                offsets,
                present: None,
                instant,
                is_whole: false,
            }) as Box<dyn Cursor>
        };
        let runs = self.sorted_lists(from[0].into());
        runs.into_iter().rev().map(cursor).collect()
    }

    /// At most `parts` ranges that cover all keys, with about as many records in each.
    pub fn divide(&self, parts: usize) -> Vec<KeyRange> {
        let tally = self.tally.lock();
        let offsets = tally.by_space.iter().flatten();
        let sample = offsets.step_by(tally.records / (SAMPLES_PER_PART * parts) + 1);
        let sample = sample.map(|&offset| self.key(offset)).collect();
        keys::divide(&keys::everything(), sample, parts)
    }

    /// What a table must keep of this memtable's records in a range.
    pub fn scan_whole(self: &Arc<Self>, keys: &KeyRange) -> Box<dyn Cursor> {
        let (mut offsets, is_all) = (Vec::new(), *keys == keys::everything());
        let is_inside =
            |&offset: &u32| is_all || (&*keys.start..&*keys.end).contains(&self.key(offset));
        for space in 0..SPACES {
            // In pieces, as the other parts and scans need the lock too.
            let mut at = 0;
            while let Some(piece) = self.offsets_from(space, at) {
                at += piece.len();
                offsets.extend(piece.into_iter().filter(is_inside));
            }
        }
        self.sort(&mut offsets);
        Box::new(MemtableCursor {
            table: self.clone(),
            offsets: offsets.into(),
            next: 0,
            present: None,
            instant: usize::MAX,
            is_whole: true,
        })
    }

    fn offsets_from(&self, space: usize, at: usize) -> Option<Vec<u32>> {
        let tally = self.tally.lock();
        tally.by_space[space][at..]
            .chunks(16 << 10)
            .next()
            .map(<[u32]>::to_vec)
    }

    fn sorted_lists(&self, space: usize) -> Vec<Arc<[u32]>> {
        let mut runs = self.sorted[space].lock();
        let covered: usize = runs.iter().map(|run| run.len()).sum();
        let mut newest = self.tally.lock().by_space[space][covered..].to_vec();
        if !newest.is_empty() {
            self.sort(&mut newest);
            while let Some(older) = runs.pop_if(|older| older.len() <= 2 * newest.len()) {
                newest.extend_from_slice(&older);
                // The stable sort finds the two runs and merges them.
                newest.sort_by_key(|&offset| (self.key(offset), Reverse(offset)));
            }
            runs.push(newest.into());
        }
        runs.clone()
    }

    /// Gives each entry its first digit past what all of them share, and returns that depth.
    fn read_digits(&self, group: &mut [(u64, u32)], depth: usize) -> usize {
        let Some(&(_, first)) = group.first() else {
            return depth;
        };
        let (records, mut common) = (self.records(), &self.key(first)[depth..]);
        let fetch = |&(_, offset): &(u64, u32)| {
            prefetch(records, offset as usize);
            prefetch(records, offset as usize + depth + 32);
        };
        group.iter().take(AHEAD).for_each(fetch);
        // The entries before this one were read at a greater depth than is right.
        let mut settled = 0;
        for at in 0..group.len() {
            group.get(at + AHEAD).inspect(|later| fetch(later));
            let rest = &self.key(group[at].1)[depth..];
            let shared = shared_len(common, rest);
            if shared < common.len() {
                (common, settled) = (&common[..shared], at);
            }
            group[at].0 = digit(&rest[shared..]);
        }
        let depth = depth + common.len();
        (group[..settled].iter_mut()).for_each(|it| it.0 = digit(&self.key(it.1)[depth..]));
        depth
    }

    /// Sorts by key, and a key's records newest first.
    ///
    /// Keys share long prefixes and lie all over the arena, so comparing them whole is slow. This
    /// sorts by seven bytes at a time, each read once, and goes deeper only among equals.
    fn sort(&self, offsets: &mut [u32]) {
        let mut entries: Vec<(u64, u32)> = offsets.iter().map(|&offset| (0, offset)).collect();
        let mut groups = vec![(0, entries.len(), 0)];
        while let Some((mut start, end, depth)) = groups.pop() {
            let group = &mut entries[start..end];
            let depth = self.read_digits(group, depth);
            group.sort_unstable_by_key(|entry| entry.0);
            for equal in group.chunk_by_mut(|a, b| a.0 == b.0) {
                if equal.len() > 1 && usize::from(equal[0].0 as u8) > DIGIT_BYTES {
                    groups.push((start, start + equal.len(), depth + DIGIT_BYTES));
                } else {
                    equal.sort_unstable_by_key(|entry| Reverse(entry.1));
                }
                start += equal.len();
            }
        }
        offsets
            .iter_mut()
            .zip(entries)
            .for_each(|(offset, entry)| *offset = entry.1);
    }
}

/// Each key's newest record in one run.
struct MemtableCursor {
    table: Arc<Memtable>,
    offsets: Arc<[u32]>,
    next: usize,
    present: Option<u32>,
    instant: usize,
    /// Whether the run has all of the memtable's records for its keys.
    is_whole: bool,
}

impl MemtableCursor {
    fn record(&self) -> ArenaRecord<'_> {
        let offset = self
            .present
            .expect("a cursor is advanced before it is read");
        self.table.record(offset as usize)
    }
}

impl Cursor for MemtableCursor {
    fn advance(&mut self) -> Result<bool> {
        let table = &self.table;
        while let Some(&offset) = self.offsets.get(self.next) {
            if let Some(&later) = self.offsets.get(self.next + 8) {
                prefetch(table.records(), later as usize);
                prefetch(table.records(), later as usize + 64);
            }
            self.next += 1;
            let ArenaRecord { is_fresh, op, .. } = table.record(offset as usize);
            let is_superseded = self.present.is_some_and(|newer| table.key(newer) == op.key);
            if offset as usize >= self.instant || is_superseded {
                continue;
            }
            self.present = Some(offset);
            // A deletion with nothing older to hide need not outlive this table.
            if !(self.is_whole && is_fresh && op.kind == OpKind::Delete) {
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
