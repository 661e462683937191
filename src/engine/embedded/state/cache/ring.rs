//! One shard of the hot cache.
//!
//! Entries are appended to a ring, which overwrites the oldest. A hit on an entry that is about to
//! be overwritten appends it again, so keys in use outlast any stream of keys seen once. The index
//! counts positions in bytes ever appended, so it can tell that an entry has been overwritten.

use std::borrow::Cow;

use memmap2::MmapMut;

use crate::Result;
use crate::engine::embedded::schema::{LAST_TIME, SetId, StoredRow};
use crate::model::{MAX_VERSION_BYTES, RetryId};
use crate::util::{Millis, prefetch, zeroed};

/// Slots that share one cache line. A slot is a 16-bit tag above a 48-bit position; zero is empty.
type Bucket = [u64; 8];
const TAG_SHIFT: u32 = 48;
const TAG_MASK: u64 = 0xffff;
const POSITION_MASK: u64 = (1 << TAG_SHIFT) - 1;

/// The index has one slot for this many bytes of the ring.
const RING_BYTES_PER_SLOT: usize = 64;
const MIN_RING_BYTES: u64 = 8192;

/// An entry's header has the retry id (8 bytes), a word of packed fields (8) and the set (4). Then
/// come the key and, if there is one, the version after its length.
const PACKED_AT: usize = 8;
const SET_AT: usize = 16;
const HEADER: usize = 20;
const VERSION_LEN_BYTES: usize = 2;

/// The packed word has the expiry in its low bits, then the key's length, and two flags.
const KEY_LEN_SHIFT: u32 = 48;
const HAS_VERSION: u64 = 1 << 63;
const HAS_CHANGED: u64 = 1 << 62;

/// For how many keys at once the buckets, and then the entries, are prefetched.
const PREFETCH_KEYS: usize = 16;
const CACHE_LINE: usize = 64;

/// An entry is about to lose its slot once this many in its bucket are newer.
const CROWDED_SLOTS: usize = 6;

/// What the cache keeps of a row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cached<'a> {
    pub retry_id: Option<RetryId>,
    /// `LAST_TIME` if never.
    pub expires_at: Millis,
    pub version: Option<Cow<'a, [u8]>>,
    pub has_changed: bool,
}

impl<'a> Cached<'a> {
    #[inline]
    pub fn of(stored: &'a StoredRow) -> Self {
        Self {
            retry_id: stored.row.retry_id,
            expires_at: stored.expiry().unwrap_or(LAST_TIME),
            version: stored.version().map(|version| version.as_bytes().into()),
            has_changed: stored.row.changed_at.is_some(),
        }
    }

    pub fn into_owned(self) -> Cached<'static> {
        Cached {
            version: self.version.map(|version| version.into_owned().into()),
            ..self
        }
    }
}

#[derive(Clone, Copy)]
pub struct CacheKey<'a> {
    pub set: SetId,
    pub hash: u64,
    pub key: &'a [u8],
}

/// A key's hash, and the index by which the caller knows the key.
#[derive(Clone, Copy, Default)]
pub struct Probe {
    pub hash: u64,
    pub index: usize,
}

/// A slot of a bucket, and the position of the entry that it points to.
#[derive(Clone, Copy)]
struct Candidate {
    slot: usize,
    position: u64,
}

pub struct Hit<'a> {
    pub cached: Cached<'a>,
    /// Whether the entry should be put again to stay in the cache.
    pub fading: bool,
}

pub struct Ring {
    index: MmapMut,
    /// An entry may start anywhere in the first `ring_len` bytes and run on into the rest.
    ring: MmapMut,
    ring_len: u64,
    /// The position of the next entry.
    head: u64,
    /// The offset of the next entry in `ring`.
    head_at: usize,
}

impl Ring {
    /// The longest key that is cached.
    const MAX_KEY: usize = 2048;

