//! One log's commits in memory: records appended to an arena, and a hash index over them.
//!
//! One thread appends while any number read, with no lock between them. A record never changes, and
//! links to the one that it supersedes, so a length of the arena is all that a reader needs to see
//! one *instant*.

mod scan;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use memmap2::MmapRaw;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Result;
use crate::lsm::encoding::write_batch::{Op, OpKind, WriteBatch};
use crate::util::{prefetch, zeroed};

/// A record is a link and then an operation. The link holds `previous` (`u32`) and `is_fresh` (one
/// byte) of [`ArenaRecord`].
const LINK_BYTES: usize = 5;

/// Keys are grouped by their first byte, which is their *space*.
const SPACES: usize = 256;

/// No record starts at zero, so that offset can mean none.
const FIRST_OFFSET: usize = 8;
const NO_RECORD: usize = 0;

/// The index has at least one slot for this many bytes of the arena.
const ARENA_BYTES_PER_SLOT: usize = 64;

/// How many operations ahead of the present one `apply` prefetches a slot.
const APPLY_AHEAD: usize = 8;
const CACHE_LINE: usize = 64;

pub struct Memtable {
    arena: MmapRaw,
    /// Where the records end. This advances once a record is whole, before the index points to it.
    written: AtomicUsize,
    /// Where the last whole batch ends.
    committed: AtomicUsize,
    /// The index, with open addressing and at most three quarters full. A slot holds the high half
    /// of a key's hash above the offset of the key's newest record, or zero if it is free.
    slots: MmapRaw,
    seed: u64,
    /// This lock also makes its holder the only writer of the arena and the index.
    tally: Mutex<Tally>,
    /// For each space, the records that scans have sorted so far: several lists, oldest first.
    sorted: Vec<Mutex<Vec<Arc<[u32]>>>>,
    /// The first commit, which names the log.
    pub first_commit: u64,
}

/// What has been applied so far.
#[derive(Clone, Default)]
struct Tally {
    commits: u64,
    records: usize,
    deletes: usize,
    /// Puts that may hide an entry of a table.
    overwrites: usize,
    /// The records' offsets for each space, so that a scan passes over the other spaces.
    by_space: Vec<Vec<u32>>,
}

#[derive(Clone, Copy)]
struct ArenaRecord<'a> {
    /// The offset of the record that this one supersedes, or `NO_RECORD`.
    previous: usize,
    /// Whether the key is known to be absent from everything older than this memtable.
    is_fresh: bool,
    op: Op<'a>,
}

/// Where a search of the index ended.
struct Probe {
    /// The key's slot, or the free one that the key would take.
    slot: usize,
    /// The offset of the key's newest record.
    newest: Option<usize>,
}

impl Memtable {
    /// An empty memtable for `capacity` bytes of records, or more if `batches` need more.
    pub fn new(
        first_commit: u64,
        capacity: usize,
        batches: &[WriteBatch],
        seed: u64,
    ) -> Result<Self> {
        let bytes: usize = batches.iter().map(arena_bytes).sum();
        let ops: usize = batches.iter().map(WriteBatch::op_count).sum();
        // `fits` lets three quarters of the slots be used, and rounds down.
        let slots_for_batches = ops * 4 / 3 + 4;
        let slots = slots_for_batches
            .max(capacity / ARENA_BYTES_PER_SLOT)
            .next_power_of_two();
        Ok(Self {
            arena: zeroed(capacity.max(FIRST_OFFSET + bytes))?.into(),
            written: FIRST_OFFSET.into(),
            committed: FIRST_OFFSET.into(),
            slots: zeroed(slots * size_of::<AtomicU64>())?.into(),
            seed,
            tally: Mutex::new(Tally {
                by_space: vec![Vec::new(); SPACES],
                ..Tally::default()
            }),
            sorted: (0..SPACES).map(|_| Mutex::default()).collect(),
            first_commit,
        })
    }

    /// Takes over an old memtable's arena if it has the same size. That spares the system the work
    /// of zeroing new pages.
    pub fn reuse(&mut self, old: Self) {
        if self.is_empty() && self.arena.len() == old.arena.len() {
            self.arena = old.arena;
        }
    }

    pub fn capacity(&self) -> usize {
        self.arena.len()
    }

    /// Whether the arena and the index can both take `batch`.
    pub fn has_capacity_for(&self, batch: &WriteBatch) -> bool {
        self.fits(&self.tally.lock(), batch)
    }

    fn fits(&self, tally: &Tally, batch: &WriteBatch) -> bool {
        let end = self.written.load(Ordering::Relaxed) + arena_bytes(batch);
        end <= self.arena.len().min(u32::MAX as usize)
            && tally.records + batch.op_count() <= self.slots().len() / 4 * 3
    }

