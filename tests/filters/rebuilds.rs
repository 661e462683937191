use firstseen::internals::filter::{LiveFilter, MemoryBudget};
use firstseen::internals::model::sizing::FilterKind::*;

use super::kit::*;

#[test]
fn an_incomplete_filter_is_not_consulted_until_its_rebuild_has_finished() {
    for kind in KINDS {
        let filter = LiveFilter::incomplete(spec(kind, 1000, 0.01), SEED, &ample());
        let planned = filter.stats(400);
        assert!(planned.rebuilding && !planned.filter_complete);
        assert_eq!((planned.memory_bytes, planned.rebuild_progress), (0, None));

        let rebuild = filter.begin_rebuild(400).unwrap();
        assert!(filter.begin_rebuild(400).is_none() && !filter.wants_rebuild(400));
        rebuild.feed(&hashes(0..100));
        filter.insert(&hashes(400..500));
        assert_eq!(filter.stats(500).rebuild_progress, Some(0.25));
        assert_eq!(filter.contains(&hashes(0..1)), None);
        rebuild.feed(&hashes(100..400));

        assert!(filter.finish_rebuild(rebuild));
        assert_holds(&filter, 0..500);
        let built = filter.stats(500);
        assert_eq!((built.m, built.k), (planned.m, planned.k));
        assert!(built.filter_complete && !built.rebuilding);
    }
}

#[test]
fn a_removal_leaves_an_unfinished_filter_alone() {
    for kind in [Counting, Cuckoo] {
        let filter = filled(spec(kind, 1000, 0.3), 1000);
        let rebuild = filter.begin_rebuild(1000).unwrap();
        rebuild.feed(&hashes(0..500));
        filter.remove(&hashes(500..1000));
        assert!(filter.finish_rebuild(rebuild));
        assert_holds(&filter, 0..500);
    }
}

#[test]
fn invalidating_abandons_a_rebuild_but_not_the_one_after_it() {
    let filter = filled(spec(Bloom, 1000, 0.01), 10);
    let abandoned = filter.begin_rebuild(10).unwrap();
    filter.invalidate();
    assert!(!filter.is_complete() && filter.wants_rebuild(10) && abandoned.is_futile());
    let later = filter.begin_rebuild(10).unwrap();
    assert!(!filter.finish_rebuild(abandoned) && !filter.is_complete());
    assert!(filter.finish_rebuild(later));
}

#[test]
fn a_dropped_rebuild_frees_its_memory_and_leaves_the_request_standing() {
    let budget = ample();
    let filter = LiveFilter::new(spec(Bloom, 1000, 0.01), SEED, &budget).unwrap();
    let one = budget.used();
    filter.request_rebuild();
    assert!(filter.stats(0).rebuilding);
    let rebuild = filter.begin_rebuild(0).unwrap();
    assert_eq!(budget.used(), 2 * one);
    drop(rebuild);
    assert_eq!(budget.used(), one);
    assert_eq!(settle(&filter, 0..0), 1);
}

#[test]
fn the_current_filter_goes_first_if_the_budget_cannot_hold_both() {
    let budget = MemoryBudget::new(2000);
    let filter = LiveFilter::new(spec(Bloom, 1000, 0.01), SEED, &budget).unwrap();
    let rebuild = filter.begin_rebuild(0).unwrap();
    assert!(!filter.is_complete());
    assert!(filter.finish_rebuild(rebuild) && filter.is_complete());
}

#[test]
fn the_old_filter_serves_while_any_kind_changes_into_any_other() {
    for (from, to) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        let filter = filled(spec(from, 1000, 0.01), 800);
        filter.set_spec(spec(to, 1000, 0.01));
        assert_holds(&filter, 0..800);
        assert_eq!(settle(&filter, 0..800), u32::from(from != to));
        assert_eq!(filter.stats(800).filter, to);
        assert_holds(&filter, 0..800);
    }
}

#[test]
fn a_change_during_a_rebuild_gets_another() {
    let filter = filled(spec(Bloom, 1000, 0.01), 0);
    let rebuild = filter.begin_rebuild(0).unwrap();
    filter.set_spec(spec(Bloom, 5000, 0.01));
    assert!(filter.finish_rebuild(rebuild));
    assert_eq!(settle(&filter, 0..0), 1);
    assert_eq!(filter.stats(0).capacity, 5000);
}

#[test]
fn a_lower_cap_holds_even_if_no_filter_fits_under_it() {
    for kind in [Cuckoo, Bitmap] {
        let filter = filled(spec(Bloom, 50_000, 0.01), 50_000);
        filter.set_spec(capped(spec(kind, 100, 0.01), 1000));
        assert_eq!(settle(&filter, 0..50_000), 1);
        let stats = filter.stats(50_000);
        assert_eq!((stats.filter, stats.memory_bytes), (kind, 0));
    }
}

#[test]
fn churn_in_a_bloom_filter_brings_occasional_rebuilds_that_keep_the_rate() {
    let growing = spec(Bloom, 10_000, 0.01);
    for (spec, most) in [(growing, 10), (capped(growing, 12_100), 40)] {
        let filter = filled(spec, 9900);
        let mut rebuilds = 0;
        for start in (100..=100_000).step_by(100) {
            filter.remove(&hashes(start - 100..start));
            filter.insert(&hashes(start + 9800..start + 9900));
            rebuilds += settle(&filter, start..start + 9900);
            assert!(filter.stats(9900).estimated_fpr < 0.035);
        }
        assert!((2..=most).contains(&rebuilds), "{rebuilds} for {spec:?}");
        assert_holds(&filter, 100_000..109_900);
    }
}

#[test]
fn stale_keys_alone_bring_a_rebuild_only_once_the_rate_is_well_past_the_target() {
    let spec = capped(spec(Bloom, 1000, 0.01), 1200);
    for (inserted, rebuilds) in [(1000, 0), (3000, 1)] {
        let filter = filled(spec, inserted);
        filter.remove(&hashes(500..inserted));
        assert_eq!(settle(&filter, 0..500), rebuilds);
        assert!(measured_rate(&filter) < 0.012);
    }
}
