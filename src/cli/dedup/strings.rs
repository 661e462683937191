//! An exact set of byte strings within a memory budget.

use hashbrown::HashTable;

use super::InMemory;
use crate::model::MAX_KEY_BYTES;

const _: () = assert!(MAX_KEY_BYTES <= u16::MAX as usize);

pub struct Strings {
    /// Every key, end to end.
    bytes: Vec<u8>,
    table: HashTable<Slot>,
    budget: usize,
    full: bool,
}

#[derive(Clone, Copy)]
struct Slot {
    /// Kept so that growing the table reads no key.
    hash: u64,
    /// The key's start in `bytes`, above 16 bits of length.
    place: u64,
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
        let same = |entry: &Slot| {
            let (start, length) = ((entry.place >> 16) as usize, entry.place as u16);
            entry.hash == hash && self.bytes[start..][..length.into()] == *key
        };
        if self.table.find(hash, same).is_some() {
            return InMemory::Duplicate;
        }
        // While the table grows, it stands beside one of twice its size.
        let grows = self.table.len() == self.table.capacity();
        let tables = self.table.allocation_size() * if grows { 3 } else { 1 };
        self.full |= self.bytes.len() + key.len() + tables > self.budget;
        if self.full {
            return InMemory::NoRoom;
        }
        let place = (self.bytes.len() as u64) << 16 | key.len() as u64;
        self.bytes.extend_from_slice(key);
        (self.table).insert_unique(hash, Slot { hash, place }, |entry| entry.hash);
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
        assert_eq!(seen.insert(&[0; 1000], 2), InMemory::NoRoom);
        assert_eq!(seen.insert(b"short", 3), InMemory::NoRoom);
        assert_eq!(seen.insert(b"first", 1), InMemory::Duplicate);
    }
}
