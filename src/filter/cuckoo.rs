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

const WORD_BITS: u64 = 64;

pub(super) struct Cuckoo {
    layout: Layout,
    shard_words: usize,
    shard_buckets: u64,
    words: Pages<AtomicU64>,
    stripes: Box<[Stripe<()>]>,
    keys: AtomicU64,
    overflowed: AtomicBool,
}

/// A fingerprint, with one of its two buckets.
#[derive(Clone, Copy)]
struct Entry {
    bucket: u64,
    fingerprint: u64,
}

/// The two words that a slot may span.
struct WordPair {
    /// Both words, with the first in the low half.
    bits: u128,
    /// The first word's index.
    index: usize,
    /// Where the slot starts in `bits`.
    shift: u64,
}

/// One shard's slots. Its user holds the shard's lock, except to prefetch.
#[derive(Clone, Copy)]
struct Shard<'a> {
    words: &'a [AtomicU64],
    buckets: u64,
    slot_bits: u64,
}

impl Shard<'_> {
    #[inline]
    fn mask(self) -> u64 {
        (1 << self.slot_bits) - 1
    }

    /// A key's fingerprint, which is never `FREE`, with its first bucket.
    #[inline]
    fn locate(self, hash: u64) -> Entry {
        let first = rehash(hash);
        Entry {
            bucket: scale(first, self.buckets),
            fingerprint: 1 + scale(rehash(first), self.mask()),
        }
    }

    /// The other bucket of a fingerprint. The two add up to the fingerprint's hash, modulo the
    /// number of buckets, so that each gives the other with any number of buckets.
    #[inline]
    fn partner(self, entry: Entry) -> u64 {
        let sum = scale(mix(entry.fingerprint, 0), self.buckets);
        let wrap = if sum < entry.bucket { self.buckets } else { 0 };
        sum + wrap - entry.bucket
    }

    #[inline]
    fn words_of(self, slot: u64) -> WordPair {
        let first_bit = slot * self.slot_bits;
        let index = (first_bit / WORD_BITS) as usize;
        let high = self.words.get(index + 1).map_or(0, |w| w.load(Relaxed));
        let low = self.words[index].load(Relaxed);
        WordPair {
            bits: (u128::from(high) << WORD_BITS) | u128::from(low),
            index,
            shift: first_bit % WORD_BITS,
        }
    }

    #[inline]
    fn get(self, slot: u64) -> u64 {
        let WordPair { bits, shift, .. } = self.words_of(slot);
        (bits >> shift) as u64 & self.mask()
    }

    /// Returns what the slot held.
    #[inline]
    fn swap(self, slot: u64, fingerprint: u64) -> u64 {
        debug_assert!(
            fingerprint <= self.mask(),
            "a fingerprint never spills into the next slot"
        );
        let WordPair { bits, index, shift } = self.words_of(slot);
        let old = (bits >> shift) as u64 & self.mask();
        let bits = bits ^ (u128::from(old ^ fingerprint) << shift);
        self.words[index].store(bits as u64, Relaxed);
        if shift + self.slot_bits > WORD_BITS {
            self.words[index + 1].store((bits >> WORD_BITS) as u64, Relaxed);
        }
        old
    }

    #[inline]
    fn find_in(self, bucket: u64, wanted: u64) -> Option<u64> {
        (bucket * BUCKET_SLOTS..(bucket + 1) * BUCKET_SLOTS).find(|&slot| self.get(slot) == wanted)
    }

    /// A slot that holds `wanted`, in either bucket of `entry`.
    #[inline]
    fn find(self, entry: Entry, wanted: u64) -> Option<u64> {
        self.find_in(entry.bucket, wanted)
            .or_else(|| self.find_in(self.partner(entry), wanted))
    }

    /// Places a fingerprint, moving others to their partner buckets to free a slot. If it returns
    /// false, some fingerprint has been lost.
    fn place(self, mut entry: Entry) -> bool {
        let mut free = self.find(entry, FREE);
        let mut random = entry.bucket ^ entry.fingerprint;
        for _ in 0..MAX_MOVES {
            if free.is_some() {
                break;
            }
            // Take a random slot of the bucket, and go on with the fingerprint that was in it.
            random = rehash(random);
            let slot = entry.bucket * BUCKET_SLOTS + scale(random, BUCKET_SLOTS);
            entry.fingerprint = self.swap(slot, entry.fingerprint);
            entry.bucket = self.partner(entry);
            free = self.find_in(entry.bucket, FREE);
        }
        let Some(slot) = free else {
            return false;
        };
        self.swap(slot, entry.fingerprint);
        true
    }

    /// Each stored fingerprint, with the bucket that it is in.
    fn entries(self) -> impl Iterator<Item = Entry> {
        (0..self.buckets * BUCKET_SLOTS)
            .map(move |slot| Entry {
                bucket: slot / BUCKET_SLOTS,
                fingerprint: self.get(slot),
            })
            .filter(|entry| entry.fingerprint != FREE)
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
            slot_bits: self.layout.k.into(),
        }
    }

    /// Calls `visit` with each key's shard, index and entry, under the lock that `lock` takes.
    #[inline]
    fn visit<'a, Guard>(
        &'a self,
        hashes: &[u64],
        lock: impl Fn(&'a Stripe<()>) -> Guard,
        mut visit: impl FnMut(Shard<'_>, usize, Entry),
    ) {
        let shard_of = |hash| scale(hash, self.layout.shards.into()) as usize;
        visit_by_shard(
            hashes,
            shard_of,
            |index| (self.shard(index), lock(&self.stripes[index])),
            |hash| {
                let shard = self.shard(shard_of(hash));
                let entry = shard.locate(hash);
                for bucket in [entry.bucket, shard.partner(entry)] {
                    let word = bucket * BUCKET_SLOTS * shard.slot_bits / WORD_BITS;
                    prefetch(shard.words, word as usize);
                }
            },
            |&mut (shard, _), index, hash| visit(shard, index, shard.locate(hash)),
        );
    }

    /// Places a fingerprint, or marks the filter as overflowed. The caller holds the shard's lock,
    /// so a reader that misses the lost fingerprint also sees the mark.
    fn place(&self, shard: Shard<'_>, entry: Entry) {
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
            |shard, index, entry| present[index] |= shard.find(entry, entry.fingerprint).is_some(),
        );
    }

    fn insert(&self, hashes: &[u64]) {
        let more = hashes.len() as u64;
        let keys = self.keys.fetch_add(more, Relaxed) + more;
        self.words.expect_writes(keys);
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
                if let Some(slot) = shard.find(entry, entry.fingerprint) {
                    shard.swap(slot, FREE);
                    removed += 1;
                }
            },
        );
        // `merge` counts a saved filter's fingerprints itself, so this holds for any file.
        let keys_before = self.keys.fetch_sub(removed, Relaxed);
        debug_assert!(
            keys_before >= removed,
            "every stored fingerprint has been counted"
        );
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
            let shard = self.shard(index);
            let _guard = stripe.lock.write();

            // The saved words replace the shard's, and the keys inserted meanwhile are placed
            // again.
            let newer: Vec<_> = shard.entries().collect();
            for (word, bytes) in shard.words.iter().zip(&saved) {
                // Writing only what differs leaves a sparse filter's pages untouched.
                if word.load(Relaxed) != u64::from_le_bytes(*bytes) {
                    word.store(u64::from_le_bytes(*bytes), Relaxed);
                }
            }
            self.keys.fetch_add(shard.entries().count() as u64, Relaxed);
            for entry in newer {
                self.place(shard, entry);
            }
        }
        Ok(())
    }
}
