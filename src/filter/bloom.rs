//! The textbook Bloom layout, sharded: a key's k cells lie anywhere in its shard.
//!
//! A cell is a counter that sticks at its highest value. With one bit that is a Bloom filter, and
//! with four a counting filter. Writers hold the shard's lock, so they need no atomic
//! read-modify-write. Readers take no lock: a present key's cells are never zero, at any moment.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use super::budget::MemoryBudget;
use super::kind::{Filter, Gauge, Layer};
use super::pages::Pages;
use super::shards::{Stripe, rehash, scale, stripes, visit_by_shard};
use crate::model::sizing::{Layout, bloom};
use crate::util::prefetch;

pub(super) type Bloom = BloomFilter<1>;
pub(super) type Counting = BloomFilter<4>;

/// Keys that a lookup probes together.
const GROUP: usize = 1024;

/// How many probes a lookup keeps on their way from memory. A steady stream of this many is up to
/// three times as fast as bursts.
const IN_FLIGHT: usize = 32;

/// Below this many keys, rounds have too little to overlap, and all cells are fetched at once.
const MIN_GROUP: usize = 16;

/// The bytes that a saved filter moves at a time.
const COPY_BYTES: usize = 64 << 10;

const CACHE_LINE: usize = 64;

pub(super) struct BloomFilter<const BITS: u64> {
    layout: Layout,
    grid: Grid<BITS>,
    bytes: Pages<AtomicU8>,
    stripes: Box<[Stripe<()>]>,
    keys: AtomicU64,
    /// Cells that are not zero.
    used: AtomicU64,
}

/// Where a key's cells are. It is copied into each loop, so that it stays in registers.
#[derive(Clone, Copy)]
struct Grid<const BITS: u64> {
    shards: u64,
    shard_cells: u64,
    k: u32,
}

/// Where one cell is.
#[derive(Clone, Copy, Default)]
struct CellPlace {
    /// The index of the cell's byte.
    byte: usize,
    /// How far up in that byte the cell is.
    shift: u32,
}

/// A key of a lookup whose cells have all been set so far.
#[derive(Clone, Copy)]
struct Candidate {
    /// The key's position in the lookup.
    index: usize,
    /// The hash that chose `place`. Rehashing it gives the next cell.
    probe: u64,
    place: CellPlace,
}

/// The sum of two bytes, cell by cell.
struct ByteSum {
    byte: u8,
    /// How many cells stopped being zero.
    newly_used: u32,
}

impl<const BITS: u64> Grid<BITS> {
    #[inline(always)]
    fn shard(self, hash: u64) -> usize {
        scale(hash, self.shards) as usize
    }

    #[inline(always)]
    fn place(self, hash: u64, probe: u64) -> CellPlace {
        let cell = self.shard(hash) as u64 * self.shard_cells + scale(probe, self.shard_cells);
        CellPlace {
            byte: (cell * BITS / 8) as usize,
            shift: (cell * BITS % 8) as u32,
        }
    }

    #[inline(always)]
    fn places(self, hash: u64) -> impl Iterator<Item = CellPlace> {
        let mut probe = hash;
        (0..self.k).map(move |_| {
            probe = rehash(probe);
            self.place(hash, probe)
        })
    }
}

impl<const BITS: u64> BloomFilter<BITS> {
    /// A cell's highest value, and so also the mask of its bits.
    const STUCK: u8 = (1 << BITS) - 1;

