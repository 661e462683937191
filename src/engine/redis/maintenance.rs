//! The background work that every server does, as three loops in one task. All of it is safe for
//! several servers to do at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::catalog::keyspace;
use super::catalog::store_replicas::COUNT_EVERY;
use super::context::Context;
use super::filter::rebuild;
use super::partitions::handle::Partitions;
use super::partitions::sweep;
use super::registry::{Registry, VIEW_LIFE};
use super::work::refill::{self, Progress};
use crate::{Error, Result};

/// The pause after a cycle that leaves no work, and how long a cycle refills one set's queue.
const SHORTEST_CYCLE: Duration = Duration::from_millis(500);

/// Keeps the load of an idle server to 500 calls per second, however many sets there are.
const PAUSE_PER_PARTITION: Duration = Duration::from_millis(2);

pub async fn run(context: Arc<Context>, registry: Arc<Registry>) {
    tokio::join!(
        watch_catalog(&registry),
        watch_replicas(&context),
        maintain_sets(&context, &registry),
    );
}

/// Reads the catalog often, because a read marks a store that has been emptied, and that must happen
/// before another server starts on it. `maintain_sets` makes the same read, and reports its failure.
async fn watch_catalog(registry: &Registry) {
    loop {
        sleep(VIEW_LIFE).await;
        let _ = registry.recent().await;
    }
}

async fn watch_replicas(context: &Context) {
    let counter = &context.replica_counter;
    let mut failures_in_a_row = 0u64;
    let mut has_warned = false;
    loop {
        sleep(COUNT_EVERY).await;
        match counter.update().await {
            Ok(()) => failures_in_a_row = 0,
            Err(why) => {
                failures_in_a_row += 1;
                // One failure is usual while a slot moves, so log only the second.
                if failures_in_a_row == 2 {
                    tracing::warn!("the store's replicas could not be counted: {why}");
                }
            }
        }
        if !has_warned && counter.has_unawaited() {
            has_warned = true;
            tracing::warn!(
                "the store has more replicas than `store_replicas` waits for, so any failover, \
                 even a planned one, can lose keys: remove the setting to wait for all"
            );
        }
    }
}

async fn maintain_sets(context: &Context, registry: &Registry) {
    let mut last_failure = None;
    loop {
        let outcome = cycle(context, registry).await;
        let has_work_left = outcome == Ok(true);
        // Log only a change, so that a lasting fault is logged once.
        let failure = outcome.err();
        if failure != last_failure {
            match &failure {
                Some(why) => tracing::warn!("{why}"),
                None => tracing::info!("the store answers again"),
            }
        }
        last_failure = failure;
        if !has_work_left {
            sleep(SHORTEST_CYCLE).await;
        }
    }
}

/// Clears the deleted sets and maintains the others. Returns whether keys are left to sweep or to
/// queue. It goes on after a failure, so that one set does not hold the others up, and returns the
/// first failure at the end.
async fn cycle(context: &Context, registry: &Registry) -> Result<bool> {
    let view = registry.current().await?;
    let emptied = keyspace::empty_trash(&context.store, &context.tags, &view.catalog).await;
    let mut first_failure = emptied.err();
    let mut has_work_left = false;
    for set in view.sets.values() {
        match maintain(&set.partitions).await {
            Ok(set_has_work_left) => has_work_left |= set_has_work_left,
            // The set was deleted after the view was read.
            Err(Error::UnknownSet(_)) => {}
            Err(why) => {
                first_failure.get_or_insert(why);
            }
        }
        sleep(PAUSE_PER_PARTITION * context.tags.len() as u32).await;
    }
    match first_failure {
        Some(why) => Err(why),
        None => Ok(has_work_left),
    }
}

/// Does a bounded amount of one set's work, and returns whether some may be left.
async fn maintain(partitions: &Arc<Partitions>) -> Result<bool> {
    let status = sweep::status_after_sweep(partitions).await?;
    rebuild::rebuild_if_due(partitions, status.rows());
    if status.due() > 0 {
        refill::queue_due_keys(partitions).await?;
    }

    let started = Instant::now();
    let mut has_ended_leases = true;
    while has_ended_leases && started.elapsed() < SHORTEST_CYCLE {
        has_ended_leases = refill::step(partitions).await? != Progress::NoEndedLeases;
    }
    if !has_ended_leases {
        refill::end_stray_leases(partitions, &status).await?;
    }
    Ok(status.has_expired() || status.due() > 0 || has_ended_leases)
}
