//! Measured false-positive rates against targets and estimates.

use firstseen::internals::filter::LiveFilter;
use firstseen::internals::model::sizing::{FilterKind::*, FilterSpec};

use super::kit::*;

#[test]
fn at_capacity_each_filter_meets_its_target_and_its_estimate() {
    for kind in APPROXIMATE {
        for (capacity, fpr) in [(150_000, 0.01), (20_000, 0.1), (5000, 0.001), (1000, 0.03)] {
            let filter = filled(spec(kind, capacity, fpr), capacity);
            let (stats, measured) = (filter.stats(capacity), measured_rate(&filter));
            assert_holds(&filter, 0..capacity);
            assert_agrees(measured, stats.estimated_fpr);
            assert!(measured < fpr * 1.15, "{measured} of {stats:?}");
            assert_eq!((stats.layers, stats.rebuilding), (1, false));
        }
    }
}

#[test]
fn a_filter_sized_by_memory_has_the_rate_that_it_reports() {
    for (kind, memory) in [(Bloom, 10_000), (Counting, 40_000), (Cuckoo, 22_000)] {
        let spec = FilterSpec {
            fpr: None,
            ..capped(spec(kind, 20_000, 0.5), memory)
        };
        let filter = filled(spec, 20_000);
        assert_agrees(measured_rate(&filter), filter.stats(20_000).target_fpr);
    }
}

#[test]
fn a_small_filter_reaches_a_very_low_rate() {
    for kind in APPROXIMATE {
        assert_eq!(measured_rate(&filled(spec(kind, 20, 1e-8), 20)), 0.0);
    }
}

#[test]
fn a_bitmap_has_no_false_positives() {
    let filter = filled(spec(Bitmap, 10, 0.5), 0);
    let edges = [u64::MAX, 1 << 32, (1 << 32) - 2];
    filter.insert(&hashes((0..200_000).step_by(2).chain(edges)));
    let answers = filter.contains(&hashes(0..200_000)).unwrap();
    assert!((answers.iter().enumerate()).all(|(n, &present)| present == (n % 2 == 0)));
    assert_eq!(filter.contains(&hashes(edges)).unwrap(), [true; 3]);
    assert_eq!(positives(&filter, u64::MAX - 9..u64::MAX), 0);
    let stats = filter.stats(100_003);
    assert_eq!((stats.m, stats.k, stats.estimated_fpr), (None, None, 0.0));
}

#[test]
fn answers_do_not_depend_on_the_size_of_the_batch() {
    for kind in KINDS {
        let whole = filled(spec(kind, 10_000, 0.2), 6000);
        let keys = hashes(0..12_000);
        for size in [1, 3, 20, 129] {
            let pieces = filled(spec(kind, 10_000, 0.2), 0);
            keys[..6000].chunks(size).for_each(|k| pieces.insert(k));
            let answers = keys.chunks(size).flat_map(|k| pieces.contains(k).unwrap());
            assert_eq!(Some(answers.collect()), whole.contains(&keys));
        }
        whole.insert(&[]);
        assert_eq!(whole.contains(&[]), Some(vec![]));
    }
}

/// Filling such a filter takes minutes, so this fills the part of it that lies past bit 2^32: the
/// last shard, which takes the keys whose hashes start with six ones.
#[test]
fn the_rate_holds_past_four_billion_bits() {
    let filter = LiveFilter::new(spec(Bloom, 3_200_000_000, 0.5), SEED, &ample()).unwrap();
    let m = filter.stats(0).m.unwrap();
    assert!(m / 64 * 63 > 1 << 32);
    let last_shard = |keys| Vec::from_iter(hashes(keys).iter().map(|hash| hash | (63 << 58)));
    let (present, absent) = (last_shard(0..1_000_000), last_shard(2_000_000..2_200_000));
    filter.insert(&present);
    assert!(!filter.contains(&present).unwrap().contains(&false));
    let share = |keys: &[u64]| {
        let answers = filter.contains(keys).unwrap();
        answers.iter().filter(|&&maybe| maybe).count() as f64 / keys.len() as f64
    };
    let stats = filter.stats(1_000_000);
    assert_eq!(stats.k, Some(1));
    assert_agrees(share(&absent), 1e6 / (m / 64) as f64);
    assert_agrees(share(&absent), stats.estimated_fpr * 64.0);
    // Had an index wrapped, the keys would have landed in the first shards.
    assert_eq!(
        share(&Vec::from_iter(absent.iter().map(|h| h << 6 >> 4))),
        0.0
    );
}

#[test]
fn removal_frees_a_place_with_no_rebuild() {
    for kind in [Counting, Cuckoo, Bitmap] {
        let filter = filled(spec(kind, 10_000, 0.01), 10_000);
        for start in (0..50_000).step_by(1000) {
            filter.remove(&hashes(start..start + 1000));
            filter.insert(&hashes(start + 10_000..start + 11_000));
            assert!(!filter.wants_rebuild(10_000), "{kind:?}");
        }
        assert_holds(&filter, 50_000..60_000);
        assert!(positives(&filter, 0..50_000) < 600);
        assert_agrees(measured_rate(&filter), filter.stats(10_000).estimated_fpr);
        filter.remove(&hashes(50_000..60_000));
        assert_eq!(filter.stats(0).fill_ratio, 0.0, "{kind:?}");
    }
}

#[test]
fn a_saturated_counter_stays_saturated() {
    let filter = filled(capped(spec(Counting, 1, 0.01), 8), 500);
    filter.remove(&hashes(1..500));
    assert_holds(&filter, 0..1);
    assert_eq!(filter.stats(1).fill_ratio, 1.0);
}
