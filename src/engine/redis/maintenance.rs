//! The background work that every replica does. All of it is safe to do twice.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::catalog::keyspace;
use super::catalog::store_replicas::COUNT_EVERY;
use super::context::Context;
use super::filter::rebuild;
use super::partitions::handle::Partitions;
use super::partitions::status;
use super::registry::{Registry, VIEW_LIFE};
use super::work::refill;
use crate::Result;

const SHORTEST_CYCLE: Duration = Duration::from_millis(500);

/// Keeps the load of an idle replica to 500 calls per second, however many sets there are.
const PAUSE_PER_PARTITION: Duration = Duration::from_millis(2);

pub async fn run(context: Arc<Context>, registry: Arc<Registry>) {
    tokio::join!(
        watch_catalog(&registry),
        watch_replicas(&context),
        maintain_sets(&context, &registry),
    );
}

/// A read marks a store that has been emptied, which must happen before another replica starts on it.
/// `maintain_sets` makes the same read, and reports its failure.
async fn watch_catalog(registry: &Registry) {
    loop {
        sleep(VIEW_LIFE).await;
        let _ = registry.recent().await;
    }
}

async fn watch_replicas(context: &Context) {
    let (replicas, mut failures, mut has_warned) = (&context.replica_counter, 0u64, false);
    loop {
        sleep(COUNT_EVERY).await;
        let outcome = replicas.update().await;
        failures = if outcome.is_ok() { 0 } else { failures + 1 };
        // One failure is usual while a slot moves.
        if let (Err(why), 2) = (outcome, failures) {
            tracing::warn!("the store's replicas could not be counted: {why}");
        }
        if replicas.has_unawaited() && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "the store has more replicas than `store_replicas` waits for, so any failover, \
                 even a planned one, can lose keys: remove the setting to wait for all"
            );
        }
    }
}

async fn maintain_sets(context: &Context, registry: &Registry) {
    let mut complaint = None;
    loop {
        let outcome = cycle(context, registry).await;
        let behind = outcome == Ok(true);
        let trouble = outcome.err();
        match &trouble {
            Some(why) if trouble != complaint => tracing::warn!("{why}"),
            None if complaint.is_some() => tracing::info!("the store answers again"),
            _ => {}
        }
        complaint = trouble;
        if !behind {
            sleep(SHORTEST_CYCLE).await;
        }
    }
}

/// Returns whether keys are left to sweep or to queue.
async fn cycle(context: &Context, registry: &Registry) -> Result<bool> {
    let view = registry.current().await?;
    let mut outcome = keyspace::empty_trash(&context.store, &context.tags, &view.catalog)
        .await
        .map(|()| false);
    // One set's trouble must not keep the others waiting.
    for set in view.sets.values() {
        outcome = match (outcome, maintain(&set.partitions).await) {
            (outcome, Err(crate::Error::UnknownSet(_))) => outcome,
            (Ok(behind), Ok(this_behind)) => Ok(behind || this_behind),
            (Err(why), _) | (_, Err(why)) => Err(why),
        };
        sleep(PAUSE_PER_PARTITION * context.tags.len() as u32).await;
    }
    outcome
}

async fn maintain(partitions: &Arc<Partitions>) -> Result<bool> {
    let status = status::after_sweep(partitions).await?;
    rebuild::rebuild_if_due(partitions, status.rows());
    if status.due() > 0 {
        refill::survey(partitions, &[]).await?;
    }
    let (started, mut has_ended) = (Instant::now(), true);
    while has_ended && started.elapsed() < SHORTEST_CYCLE {
        has_ended = refill::step(partitions).await? != refill::Emptied::NoneToEmpty;
    }
    if !has_ended {
        refill::end_stray_leases(partitions, &status).await?;
    }
    Ok(status.has_expired() || status.due() > 0 || has_ended)
}
