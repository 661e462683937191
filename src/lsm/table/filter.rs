//! A table's Bloom filter, which spares most reads for keys that the table lacks. It sets five bits
//! in one word, so a probe costs one cache miss and lets 2% through.

use crate::util::prefetch;

const BITS_PER_KEY: usize = 10;
const BITS_SET: usize = 5;
const WORD_BYTES: usize = size_of::<u64>();

/// How many hashes ahead of the present one `build` prefetches a word.
const AHEAD: usize = 16;

/// The filter is checksummed in pages of this size, so that one can be read alone.
pub const PAGE_BYTES: usize = 1024;

pub fn build(hashes: &[u64]) -> Vec<u8> {
    let mut filter = vec![0; (hashes.len() * BITS_PER_KEY).div_ceil(64) * WORD_BYTES];
    let len = filter.len();
    for (nth, &hash) in hashes.iter().enumerate() {
        if let Some(&later) = hashes.get(nth + AHEAD) {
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
    let words = (len / WORD_BYTES) as u128;
    let word = (u128::from(hash) * words) >> 64;
    word as usize * WORD_BYTES
}

/// Whether a key with this hash may be in the table. `bytes` start with the hash's word, or are
/// empty if there is no filter, which lets everything through.
#[inline]
pub fn passes(bytes: &[u8], hash: u64) -> bool {
    match bytes.first_chunk() {
        Some(&word) => u64::from_le_bytes(word) & bits(hash) == bits(hash),
        None => true,
    }
}

/// The bits to set in a hash's word. Each is chosen by six bits of the hash, from the lowest up.
#[inline]
fn bits(hash: u64) -> u64 {
    let mut bits = 0;
    for nth in 0..BITS_SET {
        bits |= 1 << (hash >> (6 * nth) & 63);
    }
    bits
}
