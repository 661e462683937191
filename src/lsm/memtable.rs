//! One log's commits in memory: records appended to an arena, and a hash index over them.
//!
//! One thread appends while any number read, with no lock between them. A record never changes, and
//! links to the one that it supersedes, so a length is all that a reader needs to see one instant.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use memmap2::MmapRaw;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::merge::Cursor;
use super::{Op, OpKind, WriteBatch};
use crate::Result;
use crate::util::{prefetch, zeroed};

/// Before each operation: the offset of the record that it supersedes (`u32`, zero for none), and
/// whether the key is known to be absent from everything older than this table.
const LINK: usize = 5;

/// No record starts at zero.
const FIRST_OFFSET: usize = 8;

pub struct Memtable {
    arena: MmapRaw,
    /// Records end here. Advanced after each is whole, and before the index points to it.
    written: AtomicUsize,
    /// Whole batches end here.
    committed: AtomicUsize,
    /// Open addressing. A slot is 32 bits of the key's hash above its newest record's offset.
    slots: MmapRaw,
    seed: u64,
    summary: Mutex<Summary>,
    /// The first commit, which names the log.
    pub first_commit: u64,
}

#[derive(Clone, Default)]
struct Summary {
    commits: u64,
    records: usize,
    deletes: usize,
    /// The records' offsets by their key's first byte, so that a scan passes over other spaces.
    by_space: Vec<Vec<u32>>,
}

#[derive(Clone, Copy)]
struct ArenaRecord<'a> {
    previous: usize,
    fresh: bool,
    op: Op<'a>,
}

impl Memtable {
    /// Holds `capacity` bytes of records, and in any case `batches`.
    pub fn new(
        first_commit: u64,
        capacity: usize,
        batches: &[WriteBatch],
        seed: u64,
    ) -> Result<Self> {
        let bytes: usize = batches.iter().map(arena_bytes).sum();
        let ops: usize = batches.iter().map(WriteBatch::op_count).sum();
        let slots = (capacity / 64).max(ops * 4 / 3 + 4).next_power_of_two();
        Ok(Self {
            arena: zeroed(capacity.max(FIRST_OFFSET + bytes))?.into(),
            written: FIRST_OFFSET.into(),
            committed: FIRST_OFFSET.into(),
            slots: zeroed(slots * 8)?.into(),
            seed,
            summary: Mutex::new(Summary {
                by_space: vec![Vec::new(); 256],
                ..Summary::default()
            }),
            first_commit,
        })
    }

    pub fn has_room(&self, batch: &WriteBatch) -> bool {
        self.fits(&self.summary.lock(), batch)
    }

    fn fits(&self, summary: &Summary, batch: &WriteBatch) -> bool {
        let end = self.written.load(Ordering::Relaxed) + arena_bytes(batch);
        end <= self.arena.len().min(u32::MAX as usize)
            && summary.records + batch.op_count() <= self.slots().len() / 4 * 3
    }

    /// # Panics
    /// Unless it has room.
    pub fn apply(&self, batch: &WriteBatch) {
        let mut summary = self.summary.lock();
        assert!(
            self.fits(&summary, batch),
            "a batch was applied without room for it"
        );
        let hashes: Vec<u64> = batch.ops().map(|op| self.hash(op.key)).collect();
        let mut encoded = batch.as_bytes();
        for (at, op) in batch.ops().enumerate() {
            hashes
                .get(at + 8)
                .inspect(|&&later| prefetch(self.slots(), self.home(later)));
            let (slot, previous) = self.find(op.key, hashes[at]);
            let fresh = previous.map_or(op.kind == OpKind::Insert, |offset| {
                self.record(offset).fresh
            });
            let [a, b, c, d] = (previous.unwrap_or(0) as u32).to_ne_bytes();
            let offset = self.written.load(Ordering::Relaxed);
            let (bytes, rest) = encoded.split_at(op.encoded_len());
            // SAFETY: `fits` showed that the batch ends inside the arena. Nobody reads past
            // `written`, and holding `summary` makes this the only thread that writes.
            let free = unsafe {
                std::slice::from_raw_parts_mut(
                    self.arena.as_mut_ptr().add(offset),
                    LINK + bytes.len(),
                )
            };
            free[..LINK].copy_from_slice(&[a, b, c, d, fresh.into()]);
            free[LINK..].copy_from_slice(bytes);
            self.written.store(offset + free.len(), Ordering::Release);
            self.slots()[slot].store(hashes[at] >> 32 << 32 | offset as u64, Ordering::Release);
            summary.by_space[usize::from(op.key[0])].push(offset as u32);
            summary.deletes += usize::from(op.kind == OpKind::Delete);
            encoded = rest;
        }
        summary.records += batch.op_count();
        summary.commits += 1;
        self.committed
            .store(self.written.load(Ordering::Relaxed), Ordering::Release);
    }

    /// The present instant, as `get` and `scan` take it: where the last whole batch ends.
    pub fn committed(&self) -> usize {
        self.committed.load(Ordering::Acquire)
    }

    pub fn next_commit(&self) -> u64 {
        self.first_commit + self.summary.lock().commits
    }

