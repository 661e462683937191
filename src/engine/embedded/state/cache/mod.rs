//! The hot cache: whole keys with their retry id, expiry and version, in a fixed number of bytes.
//!
//! It is cut into shards by hash, and a batch takes each shard's lock once.

mod ring;

use parking_lot::RwLock;

use self::ring::{Hit, Ring};
use crate::Result;
use crate::engine::embedded::schema::SetId;
pub use ring::{CacheKey, Cached};

const MIN_SHARD_BYTES: u64 = 1 << 20;

/// A change holds a lock for at most this many keys, so that reads go on in between.
const STEP_KEYS: usize = 256;

pub struct HotCache(Box<[Shard]>);

/// Alone on its cache lines.
#[repr(align(64))]
struct Shard(RwLock<Ring>);

impl HotCache {
    /// A cache of at most `budget` bytes, but never under a few pages, with about `shards` locks.
    pub fn new(budget: u64, shards: usize) -> Result<Self> {
        let shards = 1 << (budget / MIN_SHARD_BYTES).clamp(1, shards as u64).ilog2();
        let shard = |_| Ok(Shard(Ring::new(budget / shards)?.into()));
        (0..shards).map(shard).collect::<Result<_>>().map(Self)
    }

    pub fn memory_bytes(&self) -> u64 {
        self.0
            .iter()
            .map(|shard| shard.0.read().memory_bytes())
            .sum()
    }

    /// Looks up many keys, calling `found` with the index in `hashes` of each hit.
    pub fn get_each<'a>(
        &self,
        set: SetId,
        hashes: &[u64],
        key: impl Fn(usize) -> &'a [u8],
        mut found: impl FnMut(usize, Hit<'_>),
    ) {
        self.by_shard(hashes.iter().copied(), |ring, hashes| {
            ring.read().get_each(set, hashes, &key, &mut found);
        });
    }

    /// Calls `change` with each index below `count`, while it holds the ring for that one's hash.
    pub fn change_each(
        &self,
        count: usize,
        hash: impl Fn(usize) -> u64,
        mut change: impl FnMut(&mut Ring, usize),
    ) {
        self.by_shard((0..count).map(hash), |ring, hashes| {
            for step in hashes.chunks(STEP_KEYS) {
                let mut ring = ring.write();
                step.iter().for_each(|&(hash, _)| ring.prefetch(hash));
                step.iter().for_each(|&(_, index)| change(&mut ring, index));
            }
        });
    }

    /// Visits each shard with its hashes and their indexes.
    #[inline]
    fn by_shard(
        &self,
        hashes: impl Iterator<Item = u64>,
        mut visit: impl FnMut(&RwLock<Ring>, &[(u64, usize)]),
    ) {
        // A ring uses the lowest bits and the highest.
        let shard = |key: &(u64, usize)| (key.0 >> 24) as usize & (self.0.len() - 1);
        let mut hashes = Vec::from_iter(hashes.zip(0..));
        if let ([only], [_, ..]) = (&*self.0, &*hashes) {
            return visit(&only.0, &hashes);
        }
        hashes.sort_unstable_by_key(shard);
        for keys in hashes.chunk_by(|a, b| shard(a) == shard(b)) {
            visit(&self.0[shard(&keys[0])].0, keys);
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
            let (hash, key) = (hashes[2 * nth], &keys[2 * nth]);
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
        assert_eq!(cache.0.len(), 4);
        assert_eq!(
            found,
            Vec::from_iter((0..1000).map(|n| (n % 2 == 0).then_some(n)))
        );
    }
}
