//! Prometheus metrics. Requests are counted as they end; everything else is read at each scrape.
//! Labels hold only plain text: set names, store addresses, and our own file names and words.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::Result;
use crate::engine::{EngineStats, Params};
use crate::service::{Role, Service};

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    latency: Family<Labels, Histogram, fn() -> Histogram>,
    errors: Family<Labels, Counter>,
    commit_seconds: Histogram,
    max_connections: u64,
    /// The connections that are open now.
    pub connections: AtomicUsize,
}

impl Metrics {
    /// `commit_seconds` is the histogram that the engine was opened with.
    pub fn new(commit_seconds: Histogram, max_connections: u64) -> Self {
        let metrics = Self {
            latency: Family::new_with_constructor(|| {
                // From 100 microseconds to 13 seconds.
                Histogram::new(exponential_buckets(0.000_1, 2.0, 18))
            }),
            errors: Family::default(),
            commit_seconds,
            max_connections,
            connections: AtomicUsize::new(0),
        };
        // An alert on a rate misses a series' first errors unless it starts from zero.
        metrics.errors("check-and-add", 503);
        metrics.errors("add", 503);
        metrics
    }

    pub fn latency(&self, operation: &str) -> Histogram {
        let labels = vec![("operation", operation.into())];
        self.latency.get_or_create(&labels).clone()
    }

    pub fn errors(&self, operation: &str, status: u16) -> Counter {
        let labels = vec![
            ("operation", operation.into()),
            ("status", status.to_string()),
        ];
        self.errors.get_or_create(&labels).clone()
    }

    pub async fn scrape(&self, service: &Service, role: Role) -> Result<String> {
        let (ready, readings) = tokio::join!(service.ready(), service.monitor(role));
        let (stats, sets) = readings?;

        let mut registry = Registry::default();
        if let Some(bytes) = resident_memory() {
            let gauge = ConstGauge::new(bytes);
            registry.register("process_resident_memory_bytes", "Resident memory", gauge);
        }
        let own = registry.sub_registry_with_prefix("firstseen");
        register_server(own, self, service, &stats, ready.is_ok());
        register_damage(own, &stats);
        register_store_replicas(own, &stats);
        register_sets(own, &sets);

        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).expect("a string takes any write");
        Ok(text)
    }
}

fn resident_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    let pid = sysinfo::get_current_pid().ok()?;
    let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
    Some(system.process(pid)?.memory())
}

#[rustfmt::skip]
fn register_server(
    registry: &mut Registry, metrics: &Metrics, service: &Service, stats: &EngineStats, ready: bool,
) {
    let budget = &service.budget;
    registry.register("http_request_duration_seconds", "Time to answer", metrics.latency.clone());
    registry.register("http_errors", "Answers of 400 and above", metrics.errors.clone());
    registry.register("commit_duration_seconds", "Time to commit", metrics.commit_seconds.clone());
    registry.register("commit_failures", "Failed commits", ConstCounter::new(stats.failed_commits));
    let gauges = [
        ("ready", "Whether /readyz passes", u64::from(ready)),
        ("http_connections", "Open connections", metrics.connections.load(Relaxed) as u64),
        ("http_connections_limit", "The most connections", metrics.max_connections),
        ("http_in_flight_bytes", "Memory that requests hold", budget.used_bytes() as u64),
        ("http_in_flight_limit_bytes", "The limit on that memory", budget.memory.in_flight as u64),
        ("http_waiting_requests", "Requests that wait for memory", budget.waiting() as u64),
        ("queue_jobs", "Jobs that wait for the writer", stats.queued_jobs),
        ("queue_bytes", "The size of those jobs", stats.queued_bytes),
        ("filters_memory_bytes", "The memory of all filters", stats.filter_bytes),
        ("filters_memory_limit_bytes", "The limit on all filters", stats.filter_limit_bytes),
        ("cache_memory_bytes", "The hot cache's memory", stats.cache_bytes),
        ("disk_used_bytes", "The data folder's size", stats.disk_bytes),
        ("disk_free_bytes", "The room for new data on the data folder's disk", stats.disk_free_bytes),
    ];
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(value));
    }
}