    pub fn new(layout: Layout, budget: &Arc<MemoryBudget>) -> Option<Self> {
        let shards = u64::from(layout.shards);
        Some(Self {
            layout,
            grid: Grid {
                shards,
                shard_cells: layout.cells() / shards,
                k: layout.k,
            },
            bytes: Pages::new(layout.bytes, budget)?,
            stripes: stripes(layout.shards),
            keys: AtomicU64::new(0),
            used: AtomicU64::new(0),
        })
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// How many more keys the filter is sized for. Past the capacity the fill decides, because a
    /// key that was inserted twice set no new cells the second time.
    pub fn spare_capacity(&self) -> u64 {
        let Layout { capacity, k, .. } = self.layout;
        let keys = self.keys.load(Relaxed);
        if keys < capacity {
            return capacity - keys;
        }
        let distinct_keys = bloom::keys_at_fill(self.layout.cells(), k, self.fill());
        capacity.saturating_sub(distinct_keys)
    }

    fn fill(&self) -> f64 {
        self.used.load(Relaxed) as f64 / self.layout.cells() as f64
    }

    #[inline(always)]
    fn is_set(bytes: &[AtomicU8], place: CellPlace) -> bool {
        (bytes[place.byte].load(Relaxed) >> place.shift) & Self::STUCK != 0
    }

    /// Prefetches every cell of every key, and then tests them.
    #[inline]
    fn contains_few(&self, hashes: &[u64], present: &mut [bool]) {
        for &hash in hashes {
            for place in self.grid.places(hash) {
                prefetch(&self.bytes, place.byte);
            }
        }
        for (&hash, present) in hashes.iter().zip(present) {
            let mut places = self.grid.places(hash);
            *present |= places.all(|place| Self::is_set(&self.bytes, place));
        }
    }

    /// Probes in rounds, one cell of each key per round, and drops a key at its first empty cell.
    /// The cache misses of a round overlap, and an absent key costs about two of them instead of k.
    fn contains_group(&self, hashes: &[u64], present: &mut [bool]) {
        let grid = self.grid;
        let bytes = &*self.bytes;
        let mut candidates = Vec::with_capacity(hashes.len());
        for (index, &hash) in hashes.iter().enumerate() {
            if !present[index] {
                candidates.push(Candidate {
                    index,
                    probe: hash,
                    place: CellPlace::default(),
                });
            }
        }

        for _ in 0..grid.k {
            // Each cell is prefetched `lead` steps before it is tested.
            let lead = IN_FLIGHT.min(candidates.len());
            let mut kept = 0;
            for at in 0..candidates.len() + lead {
                if let Some(coming) = candidates.get_mut(at) {
                    coming.probe = rehash(coming.probe);
                    coming.place = grid.place(hashes[coming.index], coming.probe);
                    prefetch(bytes, coming.place.byte);
                }
                if at >= lead {
                    // A branch on the cell would be unpredictable, so every candidate is copied,
                    // and the next one overwrites a candidate whose cell is empty.
                    let arrived = candidates[at - lead];
                    candidates[kept] = arrived;
                    kept += usize::from(Self::is_set(bytes, arrived.place));
                }
            }
            candidates.truncate(kept);
        }

        for candidate in candidates {
            present[candidate.index] = true;
        }
    }

    /// Gives each of the keys' cells the value that `change` makes of it, and keeps `used` in step.
    #[inline(always)]
    fn update(&self, hashes: &[u64], change: impl Fn(u8) -> u8) {
        let grid = self.grid;
        let bytes = &*self.bytes;
        let mut gained = 0i64;
        visit_by_shard(
            hashes,
            |hash| grid.shard(hash),
            |shard| self.stripes[shard].lock.write(),
            |hash| {
                for place in grid.places(hash) {
                    prefetch(bytes, place.byte);
                }
            },
            |_, _, hash| {
                let mut gained_here = 0;
                for CellPlace { byte: index, shift } in grid.places(hash) {
                    let byte = bytes[index].load(Relaxed);
                    let old = (byte >> shift) & Self::STUCK;
                    let new = change(old);
                    bytes[index].store(byte ^ ((old ^ new) << shift), Relaxed);
                    // This is +1, 0 or -1, with no unpredictable branch.
                    gained_here += i64::from(new != 0) - i64::from(old != 0);
                }
                gained += gained_here;
            },
        );
        // The addition wraps, so a negative gain subtracts.
        self.used.fetch_add(gained.cast_unsigned(), Relaxed);
    }

    fn add_bytes(ours: u8, theirs: u8) -> ByteSum {
        if BITS == 1 {
            return ByteSum {
                byte: ours | theirs,
                newly_used: (theirs & !ours).count_ones(),
            };
        }
        let mut sum = ByteSum {
            byte: 0,
            newly_used: 0,
        };
        for shift in [0, 4] {
            let our_cell = (ours >> shift) & Self::STUCK;
            let their_cell = (theirs >> shift) & Self::STUCK;
            sum.byte |= (our_cell + their_cell).min(Self::STUCK) << shift;
            if our_cell == 0 && their_cell != 0 {
                sum.newly_used += 1;
            }
        }
        sum
    }

    /// Adds saved bytes to a piece of one shard, whose lock the caller holds.
    fn add_saved(&self, piece: &[AtomicU8], saved: &[u8]) {
        let mut newly_used = 0;
        for (our_line, saved_line) in piece.chunks(CACHE_LINE).zip(saved.chunks(CACHE_LINE)) {
            // Skipping zeros leaves a sparse filter's pages untouched.
            if saved_line.iter().all(|&byte| byte == 0) {
                continue;
            }
            for (ours, &theirs) in our_line.iter().zip(saved_line) {
                let sum = Self::add_bytes(ours.load(Relaxed), theirs);
                ours.store(sum.byte, Relaxed);
                newly_used += sum.newly_used;
            }
        }
        self.used.fetch_add(newly_used.into(), Relaxed);
    }

    fn count_keys(&self, more: u64) {
        let keys = self.keys.fetch_add(more, Relaxed).saturating_add(more);
        let writes = keys.saturating_mul(self.layout.k.into());
        self.bytes.expect_writes(writes);
    }
}

impl<const BITS: u64> Filter for BloomFilter<BITS> {
    fn contains(&self, hashes: &[u64], present: &mut [bool]) {
        debug_assert_eq!(hashes.len(), present.len(), "every key gets an answer");
        if hashes.len() < MIN_GROUP {
            self.contains_few(hashes, present);
            return;
        }
        for (hashes, present) in hashes.chunks(GROUP).zip(present.chunks_mut(GROUP)) {
            self.contains_group(hashes, present);
        }
    }

