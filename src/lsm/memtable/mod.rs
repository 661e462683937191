//! One log's commits in memory: records appended to an arena, and a hash index over them.
//!
//! One thread appends while any number read, with no lock between them. A record never changes, and
//! links to the one that it supersedes, so a length is all that a reader needs to see one instant.

mod scan;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use memmap2::MmapRaw;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Op, OpKind, WriteBatch};
use crate::Result;
use crate::util::{prefetch, zeroed};

/// Before each operation: the offset of the record that it supersedes (`u32`, zero for none), and
/// whether the key is known to be absent from everything older than this table.
const LINK_BYTES: usize = 5;

/// Keys are grouped by their first byte.
const SPACES: usize = 256;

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
    tally: Mutex<Tally>,
    /// For each space, the records that scans have sorted so far: in runs, oldest first.
    sorted: Vec<Mutex<Vec<Arc<[u32]>>>>,
    /// The first commit, which names the log.
    pub first_commit: u64,
}

#[derive(Clone, Default)]
struct Tally {
    commits: u64,
    records: usize,
    deletes: usize,
    /// Puts that may hide an entry of a table.
    overwrites: usize,
    /// The records' offsets by their key's first byte, so that a scan passes over other spaces.
    by_space: Vec<Vec<u32>>,
}

#[derive(Clone, Copy)]
struct ArenaRecord<'a> {
    previous: usize,
    is_fresh: bool,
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
            tally: Mutex::new(Tally {
                by_space: vec![Vec::new(); SPACES],
                ..Tally::default()
            }),
            sorted: (0..SPACES).map(|_| Mutex::default()).collect(),
            first_commit,
        })
    }

    /// Takes over an old memtable's arena if it is as large, since new pages must be zeroed.
    pub fn reuse(&mut self, old: Self) {
        if self.is_empty() && self.arena.len() == old.arena.len() {
            self.arena = old.arena;
        }
    }

    pub fn capacity(&self) -> usize {
        self.arena.len()
    }

    pub fn has_room(&self, batch: &WriteBatch) -> bool {
        self.fits(&self.tally.lock(), batch)
    }

    fn fits(&self, tally: &Tally, batch: &WriteBatch) -> bool {
        let end = self.written.load(Ordering::Relaxed) + arena_bytes(batch);
        end <= self.arena.len().min(u32::MAX as usize)
            && tally.records + batch.op_count() <= self.slots().len() / 4 * 3
    }

    /// # Panics
    /// Unless it has room.
    pub fn apply(&self, batch: &WriteBatch) {
        let mut tally = self.tally.lock();
        assert!(
            self.fits(&tally, batch),
            "a batch was applied without room for it"
        );
        let hashes: Vec<u64> = batch.ops().map(|op| self.hash(op.key)).collect();
        let mut encoded = batch.as_bytes();
        for (at, op) in batch.ops().enumerate() {
            hashes.get(at + 8).inspect(|&&later| self.prefetch(later));
            let (slot, previous) = self.find(op.key, hashes[at]);
            let is_fresh = previous.map_or(op.kind == OpKind::Insert, |offset| {
                self.record(offset).is_fresh
            });
            let [a, b, c, d] = (previous.unwrap_or(0) as u32).to_ne_bytes();
            let offset = self.written.load(Ordering::Relaxed);
            let (bytes, rest) = encoded.split_at(op.encoded_len());
            // SAFETY: `fits` showed that the batch ends inside the arena. Nobody reads past
            // `written`, and holding `tally` makes this the only thread that writes.
            let free = unsafe {
                std::slice::from_raw_parts_mut(
                    self.arena.as_mut_ptr().add(offset),
                    LINK_BYTES + bytes.len(),
                )
            };
            free[..LINK_BYTES].copy_from_slice(&[a, b, c, d, is_fresh.into()]);
            free[LINK_BYTES..].copy_from_slice(bytes);
            self.written.store(offset + free.len(), Ordering::Release);
            self.slots()[slot].store(hashes[at] >> 32 << 32 | offset as u64, Ordering::Release);
            tally.by_space[usize::from(op.key[0])].push(offset as u32);
            tally.deletes += usize::from(op.kind == OpKind::Delete);
            tally.overwrites += usize::from(op.kind == OpKind::Put && previous.is_none());
            encoded = rest;
        }
        tally.records += batch.op_count();
        tally.commits += 1;
        self.committed
            .store(self.written.load(Ordering::Relaxed), Ordering::Release);
    }

    /// The present instant, as `get` and `scan` take it: where the last whole batch ends.
    pub fn committed(&self) -> usize {
        self.committed.load(Ordering::Acquire)
    }

    pub fn next_commit(&self) -> u64 {
        self.first_commit + self.tally.lock().commits
    }

    pub fn is_empty(&self) -> bool {
        self.next_commit() == self.first_commit
    }

    /// Whether it makes a notable amount of data dead. Every commit overwrites a few totals.
    pub fn frees_data(&self) -> bool {
        let tally = self.tally.lock();
        tally.deletes > 0 || tally.overwrites > 64 + tally.records / 64
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        prefetch(self.slots(), self.home(hash));
    }

    /// For when the key's slot has arrived.
    #[inline]
    pub fn prefetch_record(&self, hash: u64) {
        let bits = self.slots()[self.home(hash)].load(Ordering::Relaxed);
        if bits >> 32 == hash >> 32 {
            (0..2).for_each(|line| prefetch(self.records(), bits as u32 as usize + 64 * line));
        }
    }

    /// `Some(None)` if the key was deleted here.
    #[inline]
    pub fn get(&self, key: &[u8], hash: u64, instant: usize) -> Option<Option<&[u8]>> {
        let mut offset = self.find(key, hash).1?;
        while offset >= instant {
            offset = self.record(offset).previous;
        }
        (offset > 0).then(|| self.record(offset).op.outcome())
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
        Op::decode_key(&self.records()[offset as usize + LINK_BYTES..])
    }

    #[inline]
    fn record(&self, offset: usize) -> ArenaRecord<'_> {
        let (link, op) = self.records()[offset..].split_at(LINK_BYTES);
        ArenaRecord {
            previous: bytemuck::pod_read_unaligned::<u32>(&link[..4]) as usize,
            is_fresh: link[4] != 0,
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
}

fn arena_bytes(batch: &WriteBatch) -> usize {
    batch.as_bytes().len() + LINK_BYTES * batch.op_count()
}
