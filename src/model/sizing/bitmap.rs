//! The memory of a Roaring bitmap, which keeps numbers in chunks of 65,536.

pub const CHUNK_BITS: u32 = 16;

/// Where `memory` is not given. It holds any set of numbers below 2^32, and keeps a sparse set
/// from taking the memory of every other filter.
pub const DEFAULT_LIMIT: u64 = 1 << 30;

/// A chunk's place in its table and its own small allocations.
const CHUNK_OVERHEAD: u64 = 256;

/// A chunk is an array of 16-bit numbers that doubles as it grows, until a plain bitmap is smaller.
pub fn chunk_bytes(numbers: u64) -> u64 {
    match numbers {
        0 => 0,
        _ => CHUNK_OVERHEAD + 2 * numbers.min(4096).next_power_of_two(),
    }
}

/// For `keys` numbers spread evenly over `range` consecutive ones.
pub fn bytes(keys: u64, range: u64) -> u64 {
    let chunks = range.div_ceil(1 << CHUNK_BITS).min(keys).max(1);
    chunks.saturating_mul(chunk_bytes(keys.div_ceil(chunks)))
}
