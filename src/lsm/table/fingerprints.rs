//! A table's fingerprints: 32 bits of each key's hash, by block. They are read only when a block is
//! damaged, and tell which keys it held. The filter cannot do that: it lets 2% of all keys through,
//! and one block of a small run may span millions of older keys.
//!
//! For each block there is its length (`u32`), its number of keys (`u16`), and a `u32` for each key.

use std::ops::Range;

/// The fingerprints of the keys in some blocks.
pub struct Fingerprints(Vec<u32>);

impl Fingerprints {
    /// Reads those of the blocks at `place` in the table. `None` if `part` is malformed.
    pub fn of_blocks(mut part: &[u8], place: &Range<u64>) -> Option<Self> {
        let mut found = Vec::new();
        let mut block_start = 0;
        while block_start < place.end {
            let (&block_len, rest) = part.split_first_chunk()?;
            let (&keys, rest) = rest.split_first_chunk()?;
            let keys = usize::from(u16::from_le_bytes(keys));
            let (stored, rest) = rest.split_at_checked(keys * size_of::<u32>())?;
            part = rest;

            block_start += u64::from(u32::from_le_bytes(block_len));
            if block_start > place.start {
                let (stored, _) = stored.as_chunks();
                found.extend(stored.iter().copied().map(u32::from_le_bytes));
            }
        }
        found.sort_unstable();
        Some(Self(found))
    }

    pub fn contains(&self, hash: u64) -> bool {
        self.0.binary_search(&fingerprint(hash)).is_ok()
    }
}

/// Appends the fingerprints of a table's next block.
pub fn push_block(part: &mut Vec<u8>, block_len: u32, hashes: &[u64]) {
    let keys = u16::try_from(hashes.len()).expect("a block has some hundred keys at most");
    part.extend(block_len.to_le_bytes());
    part.extend(keys.to_le_bytes());
    for &hash in hashes {
        part.extend(fingerprint(hash).to_le_bytes());
    }
}

/// The filter goes by the lowest and the highest bits, so these are the ones that it knows least of.
#[inline]
fn fingerprint(hash: u64) -> u32 {
    (hash >> 24) as u32
}
