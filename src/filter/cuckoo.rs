//! A cuckoo filter: a key is a short fingerprint in one of two buckets of its shard.
//!
//! Fingerprints are packed end to end, and zero marks a free slot. An insert may move others, so
//! readers hold the shard's lock too.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::budget::MemoryBudget;
use super::kind::{Filter, Gauge, Layer};
use super::pages::Pages;
use super::shards::{Stripe, rehash, scale, stripes, visit_by_shard};
use crate::model::integer::mix;
use crate::model::sizing::Layout;
use crate::model::sizing::cuckoo::{self, BUCKET_SLOTS};
use crate::util::prefetch;

/// How many fingerprints an insert moves before it gives up.
const MAX_MOVES: u32 = 1000;

const FREE: u64 = 0;

pub(super) struct Cuckoo {
    layout: Layout,
    shard_words: usize,
    shard_buckets: u64,
    words: Pages<AtomicU64>,
    stripes: Box<[Stripe<()>]>,
    keys: AtomicU64,
    overflowed: AtomicBool,
}

/// One shard's slots. Its user holds the shard's lock, except to prefetch.
#[derive(Clone, Copy)]
struct Shard<'a> {
    words: &'a [AtomicU64],
    buckets: u64,
    bits: u64,
}

impl Shard<'_> {
    #[inline]
    fn mask(self) -> u64 {
        (1 << self.bits) - 1
    }

    /// A key's first bucket and its fingerprint.
    #[inline]
    fn locate(self, hash: u64) -> (u64, u64) {
        let first = rehash(hash);
        let fingerprint = 1 + scale(rehash(first), self.mask());
        (scale(first, self.buckets), fingerprint)
    }

    /// The other bucket of a fingerprint. The two add up to the fingerprint's hash, so that each
    /// gives the other with any number of buckets.
    #[inline]
    fn partner(self, bucket: u64, fingerprint: u64) -> u64 {
        let sum = scale(mix(fingerprint, 0), self.buckets);
        sum + if sum < bucket { self.buckets } else { 0 } - bucket
    }

    /// The two words that a slot may span, the first one's index, and the slot's shift.
    #[inline]
    fn window(self, slot: u64) -> (u128, usize, u64) {
        let (index, shift) = ((slot * self.bits / 64) as usize, slot * self.bits % 64);
        let high = self.words.get(index + 1).map_or(0, |w| w.load(Relaxed));
        let low = self.words[index].load(Relaxed);
        ((u128::from(high) << 64) | u128::from(low), index, shift)
    }

    #[inline]
    fn get(self, slot: u64) -> u64 {
        let (window, _, shift) = self.window(slot);
        (window >> shift) as u64 & self.mask()
    }

    /// Returns what the slot held.
    #[inline]
    fn swap(self, slot: u64, fingerprint: u64) -> u64 {
        let (window, index, shift) = self.window(slot);
        let old = (window >> shift) as u64 & self.mask();
        let window = window ^ (u128::from(old ^ fingerprint) << shift);
        self.words[index].store(window as u64, Relaxed);
        if shift + self.bits > 64 {
            self.words[index + 1].store((window >> 64) as u64, Relaxed);
        }
        old
    }

    #[inline]
    fn find_in(self, bucket: u64, wanted: u64) -> Option<u64> {
        (bucket * BUCKET_SLOTS..(bucket + 1) * BUCKET_SLOTS).find(|&slot| self.get(slot) == wanted)
    }

    /// A slot that holds `wanted`, in either bucket of `fingerprint`.
    #[inline]
    fn find(self, (bucket, fingerprint): (u64, u64), wanted: u64) -> Option<u64> {
        (self.find_in(bucket, wanted))
            .or_else(|| self.find_in(self.partner(bucket, fingerprint), wanted))
    }

    /// Places a fingerprint, moving others to their partner buckets to make room. If it returns
    /// false, some fingerprint has been lost.
    fn place(self, (mut bucket, mut fingerprint): (u64, u64)) -> bool {
        let mut free = self.find((bucket, fingerprint), FREE);
        let mut random = bucket ^ fingerprint;
        for _ in 0..MAX_MOVES {
            if free.is_some() {
                break;
            }
            random = rehash(random);
            fingerprint = self.swap(
                bucket * BUCKET_SLOTS + scale(random, BUCKET_SLOTS),
                fingerprint,
            );
            bucket = self.partner(bucket, fingerprint);
            free = self.find_in(bucket, FREE);
        }
        free.map(|slot| self.swap(slot, fingerprint)).is_some()
    }

    /// Each fingerprint with its bucket.
    fn entries(self) -> impl Iterator<Item = (u64, u64)> {
        (0..self.buckets * BUCKET_SLOTS)
            .map(move |slot| (slot / BUCKET_SLOTS, self.get(slot)))
            .filter(|&(_, fingerprint)| fingerprint != FREE)
    }
}