    /// A cache of at most `budget` bytes, but never under a few pages.
    pub fn new(budget: u64) -> Result<Self> {
        // The index takes a ninth of the budget, and has a whole number of buckets.
        let bytes_per_bucket = RING_BYTES_PER_SLOT * size_of::<Bucket>() / size_of::<u64>();
        let buckets = (budget / 9 * 8).max(MIN_RING_BYTES) as usize / bytes_per_bucket;
        let ring_len = buckets * bytes_per_bucket;
        let longest_entry = HEADER + Self::MAX_KEY + VERSION_LEN_BYTES + MAX_VERSION_BYTES;
        Ok(Self {
            index: zeroed(buckets * size_of::<Bucket>())?,
            ring: zeroed(ring_len + longest_entry)?,
            ring_len: ring_len as u64,
            head: ring_len as u64,
            head_at: 0,
        })
    }

    pub fn memory_bytes(&self) -> u64 {
        self.ring_len + self.index.len() as u64
    }

    /// Looks up many keys, and calls `found` with the index of each hit.
    pub fn get_each<'a>(
        &self,
        set: SetId,
        probes: &[Probe],
        key: impl Fn(usize) -> &'a [u8],
        mut found: impl FnMut(usize, Hit<'_>),
    ) {
        // Buckets are prefetched one chunk ahead, and entries one pass before they are compared.
        let mut chunks_ahead = probes.chunks(PREFETCH_KEYS);
        self.prefetch_buckets(chunks_ahead.next().unwrap_or_default());
        for chunk in probes.chunks(PREFETCH_KEYS) {
            let mut tagged = [(Probe::default(), 0); PREFETCH_KEYS];
            let mut count = 0;
            for &probe in chunk {
                // A second key with this tag is rare, and only misses the cache.
                if let Some(Candidate { position, .. }) = self.candidates(probe.hash).next() {
                    prefetch(self.entry(position), 0);
                    prefetch(self.entry(position), CACHE_LINE);
                    tagged[count] = (probe, position);
                    count += 1;
                }
            }
            self.prefetch_buckets(chunks_ahead.next().unwrap_or_default());

            for &(Probe { hash, index }, position) in &tagged[..count] {
                let key = key(index);
                if self.is_at(position, CacheKey { set, hash, key }) {
                    let cached = decode_entry(self.entry(position), key.len());
                    let fading = self.is_fading(hash, position);
                    found(index, Hit { cached, fading });
                }
            }
        }
    }

    #[inline]
    pub fn prefetch_buckets(&self, probes: &[Probe]) {
        for probe in probes {
            prefetch(self.buckets(), self.bucket_of(probe.hash));
        }
    }

    /// Sets a key's entry, or with `None` forgets it.
    pub fn put(&mut self, key: CacheKey<'_>, cached: Option<&Cached<'_>>) {
        let bucket = self.bucket_of(key.hash);
        let own_slot = self
            .candidates(key.hash)
            .find(|candidate| self.is_at(candidate.position, key))
            .map(|candidate| candidate.slot);

        if let Some(cached) = cached
            && key.key.len() <= Self::MAX_KEY
        {
            let position = self.append(key, cached);
            let slots = &mut self.buckets_mut()[bucket];
            let slot = own_slot.unwrap_or_else(|| oldest_slot(slots));
            slots[slot] = key.hash << TAG_SHIFT | position;
        } else if let Some(slot) = own_slot {
            self.buckets_mut()[bucket][slot] = 0;
        }
    }

    /// Writes an entry at the head of the ring, and returns its position.
    #[inline]
    fn append(&mut self, key: CacheKey<'_>, cached: &Cached<'_>) -> u64 {
        let mut len = HEADER + key.key.len();
        if let Some(version) = &cached.version {
            len += VERSION_LEN_BYTES + version.len();
        }
        if self.head + len as u64 > POSITION_MASK {
            // Positions have run out of bits, so the cache starts again, empty.
            self.index.fill(0);
            self.head = self.ring_len;
            self.head_at = 0;
        }
        encode_entry(
            &mut self.ring[self.head_at..self.head_at + len],
            key,
            cached,
        );

        let position = self.head;
        self.head += len as u64;
        self.head_at += len;
        if self.head_at >= self.ring_len as usize {
            self.head_at -= self.ring_len as usize;
        }
        position
    }

