//! Detects the writes that raced a read.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::util::prefetch;

/// Tells whether a row may have changed since it was read, without reading it again.
///
/// Transactions are numbered. Each records its number in the slot of every key that it writes
/// before the write is visible, and is *settled* once the write is visible. So a row read after
/// `settled` returned `n` is current for as long as its key's `last_write` is at most `n`.
///
/// Many keys share a slot, which keeps its last key's number apart from the others'. So a false
/// alarm, which costs the writer a read, mostly takes two other writes to the slot, and is rare
/// even with many keys in flight.
pub struct ConflictTable {
    /// Each is a packed [`Slot`].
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

    /// No transaction later than this one has written a key with this hash.
    ///
    /// Threads other than the writer ask under the cache's lock. A transaction that replaces a row
    /// takes that lock after `record_write`, so they either see the write or are undone by it.
    #[inline]
    pub fn last_write(&self, hash: u64) -> u64 {
        let slot = self.load(hash);
        if slot.tag == tag(hash) {
            slot.last_write
        } else {
            slot.other_writes
        }
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        prefetch(&self.slots, hash as usize % Self::SLOTS);
    }

    /// Only the open transaction calls this.
    #[inline]
    pub fn record_write(&self, hash: u64, txn: u64) {
        let old = self.load(hash);
        debug_assert!(txn >= old.last_write, "transactions write in order");
        let new = Slot {
            last_write: txn,
            other_writes: if old.tag == tag(hash) {
                old.other_writes
            } else {
                old.last_write
            },
            tag: tag(hash),
        };
        self.slots[hash as usize % Self::SLOTS].store(new.pack(), Ordering::Relaxed);
    }

    #[inline]
    fn load(&self, hash: u64) -> Slot {
        Slot::unpack(self.slots[hash as usize % Self::SLOTS].load(Ordering::Relaxed))
    }
}

/// Tells most of a slot's keys apart.
#[inline]
fn tag(hash: u64) -> u8 {
    (hash >> 32) as u8
}

struct Slot {
    /// The last transaction that wrote one of the slot's keys.
    last_write: u64,
    /// No later transaction wrote a key with another tag.
    other_writes: u64,
    /// The tag of the key that was written last.
    tag: u8,
}

impl Slot {
    /// From the top: `last_write` in 48 bits, how far `other_writes` lies before it in 8, and the
    /// tag. A distance that does not fit is cut, which only makes false alarms likelier.
    #[inline]
    fn pack(self) -> u64 {
        let distance = (self.last_write - self.other_writes).min(0xff);
        self.last_write << 16 | distance << 8 | u64::from(self.tag)
    }

    #[inline]
    fn unpack(bits: u64) -> Self {
        let last_write = bits >> 16;
        let distance = bits >> 8 & 0xff;
        Self {
            last_write,
            other_writes: last_write - distance,
            tag: bits as u8,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_never_gives_an_earlier_write_than_a_keys_last() {
        let conflicts = ConflictTable::new();
        let mut rng = fastrand::Rng::with_seed(2);
        // All in one slot, and two for each tag.
        let hashes = Vec::from_iter((0..8u64).map(|n| n << 31));
        let mut written = [0; 8];
        let mut txn = 0;
        for _ in 0..10_000 {
            let key = rng.usize(..8);
            txn += rng.choice([0, 1, 1, 300]).unwrap();
            conflicts.record_write(hashes[key], txn);
            written[key] = txn;
            assert_eq!(conflicts.last_write(hashes[key]), txn);
            assert!(
                (0..8).all(|key| (written[key]..=txn).contains(&conflicts.last_write(hashes[key])))
            );
        }
        conflicts.record_write(hashes[0], txn + 1);
        assert!(conflicts.last_write(hashes[7]) <= txn);
    }
}
