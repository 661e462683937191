//! The shape of one allocated filter.

use super::{FilterKind, MAX_CAPACITY, MAX_MEMORY, MIN_MEMORY, bloom, cuckoo};

pub const MAX_SHARDS: u32 = 64;

/// Keys fall on shards unevenly, which raises the rate. With this many keys per shard, a rate of
/// 1% rises by about 0.005 points, so a small filter has fewer shards.
const MIN_SHARD_KEYS: u64 = 2048;

const WORD_BYTES: u64 = 8;
const CACHE_LINE_BYTES: u64 = 64;

/// The sizes that every probe depends on. A bitmap has no fixed table, so its `bytes` and `k` are
/// zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub kind: FilterKind,
    pub capacity: u64,
    /// A multiple of `shards`.
    pub bytes: u64,
    /// A power of two.
    pub shards: u32,
    /// Hash functions; in a cuckoo filter, the bits of a fingerprint.
    pub k: u32,
}

impl Layout {
    /// The smallest layout that meets `fpr` at `capacity`, if the kind can.
    pub fn for_rate(kind: FilterKind, capacity: u64, fpr: f64) -> Option<Self> {
        let capacity = capacity.min(MAX_CAPACITY);
        let (k, bytes, shards) = match kind {
            FilterKind::Bitmap => (0, 0, MAX_SHARDS),
            FilterKind::Cuckoo => {
                return Some(Self::cuckoo(capacity, cuckoo::fingerprint_bits(fpr)?));
            }
            FilterKind::Bloom | FilterKind::Counting => {
                let k = bloom::k_for_rate(fpr);
                let cells = bloom::least_m(capacity, k, fpr);
                let bytes = cells.div_ceil(cells_per_byte(kind)).max(MIN_MEMORY);
                let shards = shards(capacity, bytes);
                (k, bytes.next_multiple_of(shards.into()), shards)
            }
        };
        Some(Self {
            kind,
            capacity,
            bytes,
            shards,
            k,
        })
    }

    /// The layout with the lowest rate at `capacity` within `memory`.
    pub fn for_capacity(kind: FilterKind, capacity: u64, memory: u64) -> Option<Self> {
        if kind == FilterKind::Cuckoo {
            let mut layouts = cuckoo::FINGERPRINT_BITS.map(|bits| Self::cuckoo(capacity, bits));
            return layouts.rfind(|layout| layout.bytes <= memory);
        }
        let mut layout = Self::filling(kind, capacity, memory)?;
        layout.k = bloom::k_for_size(layout.cells(), capacity);
        Some(layout)
    }

    /// The layout with the highest capacity at `fpr` within `memory`.
    pub fn for_memory(kind: FilterKind, fpr: f64, memory: u64) -> Option<Self> {
        // The number of shards depends on the capacity, so first scale that from a sample.
        const SAMPLE: u64 = 1 << 20;
        let sample = Self::for_rate(kind, SAMPLE, fpr)?;
        let roughly = (memory as f64 / sample.bytes as f64 * SAMPLE as f64) as u64;
        let mut layout = Self::filling(kind, roughly, memory)?;
        layout.k = sample.k;

        let capacity = match kind {
            FilterKind::Cuckoo => {
                cuckoo::shard_keys(layout.shard_words(), layout.k) * u64::from(layout.shards)
            }
            _ => bloom::capacity(layout.cells(), layout.k, fpr),
        };
        if capacity == 0 {
            return None;
        }
        layout.capacity = capacity.min(MAX_CAPACITY);
        Some(layout)
    }

    /// The bits allocated.
    pub fn m(&self) -> u64 {
        self.bytes * 8
    }

    /// The number of bits, counters or slots for fingerprints.
    pub fn cells(&self) -> u64 {
        match self.kind {
            FilterKind::Cuckoo => {
                let buckets = cuckoo::shard_buckets(self.shard_words(), self.k);
                buckets * cuckoo::BUCKET_SLOTS * u64::from(self.shards)
            }
            kind => self.bytes * cells_per_byte(kind),
        }
    }

    pub fn shard_words(&self) -> u64 {
        self.bytes / u64::from(self.shards) / WORD_BYTES
    }

    /// The expected rate with this many keys.
    pub fn rate(&self, keys: u64) -> f64 {
        match self.kind {
            FilterKind::Bitmap => 0.0,
            FilterKind::Cuckoo => cuckoo::rate(self.k, keys as f64 / self.cells() as f64),
            _ => bloom::rate(self.cells(), self.k, keys),
        }
    }

    /// Whether a table of this shape can be built and probed. For layouts read from a file.
    pub fn is_sound(&self) -> bool {
        if !self.shards.is_power_of_two() || self.shards > MAX_SHARDS {
            return false;
        }
        if !(1..=MAX_CAPACITY).contains(&self.capacity) {
            return false;
        }
        let has_whole_shards = (MIN_MEMORY..=MAX_MEMORY).contains(&self.bytes)
            && self.bytes.is_multiple_of(size_step(self.kind, self.shards));
        match self.kind {
            FilterKind::Bitmap => self.bytes == 0 && self.k == 0,
            FilterKind::Cuckoo => {
                has_whole_shards && cuckoo::FINGERPRINT_BITS.contains(&self.k) && self.cells() > 0
            }
            FilterKind::Bloom | FilterKind::Counting => {
                has_whole_shards && (1..=bloom::MAX_K).contains(&self.k)
            }
        }
    }

    fn cuckoo(capacity: u64, fingerprint_bits: u32) -> Self {
        let shards = shards(capacity, u64::MAX);
        let words = cuckoo::shard_words(capacity.div_ceil(shards.into()), fingerprint_bits);
        Self {
            kind: FilterKind::Cuckoo,
            capacity,
            bytes: words * WORD_BYTES * u64::from(shards),
            shards,
            k: fingerprint_bits,
        }
    }

    /// As many whole shards' bytes as fit in `memory`, with `k` still to choose.
    fn filling(kind: FilterKind, capacity: u64, memory: u64) -> Option<Self> {
        if memory < MIN_MEMORY || kind == FilterKind::Bitmap {
            return None;
        }
        let memory = memory.min(MAX_MEMORY);
        let shards = shards(capacity, memory);
        Some(Self {
            kind,
            capacity,
            bytes: memory - memory % size_step(kind, shards),
            shards,
            k: 0,
        })
    }
}

/// A table's size is a multiple of this. Its shards are equal, and a cuckoo shard has whole words.
fn size_step(kind: FilterKind, shards: u32) -> u64 {
    match kind {
        FilterKind::Cuckoo => u64::from(shards) * WORD_BYTES,
        _ => u64::from(shards),
    }
}

fn cells_per_byte(kind: FilterKind) -> u64 {
    if kind == FilterKind::Counting { 2 } else { 8 }
}

/// The most shards that leave each one `MIN_SHARD_KEYS` keys and a cache line, as a power of two.
fn shards(capacity: u64, bytes: u64) -> u32 {
    let most = (capacity / MIN_SHARD_KEYS).min(bytes / CACHE_LINE_BYTES);
    1 << most.clamp(1, MAX_SHARDS.into()).ilog2()
}