    /// Whether the ring, or newer entries in its bucket, will soon push an entry out.
    #[inline]
    fn is_fading(&self, hash: u64, position: u64) -> bool {
        let age = self.head - position;
        if age > self.ring_len / 4 * 3 {
            return true;
        }
        if age <= self.ring_len / 8 {
            return false;
        }
        let slots = &self.buckets()[self.bucket_of(hash)];
        let newer = slots.iter().filter(|&slot| slot & POSITION_MASK > position);
        newer.count() >= CROWDED_SLOTS
    }

    /// Whether the entry at `position` is this key's.
    #[inline]
    fn is_at(&self, position: u64, key: CacheKey<'_>) -> bool {
        let entry = self.entry(position);
        let len =
            ((word(entry, PACKED_AT) & !(HAS_VERSION | HAS_CHANGED)) >> KEY_LEN_SHIFT) as usize;
        entry[SET_AT..HEADER] == key.set.to_ne_bytes() && entry[HEADER..HEADER + len] == *key.key
    }

    /// The slots with this hash's tag whose entries the ring has not overwritten.
    #[inline]
    fn candidates(&self, hash: u64) -> impl Iterator<Item = Candidate> {
        let slots = &self.buckets()[self.bucket_of(hash)];
        // A bit for each slot, so that comparing the tags takes no branch.
        let mut matches = 0u32;
        for (slot, bits) in slots.iter().enumerate() {
            matches |= u32::from(bits >> TAG_SHIFT == hash & TAG_MASK) << slot;
        }
        let next = move || {
            if matches == 0 {
                return None;
            }
            let slot = matches.trailing_zeros() as usize;
            matches &= matches - 1;
            let position = slots[slot] & POSITION_MASK;
            Some(Candidate { slot, position })
        };
        std::iter::from_fn(next).filter(|candidate| self.head - candidate.position < self.ring_len)
    }

    /// The ring from the entry at `position` on.
    #[inline]
    fn entry(&self, position: u64) -> &[u8] {
        let age = (self.head - position) as usize;
        let wrap = if age > self.head_at {
            self.ring_len as usize
        } else {
            0
        };
        &self.ring[self.head_at + wrap - age..]
    }

    /// Scales the hash to the number of buckets, so that its highest bits decide.
    #[inline]
    fn bucket_of(&self, hash: u64) -> usize {
        let buckets = self.index.len() / size_of::<Bucket>();
        ((u128::from(hash) * buckets as u128) >> u64::BITS) as usize
    }

    #[inline]
    fn buckets(&self) -> &[Bucket] {
        bytemuck::cast_slice(&self.index)
    }

    fn buckets_mut(&mut self) -> &mut [Bucket] {
        bytemuck::cast_slice_mut(&mut self.index)
    }
}

/// An empty slot counts as the oldest.
#[inline]
fn oldest_slot(slots: &Bucket) -> usize {
    let oldest = (0..slots.len()).min_by_key(|&slot| slots[slot] & POSITION_MASK);
    oldest.unwrap_or_default()
}

