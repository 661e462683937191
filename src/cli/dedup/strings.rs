//! An exact set of byte strings within a memory budget.

use std::ops::Range;

use hashbrown::HashTable;

use super::InMemory;
use crate::model::MAX_KEY_BYTES;

/// A slot keeps its key's length in this many bits.
const LENGTH_BITS: u32 = 16;
const _: () = assert!(MAX_KEY_BYTES < 1 << LENGTH_BITS);

pub struct Strings {
    /// Every key, end to end.
    bytes: Vec<u8>,
    table: HashTable<Slot>,
    budget: usize,
    /// Once set, no key is added again, not even a short one that would fit.
    full: bool,
}

#[derive(Clone, Copy)]
struct Slot {
    /// Kept so that growing the table reads no key.
    hash: u64,
    /// The key's start in `bytes`, above `LENGTH_BITS` bits of length.
    place: u64,
}

impl Slot {
    fn new(hash: u64, start: usize, length: usize) -> Self {
        debug_assert!(length <= MAX_KEY_BYTES, "a key's length fits in its slot");
        let place = (start as u64) << LENGTH_BITS | length as u64;
        Self { hash, place }
    }

    /// Where the key is in `bytes`.
    fn range(self) -> Range<usize> {
        let start = (self.place >> LENGTH_BITS) as usize;
        let length = (self.place % (1 << LENGTH_BITS)) as usize;
        start..start + length
    }
}

impl Strings {
    pub fn new(budget: usize) -> Self {
        Self {
            bytes: Vec::new(),
            table: HashTable::new(),
            budget,
            full: false,
        }
    }

    pub fn insert(&mut self, key: &[u8], hash: u64) -> InMemory {
        let holds_key = |slot: &Slot| slot.hash == hash && self.bytes[slot.range()] == *key;
        if self.table.find(hash, holds_key).is_some() {
            return InMemory::Duplicate;
        }

        let mut table_bytes = self.table.allocation_size();
        if self.table.len() == self.table.capacity() {
            // While the table grows, it stands beside one of twice its size.
            table_bytes *= 3;
        }
        self.full |= self.bytes.len() + key.len() + table_bytes > self.budget;
        if self.full {
            return InMemory::Full;
        }

        let slot = Slot::new(hash, self.bytes.len(), key.len());
        self.bytes.extend_from_slice(key);
        self.table.insert_unique(hash, slot, |slot| slot.hash);
        InMemory::New
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_with_one_hash_stay_distinct() {
        let mut seen = Strings::new(1000);
        let answers = [&b"ab"[..], b"a", b"ba", b"a"].map(|key| seen.insert(key, 7));
        assert_eq!(
            answers,
            [
                InMemory::New,
                InMemory::New,
                InMemory::New,
                InMemory::Duplicate
            ]
        );
    }

    #[test]
    fn a_full_set_keeps_its_keys_and_takes_no_more() {
        let mut seen = Strings::new(1000);
        assert_eq!(seen.insert(b"first", 1), InMemory::New);
        assert_eq!(seen.insert(&[0; 1000], 2), InMemory::Full);
        assert_eq!(seen.insert(b"short", 3), InMemory::Full);
        assert_eq!(seen.insert(b"first", 1), InMemory::Duplicate);
    }
}
