use firstseen::Result;
use firstseen::internals::filter::{LiveFilter, MemoryBudget};
use firstseen::internals::model::sizing::{FilterKind::*, FilterSpec};
use xxhash_rust::xxh3::xxh3_64;

use super::kit::*;

const NONCE: u64 = 77;

fn saved(filter: &LiveFilter) -> Vec<u8> {
    let mut bytes = Vec::new();
    assert!(filter.save(NONCE, &mut bytes).unwrap());
    bytes
}

fn restarted(spec: FilterSpec) -> LiveFilter {
    LiveFilter::incomplete(spec, SEED, &ample())
}

fn load_saved_filter(filter: &LiveFilter, nonce: u64, mut bytes: &[u8]) -> Result<()> {
    let mut rebuild = filter.begin_load(nonce, &mut bytes)?;
    let loaded = rebuild.load(&mut bytes);
    assert_eq!(filter.finish_rebuild(rebuild), loaded.is_ok());
    loaded
}

#[track_caller]
fn assert_discarded(filter: &LiveFilter, nonce: u64, bytes: &[u8]) {
    assert!(load_saved_filter(filter, nonce, bytes).is_err());
    assert!(!filter.is_complete() && filter.wants_rebuild(1));
}

/// Changes one word of a one-layer saved filter's header, and makes both checksums good again.
fn with_word(mut bytes: Vec<u8>, index: usize, word: u64) -> Vec<u8> {
    bytes[index * 8..][..8].copy_from_slice(&word.to_le_bytes());
    for at in [14 * 8, bytes.len() - 8] {
        let checksum = xxh3_64(&bytes[..at]);
        bytes[at..][..8].copy_from_slice(&checksum.to_le_bytes());
    }
    bytes
}

#[test]
fn a_loaded_filter_answers_and_reports_as_the_saved_one_did() {
    let specs = KINDS.map(|kind| spec(kind, 80_000, 0.05));
    for spec in specs.into_iter().chain([spec(Bloom, 1000, 0.05)]) {
        let (before, after) = (filled(spec, 70_000), restarted(spec));
        load_saved_filter(&after, NONCE, &saved(&before)).unwrap();
        let keys = hashes(0..100_000);
        assert_eq!(after.contains(&keys), before.contains(&keys));
        let report = |filter: &LiveFilter| format!("{:?}", filter.stats(70_000));
        assert_eq!(report(&after), report(&before));
    }
}

#[test]
fn keys_inserted_during_a_load_are_kept_and_can_be_removed() {
    for kind in KINDS {
        let spec = spec(kind, 20_000, 0.01);
        let (bytes, filter) = (saved(&filled(spec, 10_000)), restarted(spec));
        let mut from = &bytes[..];
        let mut rebuild = filter.begin_load(NONCE, &mut from).unwrap();
        filter.insert(&hashes(10_000..15_000));
        rebuild.load(&mut from).unwrap();
        filter.insert(&hashes(15_000..20_000));
        assert!(!filter.is_complete() && filter.finish_rebuild(rebuild));
        assert_holds(&filter, 0..20_000);
        let at_once = filled(spec, 20_000).stats(20_000);
        assert_eq!(filter.stats(20_000).fill_ratio, at_once.fill_ratio);
        filter.remove(&hashes(0..12_000));
        assert_holds(&filter, 12_000..20_000);
    }
}

#[test]
fn a_saved_filter_of_another_moment_set_or_spec_is_discarded() {
    let ours = spec(Bloom, 1000, 0.01);
    let bytes = saved(&filled(ours, 100));
    assert_discarded(&restarted(ours), NONCE + 1, &bytes);
    assert_discarded(&restarted(spec(Bloom, 1000, 0.02)), NONCE, &bytes);
    assert_discarded(&restarted(spec(Counting, 1000, 0.01)), NONCE, &bytes);
    let reseeded = LiveFilter::incomplete(ours, SEED + 1, &ample());
    assert_discarded(&reseeded, NONCE, &bytes);
    let cramped = LiveFilter::incomplete(ours, SEED, &MemoryBudget::new(500));
    assert_discarded(&cramped, NONCE, &bytes);
}

#[test]
fn every_cut_and_every_flipped_byte_is_noticed() {
    for kind in KINDS {
        let spec = spec(kind, 100, 0.01);
        let (bytes, budget) = (saved(&filled(spec, 100)), ample());
        let filter = LiveFilter::incomplete(spec, SEED, &budget);
        for at in 0..bytes.len() {
            assert_discarded(&filter, NONCE, &bytes[..at]);
            let mut damaged = bytes.clone();
            damaged[at] ^= 1 << (at % 8);
            assert_discarded(&filter, NONCE, &damaged);
        }
        assert_eq!(budget.used(), 0);
    }
}

#[test]
fn senseless_parameters_are_discarded_even_under_good_checksums() {
    let (layers, capacity, size, shards, k, keys) = (8, 9, 10, 11, 12, 13);
    for kind in APPROXIMATE {
        let spec = spec(kind, 1000, 0.01);
        let bytes = saved(&filled(spec, 100));
        assert_eq!(with_word(bytes.clone(), keys, 100), bytes);
        let zeros = [layers, capacity, size, shards, k].map(|index| (index, 0));
        let huge = [layers, capacity, size, shards, k, keys].map(|index| (index, u64::MAX));
        let odd = [(k, 65), (shards, 3), (shards, 128), (size, 1 << 49)];
        for (index, word) in zeros.into_iter().chain(huge).chain(odd) {
            let filter = restarted(spec);
            assert_discarded(&filter, NONCE, &with_word(bytes.clone(), index, word));
            assert_eq!(settle(&filter, 0..100), 1);
            assert_holds(&filter, 0..100);
        }
    }
}

#[test]
fn an_incomplete_filter_saves_nothing_and_an_unread_body_is_not_swapped_in() {
    let spec = spec(Bloom, 1000, 0.01);
    let (filter, mut nothing) = (restarted(spec), Vec::new());
    assert!(!filter.save(NONCE, &mut nothing).unwrap() && nothing.is_empty());
    let bytes = saved(&filled(spec, 100));
    let unread = filter.begin_load(NONCE, &mut &bytes[..]).unwrap();
    assert!(!filter.finish_rebuild(unread) && filter.wants_rebuild(100));
}

/// If this fails, keys probe other cells than saved filters have set: raise the format's version.
#[test]
fn the_format_and_the_probes_are_frozen() {
    let checksums = KINDS.map(|kind| xxh3_64(&saved(&filled(spec(kind, 10_000, 0.01), 5000))));
    assert_eq!(
        checksums,
        [
            9107416360555099354,
            390664559658551854,
            16422518492932473179,
            7710084492987915573
        ]
    );
}
