//! The hot cache: whole keys with their retry id, expiry and version, in a fixed number of bytes.
//!
//! The cache is cut into shards by hash, and a batch takes each shard's lock once.

mod ring;

use parking_lot::RwLock;

use self::ring::{Hit, Probe};
use crate::Result;
use crate::engine::embedded::schema::SetId;
pub use ring::{CacheKey, Cached, Ring};

const MIN_SHARD_BYTES: u64 = 1 << 20;

/// A change holds a lock for at most this many keys, so that reads go on in between.
const KEYS_PER_LOCK: usize = 256;

/// A shard is chosen by the hash's bits from this one up. A ring uses the lowest and the highest.
const SHARD_SHIFT: u32 = 24;

pub struct HotCache {
    /// Their number is a power of two.
    shards: Box<[Shard]>,
}

/// Aligned so that no two locks share a cache line.
#[repr(align(64))]
struct Shard {
    ring: RwLock<Ring>,
}

impl HotCache {
    /// A cache of at most `budget` bytes, but never under a few pages, with up to `max_shards`
    /// locks.
    pub fn new(budget: u64, max_shards: usize) -> Result<Self> {
        let count = 1
            << (budget / MIN_SHARD_BYTES)
                .clamp(1, max_shards as u64)
                .ilog2();
        let mut shards = Vec::new();
        for _ in 0..count {
            let ring = RwLock::new(Ring::new(budget / count)?);
            shards.push(Shard { ring });
        }
        Ok(Self {
            shards: shards.into(),
        })
    }

    pub fn memory_bytes(&self) -> u64 {
        let bytes = |shard: &Shard| shard.ring.read().memory_bytes();
        self.shards.iter().map(bytes).sum()
    }

    /// Looks up many keys, calling `found` with the index in `hashes` of each hit.
    pub fn get_each<'a>(
        &self,
        set: SetId,
        hashes: &[u64],
        key: impl Fn(usize) -> &'a [u8],
        mut found: impl FnMut(usize, Hit<'_>),
    ) {
        self.by_shard(hashes.iter().copied(), |ring, probes| {
            ring.read().get_each(set, probes, &key, &mut found);
        });
    }

    /// Calls `change` with each index below `count`, and with the locked ring for its hash.
    pub fn change_each(
        &self,
        count: usize,
        hash: impl Fn(usize) -> u64,
        mut change: impl FnMut(&mut Ring, usize),
    ) {
        self.by_shard((0..count).map(hash), |ring, probes| {
            for chunk in probes.chunks(KEYS_PER_LOCK) {
                let mut ring = ring.write();
                ring.prefetch_buckets(chunk);
                for probe in chunk {
                    change(&mut ring, probe.index);
                }
            }
        });
    }

    /// Visits each shard that some of the hashes belong to, with those hashes.
    #[inline]
    fn by_shard(
        &self,
        hashes: impl Iterator<Item = u64>,
        mut visit: impl FnMut(&RwLock<Ring>, &[Probe]),
    ) {
        let probes = hashes
            .enumerate()
            .map(|(index, hash)| Probe { hash, index });
        let mut probes = Vec::from_iter(probes);
        if probes.is_empty() {
            return;
        }
        if let [only] = &*self.shards {
            return visit(&only.ring, &probes);
        }

        let shard_of =
            |probe: &Probe| (probe.hash >> SHARD_SHIFT) as usize & (self.shards.len() - 1);
        probes.sort_unstable_by_key(shard_of);
        for group in probes.chunk_by(|a, b| shard_of(a) == shard_of(b)) {
            visit(&self.shards[shard_of(&group[0])].ring, group);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_of_a_batch_is_found_in_its_own_shard() {
        let cache = HotCache::new(8 << 20, 5).unwrap();
        let keys = Vec::from_iter((0..1000u64).map(u64::to_le_bytes));
        let hashes = Vec::from_iter((0..1000).map(|n| crate::model::integer::mix(n, 1)));
        let put = |ring: &mut Ring, nth: usize| {
            let hash = hashes[2 * nth];
            let key = &keys[2 * nth];
            let cached = Cached {
                retry_id: None,
                expires_at: 2 * nth as u64,
                version: None,
                has_changed: false,
            };
            ring.put(CacheKey { set: 0, hash, key }, Some(&cached));
        };
        cache.change_each(500, |nth| hashes[2 * nth], put);
        let mut found = vec![None; 1000];
        let note = |index: usize, hit: Hit<'_>| found[index] = Some(hit.cached.expires_at);
        cache.get_each(0, &hashes, |index| &keys[index], note);
        assert_eq!(cache.shards.len(), 4);
        assert_eq!(
            found,
            Vec::from_iter((0..1000).map(|n| if n % 2 == 0 { Some(n) } else { None }))
        );
    }
}