impl Cuckoo {
    pub fn new(layout: Layout, budget: &Arc<MemoryBudget>) -> Option<Self> {
        Some(Self {
            layout,
            shard_words: layout.shard_words() as usize,
            shard_buckets: cuckoo::shard_buckets(layout.shard_words(), layout.k),
            words: Pages::new(layout.bytes, budget)?,
            stripes: stripes(layout.shards),
            keys: AtomicU64::new(0),
            overflowed: AtomicBool::new(false),
        })
    }

    #[inline]
    fn shard(&self, index: usize) -> Shard<'_> {
        Shard {
            words: &self.words[index * self.shard_words..][..self.shard_words],
            buckets: self.shard_buckets,
            bits: self.layout.k.into(),
        }
    }

    /// Calls `visit` with each key's shard, index and entry, under the lock that `lock` takes.
    #[inline]
    fn visit<'a, Guard>(
        &'a self,
        hashes: &[u64],
        lock: impl Fn(&'a Stripe<()>) -> Guard,
        mut visit: impl FnMut(Shard<'_>, usize, (u64, u64)),
    ) {
        let shard_of = |hash| scale(hash, self.layout.shards.into()) as usize;
        visit_by_shard(
            hashes,
            shard_of,
            |index| (self.shard(index), lock(&self.stripes[index])),
            |hash| {
                let shard = self.shard(shard_of(hash));
                let (bucket, fingerprint) = shard.locate(hash);
                for bucket in [bucket, shard.partner(bucket, fingerprint)] {
                    let word = bucket * BUCKET_SLOTS * shard.bits / 64;
                    prefetch(shard.words, word as usize);
                }
            },
            |&mut (shard, _), index, hash| visit(shard, index, shard.locate(hash)),
        );
    }

    /// The caller holds the shard's lock, which publishes the flag with the loss.
    fn place(&self, shard: Shard<'_>, entry: (u64, u64)) {
        if !self.has_overflowed() && !shard.place(entry) {
            self.overflowed.store(true, Relaxed);
        }
    }
}

impl Filter for Cuckoo {
    fn contains(&self, hashes: &[u64], present: &mut [bool]) {
        self.visit(
            hashes,
            |stripe| stripe.lock.read(),
            |shard, index, entry| present[index] |= shard.find(entry, entry.1).is_some(),
        );
    }

    fn insert(&self, hashes: &[u64]) {
        let more = hashes.len() as u64;
        (self.words).expect_writes(self.keys.fetch_add(more, Relaxed) + more);
        self.visit(
            hashes,
            |stripe| stripe.lock.write(),
            |shard, _, entry| self.place(shard, entry),
        );
    }

    fn remove(&self, hashes: &[u64]) {
        let mut removed = 0;
        self.visit(
            hashes,
            |stripe| stripe.lock.write(),
            |shard, _, entry| {
                if let Some(slot) = shard.find(entry, entry.1) {
                    shard.swap(slot, FREE);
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
        let keys = self.keys.load(Relaxed);
        Gauge {
            keys,
            fill_ratio: (keys as f64 / self.layout.cells() as f64).min(1.0),
            estimated_fpr: self.layout.rate(keys),
            ..Gauge::empty(self.layout)
        }
    }

    fn save(&self, _: &[Layer], to: &mut dyn Write) -> io::Result<()> {
        for (index, stripe) in self.stripes.iter().enumerate() {
            let guard = stripe.lock.read();
            let words = self.shard(index).words.iter();
            let copy: Vec<_> = words.map(|w| w.load(Relaxed).to_le_bytes()).collect();
            drop(guard);
            to.write_all(copy.as_flattened())?;
        }
        Ok(())
    }

    fn merge(&self, layers: &[Layer], from: &mut dyn Read) -> io::Result<()> {
        self.words.expect_writes(layers[0].keys);
        let mut saved = vec![[0; 8]; self.shard_words];
        for (index, stripe) in self.stripes.iter().enumerate() {
            from.read_exact(saved.as_flattened_mut())?;
            let (shard, _guard) = (self.shard(index), stripe.lock.write());
            let newer: Vec<_> = shard.entries().collect();
            for (word, bytes) in shard.words.iter().zip(&saved) {
                // Writing only what differs leaves a sparse filter's pages untouched.
                if word.load(Relaxed) != u64::from_le_bytes(*bytes) {
                    word.store(u64::from_le_bytes(*bytes), Relaxed);
                }
            }
            self.keys.fetch_add(shard.entries().count() as u64, Relaxed);
            newer.into_iter().for_each(|entry| self.place(shard, entry));
        }
        Ok(())
    }
}
