//! Detects the writes that raced a read.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::util::prefetch;

/// Tells whether a row may have changed since it was read, without reading it again.
///
/// Transactions are numbered. Each stamps the slot of every key that it writes before the write is
/// visible, and is *settled* once it is visible. So a row read after `settled`
/// returned `n` is current for as long as its stamp is at most `n`.
///
/// A slot keeps its last key's stamp apart from the others'. So a false alarm, which costs the
/// writer a read, mostly takes two other writes to the slot, and is rare with many keys in flight.
pub struct ConflictTable {
    slots: Box<[AtomicU64]>,
    settled: AtomicU64,
}

impl ConflictTable {
    const SLOTS: usize = 1 << 18;

    pub(super) fn new() -> Self {
        Self {
            slots: (0..Self::SLOTS).map(|_| AtomicU64::new(0)).collect(),
            settled: AtomicU64::new(0),
        }
    }

    pub fn settled(&self) -> u64 {
        self.settled.load(Ordering::Acquire)
    }

    pub fn settle(&self, txn: u64) {
        self.settled.store(txn, Ordering::Release);
    }

    /// No later transaction has written a key with this hash. Other threads ask under the cache's
    /// lock, which a transaction takes after stamping if it replaces a row.
    #[inline]
    pub fn get(&self, hash: u64) -> u64 {
        let (last, others, tag) = self.slot(hash);
        if tag == Self::tag(hash) { last } else { others }
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        prefetch(&self.slots, hash as usize % Self::SLOTS);
    }

    #[inline]
    pub fn set(&self, hash: u64, txn: u64) {
        let (last, others, tag) = self.slot(hash);
        let others = if tag == Self::tag(hash) { others } else { last };
        let bits = txn << 16 | (txn - others).min(255) << 8 | u64::from(Self::tag(hash));
        self.slots[hash as usize % Self::SLOTS].store(bits, Ordering::Relaxed);
    }

    /// The slot's last stamp, a bound on those of keys with other tags, and the last key's tag.
    #[inline]
    fn slot(&self, hash: u64) -> (u64, u64, u8) {
        let bits = self.slots[hash as usize % Self::SLOTS].load(Ordering::Relaxed);
        (bits >> 16, (bits >> 16) - (bits >> 8 & 255), bits as u8)
    }

    #[inline]
    fn tag(hash: u64) -> u8 {
        (hash >> 32) as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_is_never_below_a_keys_last_write() {
        let (conflicts, mut rng) = (ConflictTable::new(), fastrand::Rng::with_seed(2));
        // All in one slot, and two for each tag.
        let hashes = Vec::from_iter((0..8u64).map(|n| n << 31));
        let (mut written, mut txn) = ([0; 8], 0);
        for _ in 0..10_000 {
            let key = rng.usize(..8);
            txn += rng.choice([0, 1, 1, 300]).unwrap();
            conflicts.set(hashes[key], txn);
            written[key] = txn;
            assert_eq!(conflicts.get(hashes[key]), txn);
            assert!((0..8).all(|key| (written[key]..=txn).contains(&conflicts.get(hashes[key]))));
        }
        conflicts.set(hashes[0], txn + 1);
        assert!(conflicts.get(hashes[7]) <= txn);
    }
}