    /// Appends the next commit's operations. Readers see all of them or none.
    ///
    /// # Panics
    /// Unless the batch fits.
    pub fn apply(&self, batch: &WriteBatch) {
        let mut tally = self.tally.lock();
        assert!(
            self.fits(&tally, batch),
            "a batch fits the memtable that it is applied to"
        );

        let hashes: Vec<u64> = batch.ops().map(|op| self.hash(op.key)).collect();
        let mut encoded = batch.as_bytes();
        for (nth, op) in batch.ops().enumerate() {
            if let Some(&later) = hashes.get(nth + APPLY_AHEAD) {
                self.prefetch(later);
            }
            let hash = hashes[nth];
            let Probe { slot, newest } = self.probe(op.key, hash);
            let is_fresh = match newest {
                Some(offset) => self.record(offset).is_fresh,
                None => op.kind == OpKind::Insert,
            };

            let (op_bytes, rest) = encoded.split_at(op.encoded_len());
            encoded = rest;
            let offset = self.written.load(Ordering::Relaxed);
            // SAFETY: `fits` showed that all of the batch's records end inside the arena, which is
            // writable. Nothing else refers to these bytes: no reader looks past `written`, and
            // holding `tally` makes this the only thread that writes.
            let record = unsafe {
                std::slice::from_raw_parts_mut(
                    self.arena.as_mut_ptr().add(offset),
                    LINK_BYTES + op_bytes.len(),
                )
            };
            let [p0, p1, p2, p3] = (newest.unwrap_or(NO_RECORD) as u32).to_ne_bytes();
            record[..LINK_BYTES].copy_from_slice(&[p0, p1, p2, p3, is_fresh.into()]);
            record[LINK_BYTES..].copy_from_slice(op_bytes);

            self.written.store(offset + record.len(), Ordering::Release);
            self.slots()[slot].store(high_half(hash) | offset as u64, Ordering::Release);

            tally.by_space[usize::from(op.key[0])].push(offset as u32);
            match op.kind {
                OpKind::Delete => tally.deletes += 1,
                OpKind::Put if newest.is_none() => tally.overwrites += 1,
                OpKind::Put | OpKind::Insert => {}
            }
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

    /// Whether the memtable makes a notable amount of older data dead. Every commit overwrites a
    /// few totals, so a few overwrites do not count.
    pub fn frees_data(&self) -> bool {
        let tally = self.tally.lock();
        let routine_overwrites = 64 + tally.records / 64;
        tally.deletes > 0 || tally.overwrites > routine_overwrites
    }

    /// Prefetches a key's slot.
    #[inline]
    pub fn prefetch(&self, hash: u64) {
        prefetch(self.slots(), self.home(hash));
    }

    /// Prefetches a key's record. This reads the slot, so call it some time after `prefetch`.
    #[inline]
    pub fn prefetch_record(&self, hash: u64) {
        let bits = self.slots()[self.home(hash)].load(Ordering::Relaxed);
        if high_half(bits) == high_half(hash) {
            let offset = bits as u32 as usize;
            prefetch(self.records(), offset);
            prefetch(self.records(), offset + CACHE_LINE);
        }
    }

    /// The key's value at an instant: `None` without a record, and `Some(None)` if it is deleted.
    #[inline]
    pub fn get(&self, key: &[u8], hash: u64, instant: usize) -> Option<Option<&[u8]>> {
        let mut offset = self.probe(key, hash).newest?;
        while offset >= instant {
            offset = self.record(offset).previous;
        }
        if offset == NO_RECORD {
            return None;
        }
        Some(self.record(offset).op.outcome())
    }

    #[inline]
    fn probe(&self, key: &[u8], hash: u64) -> Probe {
        let slots = self.slots();
        let mut slot = self.home(hash);
        // The index is never full, so this ends.
        loop {
            let bits = slots[slot].load(Ordering::Acquire);
            if bits == 0 {
                return Probe { slot, newest: None };
            }
            let offset = bits as u32;
            if high_half(bits) == high_half(hash) && self.key(offset) == key {
                let newest = Some(offset as usize);
                return Probe { slot, newest };
            }
            slot = (slot + 1) & (slots.len() - 1);
        }
    }

    #[inline]
    pub fn hash(&self, key: &[u8]) -> u64 {
        xxh3_64_with_seed(key, self.seed)
    }

    /// The slot at which the search for a key starts.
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
        unsafe {
            std::slice::from_raw_parts(
                self.slots.as_mut_ptr().cast(),
                self.slots.len() / size_of::<AtomicU64>(),
            )
        }
    }
}

#[inline]
fn high_half(bits: u64) -> u64 {
    bits & !u64::from(u32::MAX)
}

fn arena_bytes(batch: &WriteBatch) -> usize {
    batch.as_bytes().len() + LINK_BYTES * batch.op_count()
}
