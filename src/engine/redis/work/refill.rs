//! Moves keys to the queue: those of leases that have ended, and delayed ones whose turn has come.
//! Any replica may repeat any of it.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;

use crate::Result;
use crate::engine::STEP_BYTES;
use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::partitions::leases;
use crate::engine::redis::partitions::status::SetStatus;
use crate::engine::redis::store::scripts::CALL_KEYS;
use crate::engine::redis::store::scripts::Consistency::{Primary, Replicated};
use crate::engine::set_aside::{self, Cause};
use crate::model::{Ending, Holder};

/// The most ended leases that one step looks at.
const STEP_LEASES: usize = 256;

/// A partition's share of a step, in keys and bytes.
fn share(partitions: usize) -> (usize, usize) {
    let parts = partitions.clamp(1, 16);
    (CALL_KEYS / parts, STEP_BYTES / parts)
}

/// Queues some delayed keys that are due. Returns each partition's number of keys for each holder.
pub async fn survey(partitions: &Partitions, holders: &[String]) -> Result<Vec<Vec<u64>>> {
    let all = partitions.keyspace.partitions();
    let asking = (0..all).map(async |partition| {
        let counts = partitions.ask_work(partition, "survey", (share(all), holders), Primary);
        let counts: Vec<Option<u64>> = counts.await?;
        Ok(counts.into_iter().map(Option::unwrap_or_default).collect())
    });
    try_join_all(asking).await
}

/// The sum over a survey's partitions for one of its holders.
pub fn total(counts: &[Vec<u64>], holder: usize) -> u64 {
    counts.iter().filter_map(|counts| counts.get(holder)).sum()
}

/// How many of the ended leases a step has emptied.
#[derive(PartialEq)]
pub enum Emptied {
    NoneToEmpty,
    All,
    NotAll,
}

/// Moves some keys of ended leases.
pub async fn step(partitions: &Partitions) -> Result<Emptied> {
    let ended = partitions.ask_leases("ended", STEP_LEASES, Primary);
    let leases: Vec<String> = ended.await?;
    if leases.is_empty() {
        return Ok(Emptied::NoneToEmpty);
    }
    let counts = survey(partitions, &leases).await?;
    // No key moves before its lease is judged, so the first judge has counted them all. This call
    // also waits until the store's replicas know of the end, so no failover revives the lease.
    let ending = |at| match total(&counts, at) {
        1 => Ending::LapsedAlone as u8,
        _ => Ending::Lapsed as u8,
    };
    let proposed = Vec::from_iter(leases.iter().zip((0..).map(ending)));
    let endings: Vec<i8> = partitions.ask_leases("judge", proposed, Replicated).await?;

    let mut busy = Vec::new();
    for (partition, counts) in counts.iter().enumerate() {
        let all = leases.iter().zip(&endings).zip(counts);
        let held = all.filter(|&((_, &ending), &keys)| ending > 0 && keys > 0);
        let held = Vec::from_iter(held.map(|lease| lease.0));
        busy.extend((!held.is_empty()).then_some((partition, held)));
    }
    let terms = (partitions.context.options.max_attempts, share(busy.len()));
    let moving = busy.iter().map(async |(partition, held)| {
        let moved = partitions.ask_work(*partition, "refill", (terms, held), Replicated);
        let (keys, left): (u64, Vec<Option<u64>>) = moved.await?;
        set_aside::log(&partitions.name, keys, Cause::Lapse);
        let left = held.iter().zip(left).filter(|lease| lease.1.is_some());
        Ok(Vec::from_iter(left.map(|(lease, _)| lease.0)))
    });
    let unfinished = BTreeSet::from_iter(try_join_all(moving).await?.into_iter().flatten());
    let emptied = Vec::from_iter(leases.iter().filter(|lease| !unfinished.contains(lease)));
    if !emptied.is_empty() {
        let () = partitions.ask_leases("emptied", emptied, Primary).await?;
    }
    if unfinished.is_empty() && leases.len() < STEP_LEASES {
        return Ok(Emptied::All);
    }
    Ok(Emptied::NotAll)
}

/// Lists as ended the leases that `step` would miss: one that got a key from a request that raced
/// its end, and those that a backup or format 1 brought without a record of their end or deadline.
pub async fn end_stray_leases(partitions: &Partitions, status: &SetStatus) -> Result<()> {
    let open = leases::list(partitions, Primary).await?;
    let mut strays = BTreeSet::from_iter(open.lapsed);
    for holding in status.holdings() {
        if let Holder::Lease(id) = holding.holder
            && !open.live.contains_key(&id)
        {
            strays.insert(id);
        }
    }
    for strays in Vec::from_iter(strays).chunks(STEP_LEASES) {
        let () = partitions
            .ask_leases("adopt", leases::names(strays), Primary)
            .await?;
    }
    Ok(())
}
