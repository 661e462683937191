//! A saved filter is refused, or gives a filter that works and keeps to its memory.
//!
//! The input alters a real saved filter: one byte picks the kind of filter, two change the length,
//! and the rest are XORed onto what follows the identity. The checksums are then made good.

#![no_main]

use firstseen::internals::filter::{LiveFilter, MemoryBudget};
use firstseen::internals::model::sizing::{FilterKind, FilterSpec};
use xxhash_rust::xxh3::xxh3_64;

const SEED: u64 = 1;
const NONCE: u64 = 2;
const MEMORY: u64 = 1 << 20;
const IDENTITY_BYTES: usize = 64;
const LAYER_BYTES: usize = 40;

fn hashes(first: u64) -> Vec<u64> {
    let numbers = first..first + 60;
    numbers
        .map(|n| xxh3_64(&n.to_le_bytes()) >> (n % 2 * 50))
        .collect()
}

fn spec(choice: u8) -> FilterSpec {
    use FilterKind::*;
    // The second Bloom filter is small enough to have grown layers.
    let (kind, capacity) = match choice % 5 {
        0 => (Bloom, Some(200)),
        1 => (Bloom, Some(10)),
        2 => (Counting, Some(200)),
        3 => (Cuckoo, Some(200)),
        _ => (Bitmap, None),
    };
    FilterSpec {
        kind,
        capacity,
        ..FilterSpec::default()
    }
}

/// Writes the checksum of the bytes before `at` there, if the file is long enough.
fn seal(file: &mut [u8], at: usize) {
    let sum = xxh3_64(&file[..at.min(file.len())]);
    if let Some(place) = file.get_mut(at..at + 8) {
        place.copy_from_slice(&sum.to_le_bytes());
    }
}

fn altered(spec: FilterSpec, growth: i16, noise: &[u8]) -> Vec<u8> {
    let filter = LiveFilter::new(spec, SEED, &MemoryBudget::new(MEMORY)).unwrap();
    filter.insert(&hashes(0));
    let mut file = Vec::new();
    assert!(filter.save(NONCE, &mut file).unwrap());

    let length = file.len().saturating_add_signed(growth.into());
    file.resize(length.max(IDENTITY_BYTES + 8), 0);
    for (byte, noise) in file[IDENTITY_BYTES..].iter_mut().zip(noise) {
        *byte ^= noise;
    }

    let layers = usize::from(file[IDENTITY_BYTES]);
    seal(&mut file, IDENTITY_BYTES + 8 + layers * LAYER_BYTES);
    let end = file.len() - 8;
    seal(&mut file, end);
    file
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, low, high, noise @ ..] = input else {
        return;
    };
    let spec = spec(*choice);
    let growth = i16::from_le_bytes([*low, *high]);
    let mut file = &altered(spec, growth, noise)[..];

    let budget = MemoryBudget::new(MEMORY);
    let filter = LiveFilter::incomplete(spec, SEED, &budget);
    let loaded = filter
        .begin_load(NONCE, &mut file)
        .is_ok_and(|mut rebuild| rebuild.load(&mut file).is_ok() && filter.finish_rebuild(rebuild));
    assert_eq!(loaded, filter.is_complete());
    assert!(loaded || input[1..].iter().any(|byte| *byte != 0));

    let added = hashes(1000);
    filter.insert(&added);
    assert!(
        filter
            .contains(&added)
            .is_none_or(|found| !found.contains(&false))
    );
    filter.remove(&added);
    let stats = filter.stats(60);
    assert!((0.0..=1.0).contains(&stats.estimated_fpr), "{stats:?}");
    assert!((0.0..=1.0).contains(&stats.fill_ratio), "{stats:?}");
    assert!(budget.used() <= MEMORY);
    drop(filter);
    assert_eq!(budget.used(), 0);
});