/// `entry` has exactly the length that is needed.
#[inline]
fn encode_entry(entry: &mut [u8], key: CacheKey<'_>, cached: &Cached<'_>) {
    let key_end = HEADER + key.key.len();
    let mut packed = cached.expires_at.min(LAST_TIME) | (key.key.len() as u64) << KEY_LEN_SHIFT;
    if let Some(version) = &cached.version {
        packed |= HAS_VERSION;
        if cached.has_changed {
            packed |= HAS_CHANGED;
        }
        let (len, bytes) = entry[key_end..].split_at_mut(VERSION_LEN_BYTES);
        len.copy_from_slice(&(version.len() as u16).to_ne_bytes());
        bytes.copy_from_slice(version);
    }
    entry[..PACKED_AT].copy_from_slice(&RetryId::to_stored(cached.retry_id).to_ne_bytes());
    entry[PACKED_AT..SET_AT].copy_from_slice(&packed.to_ne_bytes());
    entry[SET_AT..HEADER].copy_from_slice(&key.set.to_ne_bytes());
    entry[HEADER..key_end].copy_from_slice(key.key);
}

#[inline]
fn decode_entry(entry: &[u8], key_len: usize) -> Cached<'_> {
    let packed = word(entry, PACKED_AT);
    let mut version = None;
    if packed & HAS_VERSION != 0 {
        let rest = &entry[HEADER + key_len..];
        let len = u16::from_ne_bytes([rest[0], rest[1]]);
        version = Some(rest[VERSION_LEN_BYTES..][..len.into()].into());
    }
    Cached {
        retry_id: RetryId::from_stored(word(entry, 0)),
        expires_at: packed & LAST_TIME,
        version,
        has_changed: packed & HAS_CHANGED != 0,
    }
}

#[inline]
fn word(entry: &[u8], at: usize) -> u64 {
    bytemuck::pod_read_unaligned(&entry[at..at + 8])
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn get(cache: &Ring, key: CacheKey<'_>) -> Option<Hit<'static>> {
        let mut found = None;
        cache.get_each(
            key.set,
            &[Probe {
                hash: key.hash,
                index: 0,
            }],
            |_| key.key,
            |_, Hit { cached, fading }| {
                let cached = cached.into_owned();
                found = Some(Hit { cached, fading });
            },
        );
        found
    }

    #[test]
    fn a_hit_is_always_the_last_put_even_when_hashes_collide_and_positions_wrap() {
        let mut cache = Ring::new(0).unwrap();
        cache.head = POSITION_MASK - 1_000_000;
        let mut truth = HashMap::new();
        let mut hits = 0;
        let mut rng = fastrand::Rng::with_seed(7);
        for step in 1..100_000 {
            let set = rng.u32(0..2);
            let number = rng.u64(0..200);
            let text = number
                .to_string()
                .repeat(1 + (number as usize % 50).pow(2) / 3);
            let key = CacheKey {
                set,
                hash: (number % 40) << 58,
                key: text.as_bytes(),
            };
            if let Some(hit) = get(&cache, key) {
                assert_eq!(Some(hit.cached), truth[&(set, number)]);
                hits += 1;
            }
            let cached = Cached {
                retry_id: RetryId::from_stored(step),
                expires_at: step,
                version: if step % 3 > 0 {
                    Some(vec![step as u8; step as usize % 257].into())
                } else {
                    None
                },
                has_changed: step % 3 == 1,
            };
            let cached = if rng.u8(..) > 40 { Some(cached) } else { None };
            cache.put(key, cached.as_ref());
            truth.insert((set, number), cached);
        }
        assert!(hits > 1000, "{hits}");
    }

    #[test]
    fn a_key_in_use_outlasts_a_stream_of_others() {
        let mut cache = Ring::new(1 << 16).unwrap();
        let cached = Cached {
            retry_id: None,
            expires_at: LAST_TIME,
            version: None,
            has_changed: false,
        };
        let hot = CacheKey {
            set: 0,
            hash: 1,
            key: b"hot",
        };
        cache.put(hot, Some(&cached));
        for number in 0..100_000u64 {
            let key = &[7; 70];
            let hash = crate::model::integer::mix(number, 1);
            let set = number as u32;
            cache.put(CacheKey { set, hash, key }, Some(&cached));
            if number % 4 == 0 && get(&cache, hot).unwrap().fading {
                cache.put(hot, Some(&cached));
            }
        }
    }
}
