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
const POSITION_MASK: u64 = (1 << 48) - 1;

/// The retry id (8 bytes), the expiry (6), the key's length with two flags (2) and the set (4).
/// Then come the key and, if there is one, the version after its length (2).
const HEADER: usize = 20;
const HAS_VERSION: u64 = 1 << 63;
const HAS_CHANGED: u64 = 1 << 62;

/// For how many keys at once the buckets, and then the entries, are prefetched.
const STEP: usize = 16;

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
    /// Where the next entry goes.
    head: u64,
    /// The same, within the ring.
    head_at: usize,
}

impl Ring {
    /// The longest key that is cached.
    const MAX_KEY: usize = 2048;

    /// A cache of at most `budget` bytes, but never under a few pages.
    pub fn new(budget: u64) -> Result<Self> {
        // One slot for each 64 bytes of the ring.
        let ring_len = (budget / 9 * 8).max(8192) as usize / 512 * 512;
        Ok(Self {
            index: zeroed(ring_len / 8)?,
            ring: zeroed(ring_len + HEADER + Self::MAX_KEY + 2 + MAX_VERSION_BYTES)?,
            ring_len: ring_len as u64,
            head: ring_len as u64,
            head_at: 0,
        })
    }

    pub fn memory_bytes(&self) -> u64 {
        self.ring_len + self.index.len() as u64
    }

    /// Looks up many keys, each given as its hash and its index, and calls `found` for each hit.
    pub fn get_each<'a>(
        &self,
        set: SetId,
        hashes: &[(u64, usize)],
        key: impl Fn(usize) -> &'a [u8],
        mut found: impl FnMut(usize, Hit<'_>),
    ) {
        let fetch_buckets = |step: &[(u64, usize)]| step.iter().for_each(|it| self.prefetch(it.0));
        let mut later_steps = hashes.chunks(STEP);
        later_steps.next().inspect(|first| fetch_buckets(first));
        for step in hashes.chunks(STEP) {
            let (mut tagged, mut count) = ([(0, 0, 0); STEP], 0);
            for &(hash, index) in step {
                // A second key with this tag is rare, and only misses the cache.
                if let Some((_, position)) = self.tagged(hash).next() {
                    prefetch(self.entry(position), 0);
                    prefetch(self.entry(position), 64);
                    (tagged[count], count) = ((hash, index, position), count + 1);
                }
            }
            later_steps.next().inspect(|next| fetch_buckets(next));
            for &(hash, index, position) in &tagged[..count] {
                let key = key(index);
                if !self.is_at(position, CacheKey { set, hash, key }) {
                    continue;
                }
                let entry = self.entry(position);
                let (expiry, rest) = (word(entry, 8), &entry[HEADER + key.len()..]);
                let version = || &rest[2..][..u16::from_ne_bytes([rest[0], rest[1]]).into()];
                let cached = Cached {
                    retry_id: RetryId::from_stored(word(entry, 0)),
                    expires_at: expiry & LAST_TIME,
                    version: (expiry & HAS_VERSION != 0).then(|| version().into()),
                    has_changed: expiry & HAS_CHANGED != 0,
                };
                let fading = self.is_fading(hash, position);
                found(index, Hit { cached, fading });
            }
        }
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        prefetch(self.buckets(), self.bucket_of(hash));
    }

