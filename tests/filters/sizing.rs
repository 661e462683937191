use firstseen::Error;
use firstseen::internals::filter::{LiveFilter, MemoryBudget};
use firstseen::internals::model::sizing::{FilterKind::*, FilterSpec};
use firstseen::internals::model::sizing::{Sizing, bloom};

use super::kit::*;

fn sizes(capacity: Option<u64>, fpr: Option<f64>, memory: Option<u64>) -> FilterSpec {
    FilterSpec {
        kind: Bloom,
        capacity,
        fpr,
        memory,
    }
}

#[test]
fn a_hundred_million_keys_at_a_given_rate() {
    const N: u64 = 100_000_000;
    assert_eq!(bloom::textbook_m(N, 0.01), 958_505_838);
    assert_eq!((bloom::rate(958_505_838, 7, N) * 1e5).round(), 1004.0);
    assert_eq!(bloom::least_m(N, 7, 0.01), 959_295_472);
    let layout = Sizing::of(spec(Bloom, N, 0.01)).unwrap().layout;
    assert_eq!((layout.k, layout.shards), (7, 64));
    assert_eq!(layout.m(), 959_295_472u64.next_multiple_of(64 * 8));

    assert_eq!(bloom::textbook_m(N, 0.03), 729_844_084);
    assert_eq!(Sizing::of(spec(Bloom, N, 0.03)).unwrap().layout.k, 5);
}

#[test]
fn a_memory_limit_gets_the_k_with_the_lowest_rate() {
    let sizing = Sizing::of(sizes(Some(100_000_000), None, Some(50_000_000))).unwrap();
    assert_eq!((sizing.layout.m(), sizing.layout.k), (400_000_000, 3));
    assert_eq!((sizing.target_fpr * 1e3).round(), 147.0);
    let with_two = bloom::rate(400_000_000, 2, 100_000_000);
    assert_eq!((with_two * 1e3).round(), 155.0);
}

#[test]
fn defaults_fill_in_for_missing_sizes() {
    let resolved = |spec| Sizing::of(spec).map(|s| (s.layout.capacity, s.target_fpr));
    assert_eq!(resolved(sizes(None, None, None)), Ok((10_000_000, 0.01)));
    assert_eq!(resolved(sizes(Some(5), None, None)), Ok((5, 0.01)));
    assert_eq!(
        resolved(sizes(None, Some(0.1), None)),
        Ok((10_000_000, 0.1))
    );
    let memory_alone = sizes(None, None, Some(50_000_000));
    assert_eq!(resolved(memory_alone), Ok((41_697_267, 0.01)));
}

#[test]
fn every_accepted_spec_meets_its_rate_within_its_memory() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..30_000 {
        let mut any = |most: f64| (rng.u8(..4) > 0).then(|| 10f64.powf(rng.f64() * most));
        let (capacity, fpr, memory) = (any(16.0), any(13.0), any(16.0));
        let spec = FilterSpec {
            kind: APPROXIMATE[rng.usize(..3)],
            capacity: capacity.map(|n| n as u64),
            fpr: fpr.map(f64::recip),
            memory: memory.map(|n| n as u64),
        };
        let Ok(sizing) = Sizing::of(spec) else {
            continue;
        };
        accepted += 1;
        let layout = sizing.layout;
        assert!(layout.bytes <= sizing.limit, "{sizing:?}");
        let rate = layout.rate(layout.capacity);
        assert!(rate <= sizing.target_fpr * 1.000_001, "{sizing:?}");
        assert!(sizing.target_fpr > 0.0 && sizing.target_fpr < 1.0);

        let room = rng.u64(..1 << 40) >> rng.u32(..40);
        if let Some(refit) = sizing.refit(rng.u64(..) >> rng.u32(..64), rng.bool(), room) {
            assert!(refit.is_sound(), "{refit:?} from {sizing:?}");
            assert!(refit.bytes <= room.min(sizing.limit));
        }
    }
    assert!(accepted > 15_000, "{accepted}");
}

#[test]
fn senseless_sizes_are_refused_by_name_with_nothing_allocated() {
    let mut cases = vec![
        ("`capacity`", sizes(Some(0), None, None)),
        ("`capacity`", sizes(Some(u64::MAX), None, None)),
        ("`capacity`", sizes(Some(1 << 45), None, None)),
        ("`memory`", sizes(None, None, Some(0))),
        ("`memory`", sizes(None, None, Some(u64::MAX))),
        ("`memory`", sizes(None, None, Some(1 << 45))),
        ("`memory`", sizes(Some(1 << 30), None, Some(100))),
        ("`memory`", sizes(Some(1_000_000), Some(0.01), Some(1000))),
    ];
    let rates = [0.0, 1.0, 3.0, -1.0, 1e-300, f64::NAN, f64::INFINITY];
    cases.extend(rates.map(|fpr| ("`fpr`", sizes(None, Some(fpr), None))));
    let budget = MemoryBudget::new(1 << 30);
    for kind in APPROXIMATE {
        let existing = LiveFilter::incomplete(spec(kind, 10, 0.1), SEED, &budget);
        for &(field, sizes) in &cases {
            let spec = FilterSpec { kind, ..sizes };
            let created = LiveFilter::new(spec, SEED, &budget).map(drop);
            for outcome in [created, existing.check_spec(spec)] {
                let named = matches!(&outcome, Err(Error::Invalid(why)) if why.contains(field));
                assert!(named, "{spec:?}: {outcome:?}");
            }
            assert_eq!(budget.used(), 0);
        }
    }
}

#[test]
fn loading_ten_times_the_default_capacity_peaks_under_400_mib() {
    let sizing = Sizing::default();
    let (mut layout, mut scans, mut peak) = (sizing.layout, 0, 0);
    while layout.capacity < 100_000_000 {
        let layer = sizing.next_layer(1, layout.capacity).unwrap();
        let next = sizing.refit(layout.capacity + 100_000, true, u64::MAX);
        peak = layout.bytes + layer.bytes + next.unwrap().bytes;
        (layout, scans) = (next.unwrap(), scans + 1);
    }
    assert_eq!(scans, 4);
    assert!(peak < 400 << 20, "{peak}");
}
