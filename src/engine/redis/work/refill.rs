//! Moves keys to the queue: those of leases that have ended, and delayed ones whose turn has come.
//! Any server may repeat any of it.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;

use crate::Result;
use crate::engine::STEP_BYTES;
use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::partitions::leases;
use crate::engine::redis::partitions::status::SetStatus;
use crate::engine::redis::store::client::CALL_KEYS;
use crate::engine::redis::store::client::Consistency::{Primary, Replicated};
use crate::engine::set_aside::{self, Cause};
use crate::model::{Ending, Holder};

/// The most ended leases that one step looks at.
const STEP_LEASES: usize = 256;

/// A step's keys and bytes are divided among its partitions, but into no more shares than this.
const MOST_SHARES: usize = 16;

/// How much one partition may move in one step.
struct StepShare {
    keys: usize,
    bytes: usize,
}

impl StepShare {
    fn among(partitions: usize) -> Self {
        let shares = partitions.clamp(1, MOST_SHARES);
        Self {
            keys: CALL_KEYS / shares,
            bytes: STEP_BYTES / shares,
        }
    }
}

/// How many keys some holders have in each partition. A holder is named by its index in the list
/// that was surveyed.
pub struct Survey {
    by_partition: Vec<Vec<u64>>,
}

impl Survey {
    /// A count that the store left out of its reply is zero.
    pub fn count(&self, partition: usize, holder: usize) -> u64 {
        self.by_partition[partition]
            .get(holder)
            .copied()
            .unwrap_or(0)
    }

    pub fn total(&self, holder: usize) -> u64 {
        let partitions = 0..self.by_partition.len();
        partitions
            .map(|partition| self.count(partition, holder))
            .sum()
    }
}

/// Queues some of the delayed keys that are due.
pub async fn queue_due_keys(partitions: &Partitions) -> Result<()> {
    survey(partitions, &[]).await?;
    Ok(())
}

/// Counts the holders' keys. The same calls first queue some of the delayed keys that are due.
pub async fn survey(partitions: &Partitions, holders: &[String]) -> Result<Survey> {
    let all = partitions.keyspace.partitions();
    let share = StepShare::among(all);
    let asking = (0..all).map(async |partition| {
        let arguments = (share.keys, share.bytes, holders);
        let counts: Vec<Option<u64>> = partitions
            .ask_work(partition, "survey", arguments, Primary)
            .await?;
        Ok(counts.into_iter().map(Option::unwrap_or_default).collect())
    });
    Ok(Survey {
        by_partition: try_join_all(asking).await?,
    })
}

/// How far a step has come with the leases that have ended.
#[derive(PartialEq)]
pub enum Progress {
    NoEndedLeases,
    AllEmptied,
    MoreLeft,
}

/// Moves some keys of ended leases to the queue, or sets them aside.
pub async fn step(partitions: &Partitions) -> Result<Progress> {
    let ended: Vec<String> = partitions.ask_leases("ended", STEP_LEASES, Primary).await?;
    if ended.is_empty() {
        return Ok(Progress::NoEndedLeases);
    }

    let survey = survey(partitions, &ended).await?;
    let endings = judge(partitions, &ended, &survey).await?;
    let still_holding = move_keys(partitions, &ended, &endings, &survey).await?;

    let emptied: Vec<&String> = ended
        .iter()
        .filter(|lease| !still_holding.contains(lease))
        .collect();
    if !emptied.is_empty() {
        partitions
            .ask_leases::<()>("emptied", emptied, Primary)
            .await?;
    }
    if still_holding.is_empty() && ended.len() < STEP_LEASES {
        return Ok(Progress::AllEmptied);
    }
    Ok(Progress::MoreLeft)
}

/// Decides whether each lapsed lease held one key alone, which is then blamed for the lapse. Returns
/// each lease's [`Ending`] as a number, which is negative if the lease is no longer listed as ended.
///
/// The first judgement stands. No key moves before its lease is judged, so the first judge has
/// counted them all. The call also waits until the store's replicas know of the end, so no failover
/// revives a lease whose keys have moved.
async fn judge(partitions: &Partitions, ended: &[String], survey: &Survey) -> Result<Vec<i8>> {
    let propose = |(index, lease)| match survey.total(index) {
        1 => (lease, Ending::LapsedAlone as u8),
        _ => (lease, Ending::Lapsed as u8),
    };
    let proposed: Vec<(&String, u8)> = ended.iter().enumerate().map(propose).collect();
    partitions.ask_leases("judge", proposed, Replicated).await
}

/// Moves one step's worth of the judged leases' keys. Returns the leases that still have keys.
async fn move_keys<'a>(
    partitions: &Partitions,
    ended: &'a [String],
    endings: &[i8],
    survey: &Survey,
) -> Result<BTreeSet<&'a String>> {
    // Each partition in which the leases have keys, with those leases and their endings.
    let mut busy = Vec::new();
    for partition in 0..partitions.keyspace.partitions() {
        let mut leases = Vec::new();
        for (index, (lease, &ending)) in ended.iter().zip(endings).enumerate() {
            if ending > 0 && survey.count(partition, index) > 0 {
                leases.push((lease, ending));
            }
        }
        if !leases.is_empty() {
            busy.push((partition, leases));
        }
    }

    let max_attempts = partitions.context.options.max_attempts;
    let share = StepShare::among(busy.len());
    let moving = busy.iter().map(async |(partition, leases)| {
        let arguments = (max_attempts, share.keys, share.bytes, leases);
        let (set_aside, keys_left): (u64, Vec<Option<u64>>) = partitions
            .ask_work(*partition, "refill", arguments, Replicated)
            .await?;
        set_aside::log(&partitions.name, set_aside, Cause::Lapse);

        let mut still_holding = Vec::new();
        for (&(lease, _), keys_left) in leases.iter().zip(keys_left) {
            if keys_left.is_some() {
                still_holding.push(lease);
            }
        }
        Ok(still_holding)
    });
    Ok(try_join_all(moving).await?.into_iter().flatten().collect())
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
        partitions
            .ask_leases::<()>("adopt", leases::names(strays), Primary)
            .await?;
    }
    Ok(())
}