    /// How many records it has, and how many of them are deletions.
    pub fn records_and_deletes(&self) -> (u64, u64) {
        let summary = self.summary.lock();
        (summary.records as u64, summary.deletes as u64)
    }

    /// `Some(None)` if the key was deleted here.
    pub fn get(&self, key: &[u8], hash: u64, instant: usize) -> Option<Option<&[u8]>> {
        let mut offset = self.find(key, hash).1?;
        while offset >= instant {
            offset = self.record(offset).previous;
        }
        (offset > 0).then(|| self.record(offset).op.outcome())
    }

    /// Each key's newest record, in order of key. An empty prefix takes all.
    pub fn scan(self: Arc<Self>, prefix: &[u8], from: &[u8], instant: usize) -> Box<dyn Cursor> {
        let mut offsets = match prefix.first() {
            Some(&space) => self.summary.lock().by_space[usize::from(space)].clone(),
            None => self.summary.lock().by_space.concat(),
        };
        offsets.retain(|&offset| {
            let key = self.key(offset);
            (offset as usize) < instant && key.starts_with(prefix) && key >= from
        });
        // A reader of a range often wants only its first few keys.
        let step = if prefix.is_empty() {
            offsets.len()
        } else {
            512
        };
        Box::new(MemtableScan {
            table: self,
            offsets,
            sorted: 0,
            next: 0,
            step,
        })
    }

    /// The key's slot, or the free one that it would take, and its newest record's offset.
    #[inline]
    fn find(&self, key: &[u8], hash: u64) -> (usize, Option<usize>) {
        let slots = self.slots();
        let mut slot = self.home(hash);
        loop {
            match slots[slot].load(Ordering::Acquire) {
                0 => return (slot, None),
                bits if bits >> 32 == hash >> 32 && self.key(bits as u32) == key => {
                    return (slot, Some(bits as u32 as usize));
                }
                _ => slot = (slot + 1) & (slots.len() - 1),
            }
        }
    }

    #[inline]
    pub fn hash(&self, key: &[u8]) -> u64 {
        xxh3_64_with_seed(key, self.seed)
    }

    #[inline]
    fn home(&self, hash: u64) -> usize {
        hash as usize & (self.slots().len() - 1)
    }

    #[inline]
    fn key(&self, offset: u32) -> &[u8] {
        self.record(offset as usize).op.key
    }

    #[inline]
    fn record(&self, offset: usize) -> ArenaRecord<'_> {
        let (link, op) = self.records()[offset..].split_at(LINK);
        ArenaRecord {
            previous: bytemuck::pod_read_unaligned::<u32>(&link[..4]) as usize,
            fresh: link[4] != 0,
            op: Op::decode(op).expect("a record that apply wrote"),
        }
    }

    #[inline]
    fn records(&self) -> &[u8] {
        // SAFETY: the bytes below `written` are inside the mapping, which lives as long as `self`.
        // They were published by a release store and are never written again.
        unsafe {
            std::slice::from_raw_parts(self.arena.as_ptr(), self.written.load(Ordering::Acquire))
        }
    }

    #[inline]
    fn slots(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is private, writable, page-aligned and zeroed, it lives as long as
        // `self`, and it is only ever reached as these atomics.
        unsafe { std::slice::from_raw_parts(self.slots.as_mut_ptr().cast(), self.slots.len() / 8) }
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
                    equal.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.1));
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

fn arena_bytes(batch: &WriteBatch) -> usize {
    batch.as_bytes().len() + LINK * batch.op_count()
}

/// Sorts in growing steps as it is read.
struct MemtableScan {
    table: Arc<Memtable>,
    offsets: Vec<u32>,
    sorted: usize,
    next: usize,
    step: usize,
}

impl MemtableScan {
    fn present(&self) -> ArenaRecord<'_> {
        self.table.record(self.offsets[self.next - 1] as usize)
    }

    fn sort_more(&mut self) {
        let (table, rest) = (&self.table, &mut self.offsets[self.sorted..]);
        let step = self.step.min(rest.len());
        if step < rest.len() {
            rest.select_nth_unstable_by_key(step, |&at| (table.key(at), std::cmp::Reverse(at)));
        }
        table.sort(&mut rest[..step]);
        self.sorted += step;
        self.step *= 64;
    }
}

impl Cursor for MemtableScan {
    fn advance(&mut self) -> Result<bool> {
        while self.next < self.offsets.len() {
            if self.next == self.sorted {
                self.sort_more();
            }
            let (table, at) = (&self.table, self.next);
            self.next += 1;
            if let Some(&later) = self.offsets.get(at + 8) {
                prefetch(table.records(), later as usize);
                prefetch(table.records(), later as usize + 64);
            }
            let ArenaRecord { fresh, op, .. } = self.present();
            let superseded = at > 0 && table.key(self.offsets[at - 1]) == op.key;
            // A deletion with nothing older to hide need not outlive this table.
            if !(superseded || fresh && op.kind == OpKind::Delete) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn key(&self) -> &[u8] {
        self.present().op.key
    }

    fn value(&self) -> Option<&[u8]> {
        self.present().op.outcome()
    }
}
