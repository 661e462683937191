//! The memory of a Roaring bitmap, which keeps numbers in chunks of 65,536.

pub const CHUNK_BITS: u32 = 16;

/// A bitmap's limit where `memory` is not given. It is enough for any set of numbers below 2^32,
/// and keeps a sparse set from taking the memory of every other filter.
pub const DEFAULT_LIMIT: u64 = 1 << 30;

/// A chunk's place in its table and its own small allocations.
const CHUNK_OVERHEAD: u64 = 256;

/// At this many numbers, a chunk's array is as large as a plain bitmap.
const MAX_ARRAY_NUMBERS: u64 = 4096;

/// A chunk is an array of 16-bit numbers that doubles as it grows, until a plain bitmap is smaller.
pub fn chunk_bytes(numbers: u64) -> u64 {
    match numbers {
        0 => 0,
        _ => CHUNK_OVERHEAD + 2 * numbers.min(MAX_ARRAY_NUMBERS).next_power_of_two(),
    }
}

/// The memory for `keys` numbers spread evenly over `range` consecutive ones.
pub fn bytes(keys: u64, range: u64) -> u64 {
    let chunks = range.div_ceil(1 << CHUNK_BITS).min(keys).max(1);
    chunks.saturating_mul(chunk_bytes(keys.div_ceil(chunks)))
}