fn register_damage(registry: &mut Registry, stats: &EngineStats) {
    let damaged = Family::<Labels, Gauge>::default();
    // Create a series with no `file` label, at zero, so that the metric is there without damage.
    drop(damaged.get_or_create(&Labels::new()));
    for file in &stats.damaged_files {
        damaged.get_or_create(&vec![("file", file.clone())]).inc();
    }
    registry.register(
        "damaged_blocks",
        "Damaged blocks that have been found",
        damaged,
    );
}

fn register_store_replicas(registry: &mut Registry, stats: &EngineStats) {
    let required = Family::<Labels, Gauge>::default();
    let in_step = Family::<Labels, Gauge>::default();
    for replicas in &stats.store_replicas {
        let labels = vec![("primary", replicas.primary.clone())];
        required
            .get_or_create(&labels)
            .set(replicas.required.into());
        in_step.get_or_create(&labels).set(replicas.in_step.into());
    }
    registry.register(
        "store_replicas_required",
        "The store's replicas that an answer waits for",
        required,
    );
    registry.register(
        "store_replicas_in_step",
        "The store's replicas that confirm writes",
        in_step,
    );
}

/// A metric with one series for each set: its name, its help text, and how to read its value.
type SetMetric<T> = (&'static str, &'static str, fn(&Params) -> T);

#[rustfmt::skip]
const SET_GAUGES: [SetMetric<Option<f64>>; 14] = [
    ("stored_keys", "Keys stored", |p| Some(p.count as f64)),
    ("filter_capacity_keys", "Keys that the filter is sized for", |p| Some(p.filter.capacity as f64)),
    ("filter_target_fpr", "The rate that it is sized for", |p| Some(p.filter.target_fpr)),
    ("filter_estimated_fpr", "The rate that its fill gives", |p| Some(p.filter.estimated_fpr)),
    ("filter_observed_fpr", "The share of absent keys let through", |p| p.traffic.observed_fpr),
    ("filter_fill_ratio", "How full the filter is", |p| Some(p.filter.fill_ratio)),
    ("filter_memory_bytes", "The filter's memory", |p| Some(p.filter.memory_bytes as f64)),
    ("filter_layers", "The filter's layers", |p| Some(p.filter.layers.into())),
    ("filter_complete", "Whether its \"no\" is trusted", |p| Some(p.filter.filter_complete.into())),
    ("filter_rebuilding", "Whether it is being rebuilt", |p| Some(p.filter.rebuilding.into())),
    ("leases", "Leases that have not lapsed", |p| Some(p.leases.leases as f64)),
    ("unfinished_keys", "Keys not yet acknowledged", |p| Some(p.leases.unfinished as f64)),
    ("reclaimable_keys", "Unfinished keys that a reclaim could take now", |p| Some(p.leases.reclaimable as f64)),
    ("set_aside_keys", "Keys that failed for good", |p| Some(p.leases.set_aside as f64)),
];

#[rustfmt::skip]
const SET_COUNTERS: [SetMetric<u64>; 3] = [
    ("cache_hits", "Lookups that the hot cache answered", |p| p.traffic.cache_hits),
    ("store_reads", "Lookups that went to the store", |p| p.traffic.store_reads),
    ("store_reads_saved", "Lookups that the filter or cache answered", |p| p.traffic.store_reads_saved),
];

fn register_sets(registry: &mut Registry, sets: &[(String, Params)]) {
    let labels = |set: &str| vec![("set", set.to_owned())];
    for (name, help, read) in SET_GAUGES {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (set, params) in sets {
            if let Some(value) = read(params) {
                family.get_or_create(&labels(set)).set(value);
            }
        }
        registry.register(name, help, family);
    }

    for (name, help, read) in SET_COUNTERS {
        let family = Family::<Labels, Counter>::default();
        for (set, params) in sets {
            family.get_or_create(&labels(set)).inc_by(read(params));
        }
        registry.register(name, help, family);
    }

    let claimed = Family::<Labels, Counter>::default();
    for (set, Params { traffic, .. }) in sets {
        for (outcome, keys) in [
            ("new", traffic.claimed_new),
            ("duplicate", traffic.claimed_duplicate),
        ] {
            let labels = vec![("set", set.clone()), ("outcome", outcome.into())];
            claimed.get_or_create(&labels).inc_by(keys);
        }
    }
    registry.register("claimed_keys", "Keys sent in claims, by outcome", claimed);
}
