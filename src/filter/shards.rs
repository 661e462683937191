//! Lock striping: a batch is grouped by shard, so that each lock is taken once.

use parking_lot::RwLock;

use crate::model::sizing::MAX_SHARDS;

/// How many keys ahead of the current one a batch prefetches.
const LOOKAHEAD: usize = 12;

/// A shard's lock, alone on its cache line.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Stripe<T> {
    pub lock: RwLock<T>,
}

pub(super) fn stripes<T: Default>(shards: u32) -> Box<[Stripe<T>]> {
    debug_assert!(
        shards <= MAX_SHARDS,
        "`visit_by_shard` has a cursor for every shard"
    );
    (0..shards).map(|_| Stripe::default()).collect()
}

/// Maps a hash evenly onto `0..range`, by its high bits.
#[inline(always)]
pub(super) fn scale(hash: u64, range: u64) -> u64 {
    ((u128::from(hash) * u128::from(range)) >> 64) as u64
}

/// The next of a key's hashes: a step of Knuth's 64-bit linear congruential generator. Unlike
/// double hashing, it keeps to the formula in small filters and at low rates.
#[inline(always)]
pub(super) fn rehash(hash: u64) -> u64 {
    const MULTIPLIER: u64 = 6_364_136_223_846_793_005;
    const INCREMENT: u64 = 1_442_695_040_888_963_407;
    hash.wrapping_mul(MULTIPLIER).wrapping_add(INCREMENT)
}

/// Calls `visit` with each hash and its index while holding what `lock` gave for its shard.
/// Prefetching needs no lock, so it runs ahead across shards.
#[inline]
pub(super) fn visit_by_shard<Guard>(
    hashes: &[u64],
    shard_of: impl Fn(u64) -> usize,
    lock: impl Fn(usize) -> Guard,
    prefetch: impl Fn(u64),
    mut visit: impl FnMut(&mut Guard, usize, u64),
) {
    if let [hash] = *hashes {
        return visit(&mut lock(shard_of(hash)), 0, hash);
    }

    // Group the hashes by a counting sort. Each shard's cursor ends where the next shard starts.
    let mut cursors = [0; MAX_SHARDS as usize];
    for &hash in hashes {
        cursors[shard_of(hash)] += 1;
    }
    let mut start = 0;
    for cursor in &mut cursors {
        let count = *cursor;
        *cursor = start;
        start += count;
    }
    let mut grouped = vec![(0, 0); hashes.len()];
    for (index, &hash) in hashes.iter().enumerate() {
        let cursor = &mut cursors[shard_of(hash)];
        grouped[*cursor] = (index, hash);
        *cursor += 1;
    }

    for &(_, hash) in grouped.iter().take(LOOKAHEAD) {
        prefetch(hash);
    }
    let mut at = 0;
    while let Some(&(_, first)) = grouped.get(at) {
        let shard = shard_of(first);
        let mut guard = lock(shard);
        while at < cursors[shard] {
            if let Some(&(_, coming)) = grouped.get(at + LOOKAHEAD) {
                prefetch(coming);
            }
            let (index, hash) = grouped[at];
            visit(&mut guard, index, hash);
            at += 1;
        }
    }
}