    /// Sets a key's entry, or with `None` forgets it.
    pub fn put(&mut self, key: CacheKey<'_>, cached: Option<&Cached<'_>>) {
        let bucket = self.bucket_of(key.hash);
        let present = self
            .tagged(key.hash)
            .find(|it| self.is_at(it.1, key))
            .map(|(slot, _)| slot);
        let Some(cached) = cached.filter(|_| key.key.len() <= Self::MAX_KEY) else {
            if let Some(slot) = present {
                self.buckets_mut()[bucket][slot] = 0;
            }
            return;
        };
        let key_end = HEADER + key.key.len();
        let len = key_end
            + cached
                .version
                .as_ref()
                .map_or(0, |version| 2 + version.len());
        if self.head + len as u64 > POSITION_MASK {
            self.index.fill(0);
            (self.head, self.head_at) = (self.ring_len, 0);
        }
        let start = self.head_at;
        let entry = &mut self.ring[start..start + len];
        let mut expiry_and_len = cached.expires_at.min(LAST_TIME) | (key.key.len() as u64) << 48;
        if let Some(version) = &cached.version {
            expiry_and_len |= HAS_VERSION | if cached.has_changed { HAS_CHANGED } else { 0 };
            entry[key_end..][..2].copy_from_slice(&(version.len() as u16).to_ne_bytes());
            entry[key_end + 2..].copy_from_slice(version);
        }
        entry[..8].copy_from_slice(&RetryId::to_stored(cached.retry_id).to_ne_bytes());
        entry[8..16].copy_from_slice(&expiry_and_len.to_ne_bytes());
        entry[16..HEADER].copy_from_slice(&key.set.to_ne_bytes());
        entry[HEADER..key_end].copy_from_slice(key.key);

        let new = key.hash << 48 | self.head;
        self.head += len as u64;
        self.head_at += len;
        if self.head_at >= self.ring_len as usize {
            self.head_at -= self.ring_len as usize;
        }
        let slots = &mut self.buckets_mut()[bucket];
        let oldest = || (0..slots.len()).min_by_key(|&slot| slots[slot] & POSITION_MASK);
        slots[present.or_else(oldest).unwrap_or_default()] = new;
    }

    /// Whether the ring, or newer entries in its bucket, will soon push an entry out.
    #[inline]
    fn is_fading(&self, hash: u64, position: u64) -> bool {
        let (age, slots) = (self.head - position, &self.buckets()[self.bucket_of(hash)]);
        let newer = || {
            slots
                .iter()
                .filter(|&slot| slot & POSITION_MASK > position)
                .count()
        };
        age > self.ring_len / 4 * 3 || age > self.ring_len / 8 && newer() >= 6
    }

    #[inline]
    fn is_at(&self, position: u64, key: CacheKey<'_>) -> bool {
        let entry = self.entry(position);
        let len = ((word(entry, 8) & !(HAS_VERSION | HAS_CHANGED)) >> 48) as usize;
        entry[16..HEADER] == key.set.to_ne_bytes() && entry[HEADER..HEADER + len] == *key.key
    }

    /// The slots with this hash's tag whose entries the ring has not overwritten.
    #[inline]
    fn tagged(&self, hash: u64) -> impl Iterator<Item = (usize, u64)> {
        let slots = &self.buckets()[self.bucket_of(hash)];
        let mut matches = 0u32;
        for (slot, bits) in slots.iter().enumerate() {
            matches |= u32::from(bits >> 48 == hash & 0xffff) << slot;
        }
        let next = move || {
            let slot = (matches != 0).then(|| matches.trailing_zeros() as usize)?;
            matches &= matches - 1;
            Some((slot, slots[slot] & POSITION_MASK))
        };
        std::iter::from_fn(next).filter(|&(_, position)| self.head - position < self.ring_len)
    }

    #[inline]
    fn entry(&self, position: u64) -> &[u8] {
        let (age, head) = ((self.head - position) as usize, self.head_at);
        &self.ring[head
            + if age > head {
                self.ring_len as usize
            } else {
                0
            }
            - age..]
    }

    #[inline]
    fn bucket_of(&self, hash: u64) -> usize {
        ((u128::from(hash) * (self.index.len() / size_of::<Bucket>()) as u128) >> 64) as usize
    }

    #[inline]
    fn buckets(&self) -> &[Bucket] {
        bytemuck::cast_slice(&self.index)
    }

    fn buckets_mut(&mut self) -> &mut [Bucket] {
        bytemuck::cast_slice_mut(&mut self.index)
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
            &[(key.hash, 0)],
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
        let (mut truth, mut hits) = (HashMap::new(), 0);
        let mut rng = fastrand::Rng::with_seed(7);
        for step in 1..100_000 {
            let (set, number) = (rng.u32(0..2), rng.u64(0..200));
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
                version: (step % 3 > 0).then(|| vec![step as u8; step as usize % 257].into()),
                has_changed: step % 3 == 1,
            };
            let cached = (rng.u8(..) > 40).then_some(cached);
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
            let (key, hash) = (&[7; 70], crate::model::integer::mix(number, 1));
            let set = number as u32;
            cache.put(CacheKey { set, hash, key }, Some(&cached));
            if number % 4 == 0 && get(&cache, hot).unwrap().fading {
                cache.put(hot, Some(&cached));
            }
        }
    }
}
