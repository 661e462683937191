//! Reads a memtable in order of key.
//!
//! Commits sort nothing. A scan sorts the records that its space has gained since the last scan
//! into a run, and merges runs of similar length. So frequent short scans stay cheap, however
//! large the memtable is.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{ArenaRecord, Memtable};
use crate::Result;
use crate::lsm::OpKind;
use crate::lsm::merge::Cursor;
use crate::util::prefetch;

impl Memtable {
    /// Cursors over the space of `from`, starting at that key. The newest comes first.
    pub fn scan(self: &Arc<Self>, from: &[u8], instant: usize) -> Vec<Box<dyn Cursor>> {
        let cursor = |offsets: Arc<[u32]>| {
            Box::new(RunCursor {
                table: self.clone(),
                next: offsets.partition_point(|&offset| self.key(offset) < from),
                offsets,
                present: None,
                instant,
                is_whole: false,
            }) as Box<dyn Cursor>
        };
        let runs = self.runs_of(from[0].into());
        runs.into_iter().rev().map(cursor).collect()
    }

    /// What a table must keep of this memtable.
    pub fn scan_all(self: &Arc<Self>) -> Box<dyn Cursor> {
        let mut offsets = self.summary.lock().by_space.concat();
        self.sort(&mut offsets);
        Box::new(RunCursor {
            table: self.clone(),
            offsets: offsets.into(),
            next: 0,
            present: None,
            instant: usize::MAX,
            is_whole: true,
        })
    }

    fn runs_of(&self, space: usize) -> Vec<Arc<[u32]>> {
        let mut runs = self.sorted[space].lock();
        let covered: usize = runs.iter().map(|run| run.len()).sum();
        let mut newest = self.summary.lock().by_space[space][covered..].to_vec();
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

    /// Sorts by key, and a key's records newest first.
    ///
    /// Keys share long prefixes and lie all over the arena, so comparing them whole is slow. This
    /// sorts by seven bytes at a time, each read once, and goes deeper only among equals.
    fn sort(&self, offsets: &mut [u32]) {
        let mut entries: Vec<(u64, u32)> = offsets.iter().map(|&offset| (0, offset)).collect();
        let mut groups = vec![(0, entries.len(), 0)];
        while let Some((mut start, end, depth)) = groups.pop() {
            let group = &mut entries[start..end];
            for at in 0..group.len() {
                if let Some(&(_, later)) = group.get(at + 12) {
                    prefetch(self.records(), later as usize);
                    prefetch(self.records(), later as usize + depth + 20);
                }
                let rest = &self.key(group[at].1)[depth..];
                let mut digit = [0; 8];
                digit[..rest.len().min(7)].copy_from_slice(&rest[..rest.len().min(7)]);
                digit[7] = rest.len().min(8) as u8;
                group[at].0 = u64::from_be_bytes(digit);
            }
            group.sort_unstable_by_key(|entry| entry.0);
            for equal in group.chunk_by_mut(|a, b| a.0 == b.0) {
                if equal.len() > 1 && equal[0].0 as u8 == 8 {
                    groups.push((start, start + equal.len(), depth + 7));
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
struct RunCursor {
    table: Arc<Memtable>,
    offsets: Arc<[u32]>,
    next: usize,
    present: Option<u32>,
    instant: usize,
    /// Whether the run has all of the memtable's records.
    is_whole: bool,
}

impl RunCursor {
    fn record(&self) -> ArenaRecord<'_> {
        let offset = self
            .present
            .expect("a cursor is advanced before it is read");
        self.table.record(offset as usize)
    }
}

impl Cursor for RunCursor {
    fn advance(&mut self) -> Result<bool> {
        let table = &self.table;
        while let Some(&offset) = self.offsets.get(self.next) {
            if let Some(&later) = self.offsets.get(self.next + 8) {
                prefetch(table.records(), later as usize);
                prefetch(table.records(), later as usize + 64);
            }
            self.next += 1;
            let ArenaRecord { fresh, op, .. } = table.record(offset as usize);
            let is_superseded = self.present.is_some_and(|newer| table.key(newer) == op.key);
            if offset as usize >= self.instant || is_superseded {
                continue;
            }
            self.present = Some(offset);
            // A deletion with nothing older to hide need not outlive this table.
            if !(self.is_whole && fresh && op.kind == OpKind::Delete) {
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
