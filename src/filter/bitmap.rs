//! A Roaring bitmap of an integer set's numbers, which it recovers from their hashes. It has no
//! false positives, but its memory depends on how the numbers are spread.
//!
//! Each chunk of 65,536 numbers is a bitmap of its own in a hash table, so that its memory can be
//! charged as it changes, and sparse numbers never shift a long sorted list of chunks.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use hashbrown::HashTable;
use roaring::RoaringBitmap;

use super::budget::{MemoryBudget, Reservation};
use super::kind::{Filter, Gauge, Layer, read_word};
use super::shards::{Stripe, rehash, scale, stripes, visit_by_shard};
use crate::model::integer::{mix, unmix};
use crate::model::sizing::bitmap::{CHUNK_BITS, chunk_bytes};
use crate::model::sizing::{Layout, MAX_SHARDS};

/// Ends a saved filter's chunks, where the next chunk's id would be.
const END: u64 = u64::MAX;

/// More than any one chunk takes in Roaring's portable format.
const MAX_SAVED_CHUNK: u64 = 16 << 10;

/// The memory of an empty bitmap's locks and tables. It counts against the budget, as there may be
/// thousands of sets.
pub(super) const EMPTY_BITMAP_BYTES: u64 =
    MAX_SHARDS as u64 * size_of::<Stripe<ChunkTable>>() as u64;

struct Chunk {
    /// The numbers' high 48 bits.
    id: u64,
    numbers: RoaringBitmap,
    /// The chunk's memory at its fullest, as removals do not shrink it.
    bytes: u64,
}

type ChunkTable = HashTable<Chunk>;

pub(super) struct Bitmap {
    layout: Layout,
    seed: u64,
    limit: u64,
    stripes: Box<[Stripe<ChunkTable>]>,
    reservation: Reservation,
    keys: AtomicU64,
    /// The sum of the chunks' `bytes`. It passes the reservation only on overflow.
    bytes: AtomicU64,
    overflowed: AtomicBool,
}

impl Bitmap {
    pub fn new(layout: Layout, seed: u64, limit: u64, budget: &Arc<MemoryBudget>) -> Option<Self> {
        Some(Self {
            layout,
            seed,
            limit,
            stripes: stripes(layout.shards),
            reservation: Reservation::new(budget, EMPTY_BITMAP_BYTES)?,
            keys: AtomicU64::new(0),
            bytes: AtomicU64::new(0),
            overflowed: AtomicBool::new(false),
        })
    }

    fn chunk_hash(&self, id: u64) -> u64 {
        mix(id, self.seed)
    }

    /// A chunk's shard. Its hash is rehashed for this, because a shard's table tells its entries
    /// apart by the hash's high bits.
    fn shard(&self, id: u64) -> usize {
        scale(rehash(self.chunk_hash(id)), self.layout.shards.into()) as usize
    }

    /// Calls `visit` with each key's locked shard, its index, its chunk's id and its low bits.
    fn visit<'a, Guard>(
        &'a self,
        hashes: &[u64],
        lock: impl Fn(&'a Stripe<ChunkTable>) -> Guard,
        mut visit: impl FnMut(&mut Guard, usize, u64, u32),
    ) {
        let numbers: Vec<u64> = hashes.iter().map(|&h| unmix(h, self.seed)).collect();
        visit_by_shard(
            &numbers,
            |number| self.shard(number >> CHUNK_BITS),
            |shard| lock(&self.stripes[shard]),
            |_| (),
            |guard, index, number| {
                visit(guard, index, number >> CHUNK_BITS, (number as u16).into())
            },
        );
    }

    /// Lets `add` put numbers into a chunk, charges for the growth, and returns how many were new.
    fn add(&self, chunks: &mut ChunkTable, id: u64, add: impl FnOnce(&mut RoaringBitmap)) -> u64 {
        if self.has_overflowed() {
            return 0;
        }
        let entry = chunks.entry(
            self.chunk_hash(id),
            |c| c.id == id,
            |c| self.chunk_hash(c.id),
        );
        let empty = || Chunk {
            id,
            numbers: RoaringBitmap::new(),
            bytes: 0,
        };
        let chunk = entry.or_insert_with(empty).into_mut();
        let before = chunk.numbers.len();
        add(&mut chunk.numbers);
        let after = chunk.numbers.len();

        // A chunk that has lost numbers may need less than it has been charged.
        let growth = chunk_bytes(after).saturating_sub(chunk.bytes);
        if growth > 0 {
            chunk.bytes += growth;
            let bytes = self.bytes.fetch_add(growth, Relaxed) + growth;
            if bytes > self.limit || !self.reservation.grow(growth) {
                self.overflowed.store(true, Relaxed);
            }
        }
        after - before
    }

