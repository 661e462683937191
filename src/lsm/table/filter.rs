//! A table's Bloom filter, which spares most reads for keys that the table lacks. It sets five bits
//! in one word, so a probe costs one cache miss and lets 2% through.

use crate::util::prefetch;

const BITS_PER_KEY: usize = 10;

/// The filter is checksummed in pages of this size, so that one can be read alone.
pub const PAGE_BYTES: usize = 1024;

pub fn build(hashes: &[u64]) -> Vec<u8> {
    let mut filter = vec![0; (hashes.len() * BITS_PER_KEY).div_ceil(64) * 8];
    let len = filter.len();
    for (nth, &hash) in hashes.iter().enumerate() {
        if let Some(&later) = hashes.get(nth + 16) {
            prefetch(&filter, word_at(len, later));
        }
        if let Some(word) = filter[word_at(len, hash)..].first_chunk_mut() {
            *word = (u64::from_le_bytes(*word) | bits(hash)).to_le_bytes();
        }
    }
    filter
}

/// Where a hash's word starts in a filter of `len` bytes.
#[inline]
pub fn word_at(len: usize, hash: u64) -> usize {
    8 * ((u128::from(hash) * (len / 8) as u128) >> 64) as usize
}

/// `word` starts with the hash's word. An empty filter lets everything through.
#[inline]
pub fn passes(word: &[u8], hash: u64) -> bool {
    let has_bits = |&word: &[u8; 8]| u64::from_le_bytes(word) & bits(hash) == bits(hash);
    word.first_chunk().is_none_or(has_bits)
}

#[inline]
fn bits(hash: u64) -> u64 {
    (0..5).fold(0, |bits, n| bits | 1 << (hash >> (6 * n) & 63))
}
