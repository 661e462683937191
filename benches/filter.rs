//! The four filters and the fastbloom crate, each holding 100 million keys at 1%.
//!
//! Times are for one batch and include hashing. Each filter is built only if one of its benchmarks
//! runs, and prints its measured rate and size: `cargo bench --bench filter -- bloom`.

use std::cell::LazyCell;
use std::hint::black_box;
use std::ops::Range;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use firstseen::internals::filter::{LiveFilter, MemoryBudget};
use firstseen::internals::model::sizing::Sizing;
use firstseen::internals::model::sizing::{FilterKind, FilterSpec};
use firstseen::internals::model::{KeyKind, KeyRules, integer};

const FPR: f64 = 0.01;
const SEED: u64 = 0x5eed;
const BATCH: u64 = 1000;

/// Its last bytes give way to the key's number.
const URL: &[u8; 75] =
    b"https://www.shop.example/catalogue/garden-tools/2024/item?ref=list&00000000";

/// The gap between a bitmap's numbers, which spreads 100 million of them over 32 bits.
const GAP: u64 = 42;

enum Filter {
    Ours(LiveFilter),
    Fastbloom(fastbloom::BloomFilter),
}

/// A full filter. Keys are numbered, and it holds those in `held`.
struct Subject {
    filter: Filter,
    kind: FilterKind,
    rules: KeyRules,
    held: Range<u64>,
    /// The keys in hand, made before the clock starts.
    urls: Vec<[u8; 75]>,
    numbers: Vec<u64>,
    hashes: Vec<u64>,
}

impl Subject {
    /// With no kind, fastbloom.
    fn new(name: &str, kind: Option<FilterKind>) -> Self {
        // `cargo test` runs each benchmark once, unoptimised.
        let timed = std::env::args().any(|arg| arg == "--bench");
        let keys = if timed { 100_000_000 } else { 100_000 };
        let mut subject = Self {
            filter: Filter::new(kind, keys),
            kind: kind.unwrap_or_default(),
            rules: KeyRules {
                kind: KeyKind::Bytes,
                seed: SEED,
                ..KeyRules::default()
            },
            held: 0..keys,
            urls: Vec::new(),
            numbers: Vec::new(),
            hashes: Vec::new(),
        };
        for start in (0..keys).step_by(BATCH as usize) {
            subject.take(start..start + BATCH);
            if subject.kind == FilterKind::Bitmap {
                // The same numbers in all, in the order that is quickest to load.
                subject.numbers = (start..start + BATCH).map(|n| n * GAP).collect();
            }
            subject.insert();
        }
        let passed = (0..keys / 10 / BATCH).map(|batch| {
            subject.take(keys + batch * BATCH..keys + (batch + 1) * BATCH);
            subject.contains().iter().filter(|&&maybe| maybe).count()
        });
        let rate = passed.sum::<usize>() as f64 / (keys / 10) as f64;
        let (bits, estimate) = match &subject.filter {
            Filter::Ours(filter) => {
                let stats = filter.stats(keys);
                (stats.memory_bytes * 8, stats.estimated_fpr)
            }
            Filter::Fastbloom(filter) => {
                let estimate = filter.expected_false_pos(keys as usize);
                (filter.num_bits() as u64, estimate)
            }
        };
        println!(
            "\n{name}: {:.2} bits per key, measured rate {:.3}%, estimated {:.3}%",
            bits as f64 / keys as f64,
            rate * 100.0,
            estimate * 100.0
        );
        subject
    }

    fn len(&self) -> u64 {
        self.held.end - self.held.start
    }

    fn take(&mut self, keys: Range<u64>) {
        self.urls.clear();
        self.numbers.clear();
        let len = self.len();
        if self.kind == FilterKind::Bitmap {
            // Multiplying by a prime visits each place once a lap, in scattered order. Each lap
            // starts elsewhere, so that a removal does not warm the cache for the next insert.
            let place = |key: u64| (key % len * 2_654_435_761 + key / len * 1_000_003) % len;
            let number = |key: u64| place(key) * GAP + key / len % GAP;
            return self.numbers.extend(keys.map(number));
        }
        self.urls.extend(keys.map(|key| {
            let mut url = *URL;
            url[67..].copy_from_slice(&key.to_le_bytes());
            url
        }));
    }

