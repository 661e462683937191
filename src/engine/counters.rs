//! Counts a set's traffic, a batch at a time.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Traffic;

#[derive(Debug, Default)]
pub struct SetCounters {
    claimed_new: AtomicU64,
    claimed_duplicate: AtomicU64,
    filter_negatives: AtomicU64,
    cache_hits: AtomicU64,
    store_reads: AtomicU64,
    /// The absent keys that the present filter was asked about.
    absent: AtomicU64,
    /// Those among them to which it said "maybe".
    let_through: AtomicU64,
}

impl SetCounters {
    /// `sent` counts a claim's valid keys, repeats included.
    pub fn claimed(&self, sent: usize, new: usize) {
        add(&self.claimed_new, new);
        add(&self.claimed_duplicate, sent - new);
    }

    /// Counts the absent keys to which a complete filter said "no", and those that it let through.
    pub fn filtered(&self, negatives: usize, false_positives: usize) {
        add(&self.filter_negatives, negatives);
        add(&self.absent, negatives + false_positives);
        add(&self.let_through, false_positives);
    }

    /// Counts the keys that the filter could not answer for, by where they were looked up.
    pub fn looked_up(&self, cache_hits: usize, store_reads: usize) {
        add(&self.cache_hits, cache_hits);
        add(&self.store_reads, store_reads);
    }

    /// The observed rate describes one filter, so it starts afresh with the next.
    pub fn filter_replaced(&self) {
        self.absent.store(0, Relaxed);
        self.let_through.store(0, Relaxed);
    }

    pub fn traffic(&self) -> Traffic {
        let let_through = self.let_through.load(Relaxed);
        let absent = self.absent.load(Relaxed);
        // The two counters are not read at one instant, so their ratio can pass 1.
        let observed_fpr = match absent {
            0 => None,
            _ => Some((let_through as f64 / absent as f64).min(1.0)),
        };
        let cache_hits = self.cache_hits.load(Relaxed);
        Traffic {
            claimed_new: self.claimed_new.load(Relaxed),
            claimed_duplicate: self.claimed_duplicate.load(Relaxed),
            observed_fpr,
            store_reads_saved: self.filter_negatives.load(Relaxed) + cache_hits,
            cache_hits,
            store_reads: self.store_reads.load(Relaxed),
        }
    }
}

fn add(counter: &AtomicU64, amount: usize) {
    if amount > 0 {
        counter.fetch_add(amount as u64, Relaxed);
    }
}
