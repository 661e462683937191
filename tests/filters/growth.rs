//! Past capacity, at a memory cap, and within the budget.

use firstseen::internals::filter::{LiveFilter, MemoryBudget};
use firstseen::internals::model::sizing::{FilterKind::*, FilterSpec};

use super::kit::*;

#[test]
fn layers_stay_under_twice_the_target_and_merge_back_to_it() {
    let filter = filled(spec(Bloom, 1000, 0.01), 64_000);
    let (layered, measured) = (filter.stats(64_000), measured_rate(&filter));
    assert!(layered.layers > 3 && layered.capacity >= 64_000 && layered.rebuilding);
    assert!(measured < 0.02, "{measured}");
    assert_agrees(measured, layered.estimated_fpr);
    assert_holds(&filter, 0..64_000);

    assert_eq!(settle(&filter, 0..64_000), 1);
    let merged = filter.stats(64_000);
    assert_eq!((merged.layers, merged.capacity), (1, 128_000));
    assert!(measured_rate(&filter) < 0.01);
    assert_holds(&filter, 0..64_000);
}

#[test]
fn a_growing_set_needs_one_scan_for_each_doubling() {
    for kind in APPROXIMATE {
        let filter = filled(spec(kind, 1000, 0.01), 0);
        assert_eq!(load(&filter, 64_000, 100), 6, "{kind:?}");
        assert_holds(&filter, 0..64_000);
        assert!(measured_rate(&filter) < 0.0105, "{kind:?}");
    }
}

#[test]
fn keys_that_are_inserted_twice_add_no_layer() {
    let filter = filled(spec(Bloom, 1000, 0.01), 900);
    filter.insert(&hashes(0..900));
    assert_eq!(filter.stats(900).layers, 1);
}

#[test]
fn at_a_memory_cap_the_rate_rises_and_rebuilds_stop() {
    for (kind, cap) in [(Bloom, 10_000), (Counting, 40_000), (Cuckoo, 44_000)] {
        let filter = filled(capped(spec(kind, 1000, 0.01), cap), 0);
        assert!(load(&filter, 40_000, 100) <= 8, "{kind:?}");
        let stats = filter.stats(40_000);
        assert!(
            (cap * 8 / 10..=cap).contains(&stats.memory_bytes),
            "{stats:?}"
        );
        assert!(stats.estimated_fpr > 0.02 && !stats.rebuilding, "{stats:?}");
        assert_agrees(measured_rate(&filter), stats.estimated_fpr);
        assert_holds(&filter, 0..40_000);
    }
}

#[test]
fn a_filter_that_has_all_its_memory_never_changes_shape() {
    let spec = FilterSpec {
        fpr: None,
        ..capped(spec(Bloom, 1000, 0.5), 1200)
    };
    let filter = filled(spec, 0);
    assert_eq!(load(&filter, 20_000, 100), 0);
    let stats = filter.stats(20_000);
    assert_eq!((stats.m, stats.layers), (Some(9600), 1));
    assert!((0.9..=1.0).contains(&stats.estimated_fpr));
}

#[test]
fn the_budget_holds_and_is_given_back() {
    for kind in KINDS {
        let budget = MemoryBudget::new(12_000);
        let filter = LiveFilter::new(spec(kind, 1000, 0.01), SEED, &budget).unwrap();
        assert!(load(&filter, 100_000, 500) <= 8, "{kind:?}");
        assert_eq!(budget.used(), filter.stats(100_000).memory_bytes);
        assert!(budget.used() <= 12_000);
        assert_eq!(filter.is_complete(), matches!(kind, Bloom | Counting));
        drop(filter);
        assert_eq!(budget.used(), 0);
    }
}

#[test]
fn a_growing_filter_gives_way_to_its_successor_only_once() {
    for bytes in (20_000..40_000).step_by(1000) {
        let budget = MemoryBudget::new(bytes);
        let filter = LiveFilter::new(spec(Bloom, 1000, 0.01), SEED, &budget).unwrap();
        let mut gaps = 0;
        // Up to a little past the most that the budget holds at the target rate.
        for stored in (100..bytes * 8 / 10).step_by(100) {
            filter.insert(&hashes(stored - 100..stored));
            if filter.wants_rebuild(stored) {
                let rebuild = filter.begin_rebuild(stored).unwrap();
                gaps += u32::from(!filter.is_complete());
                rebuild.feed(&hashes(0..stored));
                assert!(filter.finish_rebuild(rebuild));
            }
        }
        assert!(gaps <= 1, "{gaps} gaps in {bytes} bytes");
    }
}

