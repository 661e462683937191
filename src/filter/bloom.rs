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

/// A byte's index, and how far up in it the cell is.
type CellPlace = (usize, u32);

/// A key of a lookup whose cells have all been set so far.
#[derive(Clone, Copy)]
struct Probe {
    index: usize,
    probe: u64,
    place: CellPlace,
}

impl<const BITS: u64> Grid<BITS> {
    #[inline(always)]
    fn shard(self, hash: u64) -> usize {
        scale(hash, self.shards) as usize
    }

    #[inline(always)]
    fn place(self, hash: u64, probe: u64) -> CellPlace {
        let cell = self.shard(hash) as u64 * self.shard_cells + scale(probe, self.shard_cells);
        ((cell * BITS / 8) as usize, (cell * BITS % 8) as u32)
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

    /// How many more keys it is sized for. Past the capacity the fill decides, because a key that
    /// was inserted twice took no room the second time.
    pub fn spare_capacity(&self) -> u64 {
        let Layout { capacity, k, .. } = self.layout;
        match self.keys.load(Relaxed) {
            keys if keys < capacity => capacity - keys,
            _ => capacity.saturating_sub(bloom::keys_at_fill(self.layout.cells(), k, self.fill())),
        }
    }

    fn fill(&self) -> f64 {
        self.used.load(Relaxed) as f64 / self.layout.cells() as f64
    }

    #[inline(always)]
    fn is_set(bytes: &[AtomicU8], (index, shift): CellPlace) -> bool {
        (bytes[index].load(Relaxed) >> shift) & Self::STUCK != 0
    }

    /// Probes in rounds, one cell of each key per round, and drops a key at its first empty cell.
    /// The cache misses of a round overlap, and an absent key costs about two of them instead of k.
    fn contains_group(&self, hashes: &[u64], present: &mut [bool]) {
        let (grid, bytes) = (self.grid, &*self.bytes);
        let mut candidates = Vec::with_capacity(hashes.len());
        let unknown = hashes.iter().enumerate().filter(|key| !present[key.0]);
        candidates.extend(unknown.map(|(index, &probe)| Probe {
            probe,
            index,
            place: (0, 0),
        }));
        for _ in 0..grid.k {
            let (lead, mut kept) = (IN_FLIGHT.min(candidates.len()), 0);
            for at in 0..candidates.len() + lead {
                if let Some(coming) = candidates.get_mut(at) {
                    coming.probe = rehash(coming.probe);
                    coming.place = grid.place(hashes[coming.index], coming.probe);
                    prefetch(bytes, coming.place.0);
                }
                if at >= lead {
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
        let (grid, bytes) = (self.grid, &*self.bytes);
        let mut gained = 0i64;
        visit_by_shard(
            hashes,
            |hash| grid.shard(hash),
            |shard| self.stripes[shard].lock.write(),
            |hash| grid.places(hash).for_each(|at| prefetch(bytes, at.0)),
            |_, _, hash| {
                let mut gained_here = 0;
                for (index, shift) in grid.places(hash) {
                    let byte = bytes[index].load(Relaxed);
                    let old = (byte >> shift) & Self::STUCK;
                    let new = change(old);
                    bytes[index].store(byte ^ ((old ^ new) << shift), Relaxed);
                    gained_here += i64::from(new != 0) - i64::from(old != 0);
                }
                gained += gained_here;
            },
        );
        self.used.fetch_add(gained.cast_unsigned(), Relaxed);
    }

    /// Adds two bytes cell by cell; also returns how many cells of `ours` stop being zero.
    fn add_bytes(ours: u8, theirs: u8) -> (u8, u32) {
        if BITS == 1 {
            return (ours | theirs, (theirs & !ours).count_ones());
        }
        [0, 4].into_iter().fold((0, 0), |(sum, gained), shift| {
            let [a, b] = [ours, theirs].map(|byte| (byte >> shift) & Self::STUCK);
            let cell = (a + b).min(Self::STUCK);
            (sum | (cell << shift), gained + u32::from(a == 0 && b != 0))
        })
    }

    fn count_keys(&self, more: u64) {
        let keys = self.keys.fetch_add(more, Relaxed).saturating_add(more);
        (self.bytes).expect_writes(keys.saturating_mul(self.layout.k.into()));
    }
}

impl<const BITS: u64> Filter for BloomFilter<BITS> {
    fn contains(&self, hashes: &[u64], present: &mut [bool]) {
        if hashes.len() < MIN_GROUP {
            let places = hashes.iter().flat_map(|&hash| self.grid.places(hash));
            places.for_each(|at| prefetch(&self.bytes, at.0));
            for (&hash, present) in hashes.iter().zip(present) {
                *present |= (self.grid.places(hash)).all(|at| Self::is_set(&self.bytes, at));
            }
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
    fn remove(&self, hashes: &[u64]) {
        self.update(hashes, |cell| {
            cell - u8::from(cell != 0 && cell != Self::STUCK)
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
        self.bytes.chunks(COPY_BYTES).try_for_each(|piece| {
            let copy: Vec<u8> = piece.iter().map(|byte| byte.load(Relaxed)).collect();
            to.write_all(&copy)
        })
    }

    fn merge(&self, layers: &[Layer], from: &mut dyn Read) -> io::Result<()> {
        self.count_keys(layers[0].keys);
        let shards = self.bytes.chunks(self.bytes.len() / self.stripes.len());
        let mut buffer = vec![0; COPY_BYTES];
        for (shard, stripe) in shards.zip(&self.stripes) {
            for piece in shard.chunks(COPY_BYTES) {
                from.read_exact(&mut buffer[..piece.len()])?;
                let _guard = stripe.lock.write();
                let mut gained = 0;
                // Skipping zeros leaves a sparse filter's pages untouched.
                let lines = piece.chunks(64).zip(buffer.chunks(64));
                for (ours, theirs) in lines.filter(|line| line.1.iter().any(|&byte| byte != 0)) {
                    for (ours, &theirs) in ours.iter().zip(theirs) {
                        let (sum, cells) = Self::add_bytes(ours.load(Relaxed), theirs);
                        ours.store(sum, Relaxed);
                        gained += cells;
                    }
                }
                self.used.fetch_add(gained.into(), Relaxed);
            }
        }
        Ok(())
    }
}