    fn hash(&mut self) {
        self.hashes.clear();
        let urls = self.urls.iter().map(|url| black_box(&url[..]));
        self.hashes.extend(urls.map(|url| self.rules.hash(url)));
        let numbers = self.numbers.iter();
        self.hashes.extend(numbers.map(|&n| integer::mix(n, SEED)));
    }

    fn insert(&mut self) {
        self.hash();
        match &mut self.filter {
            Filter::Ours(filter) => filter.insert(&self.hashes),
            Filter::Fastbloom(filter) => {
                (self.hashes.iter()).for_each(|&hash| _ = filter.insert_hash(hash));
            }
        }
    }

    fn contains(&mut self) -> Vec<bool> {
        self.hash();
        match &self.filter {
            Filter::Ours(filter) => filter.contains(&self.hashes).expect("a complete filter"),
            Filter::Fastbloom(filter) => {
                Vec::from_iter(self.hashes.iter().map(|&hash| filter.contains_hash(hash)))
            }
        }
    }

    /// Keys at a random place among the held ones, or that many places past them.
    fn take_random(&mut self, count: u64, past: u64) {
        let start = self.held.start + past + fastrand::u64(..self.len() - count);
        self.take(start..start + count);
    }

    /// The filter stays exactly full: its oldest keys make way, or, as a Bloom filter cannot
    /// forget, it takes keys again whose bits it has, which is the same work.
    fn time_insert(&mut self, count: u64) -> Duration {
        if self.kind == FilterKind::Bloom {
            self.take_random(count, 0);
        } else {
            let Range { start, end } = self.held;
            self.take(start..start + count);
            self.hash();
            if let Filter::Ours(filter) = &self.filter {
                filter.remove(&self.hashes);
            }
            self.held = start + count..end + count;
            self.take(end..end + count);
        }
        let started = Instant::now();
        self.insert();
        started.elapsed()
    }

    fn time_lookup(&mut self, count: u64, present: bool) -> Duration {
        self.take_random(count, if present { 0 } else { self.len() });
        let started = Instant::now();
        let answers = black_box(self.contains());
        let elapsed = started.elapsed();
        assert!(!present || !answers.contains(&false));
        elapsed
    }
}

impl Filter {
    fn new(kind: Option<FilterKind>, keys: u64) -> Self {
        let Some(kind) = kind else {
            let builder = fastbloom::BloomFilter::with_false_pos(FPR);
            return Self::Fastbloom(builder.expected_items(keys as usize));
        };
        let mut spec = FilterSpec {
            kind,
            capacity: Some(keys),
            fpr: Some(FPR),
            memory: None,
        };
        if kind == FilterKind::Bloom {
            // No room for a second layer.
            spec.memory = Some(Sizing::of(spec).unwrap().layout.bytes);
        }
        Self::Ours(LiveFilter::new(spec, SEED, &MemoryBudget::new(1 << 30)).unwrap())
    }
}

fn filters(criterion: &mut Criterion) {
    for (name, kind, batches) in [
        ("bloom", Some(FilterKind::Bloom), &[BATCH, 20, 1][..]),
        ("fastbloom", None, &[BATCH, 20, 1]),
        ("counting", Some(FilterKind::Counting), &[BATCH]),
        ("cuckoo", Some(FilterKind::Cuckoo), &[BATCH]),
        ("bitmap", Some(FilterKind::Bitmap), &[BATCH]),
    ] {
        let mut subject = LazyCell::new(|| Subject::new(name, kind));
        let mut group = criterion.benchmark_group(name);
        for &count in batches {
            group.throughput(Throughput::Elements(count));
            for operation in ["present", "absent", "insert"] {
                group.bench_function(format!("{operation}/{count}"), |bencher| {
                    let subject = &mut *subject;
                    let mut once = || match operation {
                        "insert" => subject.time_insert(count),
                        _ => subject.time_lookup(count, operation == "present"),
                    };
                    bencher.iter_custom(|rounds| (0..rounds).map(|_| once()).sum());
                });
            }
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(20)
        .nresamples(2000)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(700));
    targets = filters
}
criterion_main!(benches);