#[test]
fn a_filter_that_cannot_grow_takes_fewer_hash_functions() {
    let budget = MemoryBudget::new(14_000);
    let filter = LiveFilter::new(spec(Bloom, 10_000, 0.01), SEED, &budget).unwrap();
    assert!(load(&filter, 50_000, 500) <= 4);
    // The best is 0.41, and with its first seven the rate would be over 0.8.
    assert!(filter.stats(50_000).estimated_fpr < 1.5 * 0.41);
    assert_holds(&filter, 0..50_000);
}

#[test]
fn a_set_that_would_not_fit_is_refused_until_another_goes() {
    let (budget, large) = (MemoryBudget::new(2_000_000), spec(Bloom, 1_000_000, 0.01));
    let first = LiveFilter::new(large, SEED, &budget).unwrap();
    assert!(LiveFilter::new(large, SEED, &budget).is_err());
    assert_eq!(first.check_spec(spec(Bloom, 1_500_000, 0.01)), Ok(()));
    assert!(first.check_spec(spec(Bloom, 2_000_000, 0.01)).is_err());
    drop(first);
    assert!(LiveFilter::new(large, SEED, &budget).is_ok());
}

#[test]
fn a_stored_set_gets_the_best_filter_that_a_shrunken_budget_allows() {
    let stored = spec(Bloom, 1_000_000, 0.01);
    let filter = LiveFilter::incomplete(stored, SEED, &MemoryBudget::new(10_000));
    assert_eq!(settle(&filter, 0..20_000), 1);
    // An eighth is left for other sets.
    let stats = filter.stats(20_000);
    assert_eq!((stats.k, stats.memory_bytes), (Some(2), 8744));
    assert_holds(&filter, 0..20_000);

    let filter = LiveFilter::incomplete(stored, SEED, &MemoryBudget::new(0));
    assert_eq!(settle(&filter, 0..20_000), 0);
    filter.request_rebuild();
    assert_eq!(settle(&filter, 0..20_000), 1);
    assert_eq!(filter.contains(&[1]), None);
}

#[test]
fn a_failed_cuckoo_insert_makes_it_incomplete_until_a_rebuild() {
    let filter = filled(spec(Cuckoo, 1000, 0.01), 2000);
    assert_eq!(filter.contains(&hashes(0..1)), None);
    assert_eq!(settle(&filter, 0..2000), 1);
    assert_holds(&filter, 0..2000);
}

#[test]
fn a_cuckoo_filter_holds_its_capacity_at_any_size() {
    for capacity in (1..300).chain([2047, 2048, 4096, 10_000, 140_000]) {
        let filter = filled(spec(Cuckoo, capacity, 0.2), capacity);
        assert_holds(&filter, 0..capacity);
    }
}

#[test]
fn a_full_bitmap_waits_for_fewer_rows_or_more_memory() {
    let (budget, limited) = (ample(), capped(spec(Bitmap, 1, 0.5), 100_000));
    let filter = LiveFilter::new(limited, SEED, &budget).unwrap();
    filter.insert(&hashes(0..500_000));
    assert!(filter.is_complete());
    filter.insert(&hashes((1..1000).map(|n| n << 32)));
    assert_eq!((filter.contains(&[1]), budget.used()), (None, 0));
    assert!(!filter.wants_rebuild(501_000));
    assert!(filter.wants_rebuild(1000));
    filter.set_spec(capped(limited, 1_000_000));
    assert!(filter.wants_rebuild(501_000));
}

#[test]
fn a_bitmap_that_overflows_in_its_rebuild_is_not_tried_again() {
    let filter = LiveFilter::incomplete(capped(spec(Bitmap, 1, 0.5), 10_000), SEED, &ample());
    let rebuild = filter.begin_rebuild(1000).unwrap();
    rebuild.feed(&hashes((0..1000).map(|n| n << 32)));
    assert!(rebuild.is_futile() && !filter.finish_rebuild(rebuild));
    assert!(!filter.is_complete() && !filter.wants_rebuild(1000));
}