    fn insert(&self, hashes: &[u64]) {
        self.count_keys(hashes.len() as u64);
        self.update(hashes, |cell| (cell + 1).min(Self::STUCK));
    }

    /// A stuck counter has lost count, so it stays; a Bloom filter's set bits are all stuck.
    ///
    /// The cells and the count of keys stop at zero, because they may come from a saved filter that
    /// does not match the store.
    fn remove(&self, hashes: &[u64]) {
        self.update(hashes, |cell| {
            if cell == 0 || cell == Self::STUCK {
                cell
            } else {
                cell - 1
            }
        });
        let fewer = |keys: u64| keys.saturating_sub(hashes.len() as u64);
        self.keys.update(Relaxed, Relaxed, fewer);
    }

    fn gauge(&self) -> Gauge {
        // Batches add their gains after they unlock, so the sum can be briefly out of range.
        let fill_ratio = self.fill().min(1.0);
        Gauge {
            keys: self.keys.load(Relaxed),
            fill_ratio,
            estimated_fpr: fill_ratio.powi(self.layout.k as i32),
            ..Gauge::empty(self.layout)
        }
    }

    fn save(&self, _: &[Layer], to: &mut dyn Write) -> io::Result<()> {
        for piece in self.bytes.chunks(COPY_BYTES) {
            let copy: Vec<u8> = piece.iter().map(|byte| byte.load(Relaxed)).collect();
            to.write_all(&copy)?;
        }
        Ok(())
    }

    fn merge(&self, layers: &[Layer], from: &mut dyn Read) -> io::Result<()> {
        self.count_keys(layers[0].keys);
        let shards = self.bytes.chunks(self.bytes.len() / self.stripes.len());
        let mut buffer = vec![0; COPY_BYTES];
        for (shard, stripe) in shards.zip(&self.stripes) {
            for piece in shard.chunks(COPY_BYTES) {
                let saved = &mut buffer[..piece.len()];
                from.read_exact(saved)?;
                let _guard = stripe.lock.write();
                self.add_saved(piece, saved);
            }
        }
        Ok(())
    }
}
