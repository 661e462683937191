//! Keys and filters for the tests. A key is a number, hashed as an integer set hashes it.

use std::ops::Range;
use std::sync::Arc;

use firstseen::internals::filter::{LiveFilter, MemoryBudget};
use firstseen::internals::model::integer::mix;
use firstseen::internals::model::sizing::{FilterKind, FilterSpec};

pub const SEED: u64 = 0x5eed_0123_4567_89ab;

pub const APPROXIMATE: [FilterKind; 3] =
    [FilterKind::Bloom, FilterKind::Counting, FilterKind::Cuckoo];

pub const KINDS: [FilterKind; 4] = [
    FilterKind::Bloom,
    FilterKind::Counting,
    FilterKind::Cuckoo,
    FilterKind::Bitmap,
];

pub fn hashes(numbers: impl IntoIterator<Item = u64>) -> Vec<u64> {
    numbers.into_iter().map(|n| mix(n, SEED)).collect()
}

pub fn spec(kind: FilterKind, capacity: u64, fpr: f64) -> FilterSpec {
    FilterSpec {
        kind,
        capacity: Some(capacity),
        fpr: Some(fpr),
        memory: None,
    }
}

pub fn capped(spec: FilterSpec, memory: u64) -> FilterSpec {
    let memory = Some(memory);
    FilterSpec { memory, ..spec }
}

pub fn ample() -> Arc<MemoryBudget> {
    MemoryBudget::new(4 << 30)
}

/// A filter of the keys `0..keys`.
pub fn filled(spec: FilterSpec, keys: u64) -> LiveFilter {
    let filter = LiveFilter::new(spec, SEED, &ample()).unwrap();
    filter.insert(&hashes(0..keys));
    filter
}

/// Rebuilds from a store that holds these keys.
pub fn rebuild(filter: &LiveFilter, stored: Range<u64>) -> bool {
    (filter.begin_rebuild(stored.end - stored.start)).is_some_and(|rebuild| {
        rebuild.feed(&hashes(stored));
        filter.finish_rebuild(rebuild)
    })
}

/// Rebuilds for as long as the filter asks, as an engine does, and returns how often that was.
pub fn settle(filter: &LiveFilter, stored: Range<u64>) -> u32 {
    let mut rebuilds = 0;
    while filter.wants_rebuild(stored.end - stored.start) {
        rebuild(filter, stored.clone());
        rebuilds += 1;
        assert!(rebuilds < 4, "it asks for rebuilds without end");
    }
    rebuilds
}

/// Adds the keys `0..keys` in batches, settling after each, and returns the number of rebuilds.
pub fn load(filter: &LiveFilter, keys: u64, batch: u64) -> u32 {
    let step = |end| {
        filter.insert(&hashes(end - batch..end));
        settle(filter, 0..end)
    };
    (1..=keys / batch).map(|n| step(n * batch)).sum()
}

pub fn positives(filter: &LiveFilter, keys: Range<u64>) -> u64 {
    let answers = filter.contains(&hashes(keys)).expect("a complete filter");
    answers.into_iter().map(u64::from).sum()
}

#[track_caller]
pub fn assert_holds(filter: &LiveFilter, keys: Range<u64>) {
    assert_eq!(positives(filter, keys.clone()), keys.end - keys.start);
}

/// The share of 200,000 absent keys that the filter lets through.
pub fn measured_rate(filter: &LiveFilter) -> f64 {
    const FIRST: u64 = 1 << 40;
    positives(filter, FIRST..FIRST + 200_000) as f64 / 200_000.0
}

/// Within four standard deviations of such a measurement, and 3% for the model.
#[track_caller]
pub fn assert_agrees(measured: f64, expected: f64) {
    let slack = 4.0 * (expected / 200_000.0).sqrt() + 0.03 * expected;
    assert!(
        (measured - expected).abs() <= slack,
        "measured {measured}, expected {expected}"
    );
}