    /// Removes a number from a chunk, frees the chunk if that empties it, and returns whether the
    /// number was there.
    fn remove_number(&self, chunks: &mut ChunkTable, id: u64, low: u32) -> bool {
        let Ok(mut entry) = chunks.find_entry(self.chunk_hash(id), |chunk| chunk.id == id) else {
            return false;
        };
        let was_present = entry.get_mut().numbers.remove(low);
        if entry.get().numbers.is_empty() {
            let (Chunk { bytes, .. }, _) = entry.remove();
            let bytes_before = self.bytes.fetch_sub(bytes, Relaxed);
            debug_assert!(
                bytes_before >= bytes,
                "every chunk's memory has been counted"
            );
            self.reservation.shrink(bytes);
            if chunks.len() < chunks.capacity() / 4 {
                chunks.shrink_to_fit(|chunk| self.chunk_hash(chunk.id));
            }
        }
        was_present
    }
}

impl Filter for Bitmap {
    fn contains(&self, hashes: &[u64], present: &mut [bool]) {
        self.visit(
            hashes,
            |stripe| stripe.lock.read(),
            |chunks, index, id, low| {
                let chunk = chunks.find(self.chunk_hash(id), |chunk| chunk.id == id);
                present[index] |= chunk.is_some_and(|chunk| chunk.numbers.contains(low));
            },
        );
    }

    fn insert(&self, hashes: &[u64]) {
        let mut added = 0;
        self.visit(
            hashes,
            |stripe| stripe.lock.write(),
            |chunks, _, id, low| {
                added += self.add(chunks, id, |numbers| {
                    numbers.insert(low);
                });
            },
        );
        self.keys.fetch_add(added, Relaxed);
    }

    fn remove(&self, hashes: &[u64]) {
        let mut removed = 0;
        self.visit(
            hashes,
            |stripe| stripe.lock.write(),
            |chunks, _, id, low| {
                if self.remove_number(chunks, id, low) {
                    removed += 1;
                }
            },
        );
        self.keys.fetch_sub(removed, Relaxed);
    }

    fn has_overflowed(&self) -> bool {
        self.overflowed.load(Relaxed)
    }

    fn gauge(&self) -> Gauge {
        let bytes = self.bytes.load(Relaxed);
        Gauge {
            keys: self.keys.load(Relaxed),
            fill_ratio: (bytes as f64 / self.limit as f64).min(1.0),
            ..Gauge::empty(Layout {
                bytes,
                ..self.layout
            })
        }
    }

    fn layers(&self) -> Vec<Layer> {
        vec![Layer {
            layout: self.layout,
            keys: self.keys.load(Relaxed),
        }]
    }

    fn save(&self, _: &[Layer], to: &mut dyn Write) -> io::Result<()> {
        for stripe in &self.stripes {
            let mut copy = Vec::new();
            for chunk in stripe.lock.read().iter() {
                copy.extend(chunk.id.to_le_bytes());
                chunk.numbers.serialize_into(&mut copy)?;
            }
            to.write_all(&copy)?;
        }
        to.write_all(&END.to_le_bytes())
    }

    fn merge(&self, _: &[Layer], from: &mut dyn Read) -> io::Result<()> {
        loop {
            let id = read_word(from)?;
            if id == END {
                return Ok(());
            }
            let saved = RoaringBitmap::deserialize_from(from.take(MAX_SAVED_CHUNK))?;
            let id_fits = id >> (u64::BITS - CHUNK_BITS) == 0;
            let numbers_fit = saved.max().is_some_and(|max| max >> CHUNK_BITS == 0);
            if !id_fits || !numbers_fit {
                return Err(io::Error::other("a chunk is out of range"));
            }

            let mut chunks = self.stripes[self.shard(id)].lock.write();
            let added = self.add(&mut chunks, id, |numbers| *numbers |= saved);
            self.keys.fetch_add(added, Relaxed);
        }
    }
}
