//! No false "no" while writers, readers, removals, growth and rebuilds race.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use firstseen::internals::filter::LiveFilter;
use firstseen::internals::model::sizing::FilterKind;
use parking_lot::RwLock;

use super::kit::*;

const WRITERS: u64 = 3;
const KEYS_EACH: u64 = 20_000;

/// A store in which each writer's rows are a run of numbers that grows at its end.
#[derive(Default)]
struct Store {
    ends: [AtomicU64; WRITERS as usize],
    /// Keeps a write, from the filter to the store, apart from a rebuild's beginning and finish.
    order: RwLock<()>,
}

impl Store {
    fn count(&self) -> u64 {
        self.ends.iter().map(|end| end.load(SeqCst)).sum()
    }

    fn rows(&self) -> Vec<u64> {
        let runs = (0..WRITERS).zip(&self.ends);
        let numbers =
            runs.flat_map(|(writer, end)| (0..end.load(SeqCst)).map(move |n| (writer, n)));
        hashes(numbers.map(|(writer, n)| writer << 20 | n))
    }

    /// Beside each batch that stays, another comes and goes.
    fn write(&self, filter: &LiveFilter, writer: u64) {
        let mut rng = fastrand::Rng::with_seed(writer);
        let mut end = 0;
        while end < KEYS_EACH {
            let start = end;
            end += rng.u64(1..200);
            let kept = hashes((start..end).map(|n| writer << 20 | n));
            let passing = hashes((start..end).map(|n| writer << 20 | 1 << 19 | n));
            let _order = self.order.read();
            filter.insert(&passing);
            filter.insert(&kept);
            self.ends[writer as usize].store(end, SeqCst);
            filter.remove(&passing);
            assert_present(filter, &kept);
        }
    }

    fn rebuild(&self, filter: &LiveFilter) {
        let order = self.order.write();
        let rebuild = filter.begin_rebuild(self.count()).unwrap();
        drop(order);
        self.rows().chunks(500).for_each(|rows| rebuild.feed(rows));
        let _order = self.order.write();
        filter.finish_rebuild(rebuild);
    }
}

fn assert_present(filter: &LiveFilter, keys: &[u64]) {
    let answers = filter.contains(keys).unwrap_or_default();
    assert!(!answers.contains(&false), "a stored key was denied");
}

fn race(kind: FilterKind) {
    let filter = filled(spec(kind, 500, 0.02), 0);
    let (store, done) = (Store::default(), AtomicBool::new(false));
    let (filter, store, done) = (&filter, &store, &done);
    thread::scope(|scope| {
        let writers = [0, 1, 2].map(|writer| scope.spawn(move || store.write(filter, writer)));
        scope.spawn(|| {
            while !done.load(SeqCst) {
                assert_present(filter, &store.rows());
            }
        });
        let mut due = 0;
        while !writers.iter().all(|writer| writer.is_finished()) {
            if store.count() >= due || filter.wants_rebuild(store.count()) {
                store.rebuild(filter);
                due = store.count() + 3000;
            }
            thread::yield_now();
        }
        done.store(true, SeqCst);
    });
    assert_present(filter, &store.rows());
    store.rebuild(filter);
    assert!(filter.is_complete());
    assert_present(filter, &store.rows());
}

#[test]
fn no_kind_denies_a_stored_key() {
    KINDS.into_iter().for_each(race);
}

#[test]
fn racing_writers_lose_no_bit_and_keep_the_layers_in_bounds() {
    let filter = filled(spec(FilterKind::Bloom, 1000, 0.01), 0);
    thread::scope(|scope| {
        for part in 0..4 {
            let filter = &filter;
            scope.spawn(move || filter.insert(&hashes(part * 16_000..(part + 1) * 16_000)));
        }
    });
    assert_holds(&filter, 0..64_000);
    assert!(measured_rate(&filter) < 0.03);
}
