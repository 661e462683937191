//! Chooses the queued keys that a lease should take next, without taking them.
//!
//! Each partition has one queue for each number of lapses. [`reclaim_quotas`] says how many keys to
//! take for each number, and `plan` spreads those over the partitions.

use futures_util::future::try_join_all;

use super::held;
use super::refill::{self, Progress};
use crate::Result;
use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::store::client::CALL_KEYS;
use crate::engine::redis::store::codec::{self, Candidate, Described};
use crate::model::{Holder, LeaseId, MAX_LAPSES, Quota, reclaim_quotas};

/// A contended read starts within this many keys of a queue's head, because the store has to walk
/// past the keys that it skips.
const CONTENDED_WINDOW: usize = 4 * CALL_KEYS;

/// What a reclaim still has to find.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub keys: usize,
    /// The search stops with the key that passes this size.
    pub bytes: usize,
    /// Whether the reclaim has just lost candidates to another worker.
    pub is_contended: bool,
}

/// Returns no candidates only if none are wanted, or the lease may take none.
pub async fn find(
    partitions: &Partitions,
    lease: LeaseId,
    wanted: Wanted,
) -> Result<Vec<Candidate>> {
    if wanted.keys == 0 || wanted.bytes == 0 {
        return Ok(Vec::new());
    }
    loop {
        // Queue the keys of ended leases until there are enough, or no more.
        let progress = refill::step(partitions).await?;
        let plan = plan(partitions, lease, wanted.keys).await?;
        if progress == Progress::MoreLeft && plan.queued < wanted.keys as u64 {
            continue;
        }
        if plan.shares.is_empty() {
            return Ok(Vec::new());
        }

        // If other workers have emptied the planned queues meanwhile, plan again: an empty answer
        // would tell the caller that there is nothing to take.
        let candidates = read_shares(partitions, &plan.shares, wanted).await?;
        if !candidates.is_empty() {
            return Ok(candidates);
        }
    }
}

struct Plan {
    shares: Vec<QueueShare>,
    /// How many keys are in all queues.
    queued: u64,
}

/// How many keys to take from one queue of one partition.
struct QueueShare {
    partition: usize,
    queue: Holder,
    /// At least one.
    keys: usize,
    /// How many keys the queue has.
    waiting: usize,
}

/// A candidate, with roughly its size in an answer.
struct SizedCandidate {
    candidate: Candidate,
    bytes: usize,
}

async fn plan(partitions: &Partitions, lease: LeaseId, limit: usize) -> Result<Plan> {
    // The survey counts each queue under its number of lapses, then the lease's keys, and then the
    // isolated ones among those.
    const HELD: usize = MAX_LAPSES as usize + 1;
    const ISOLATED: usize = HELD + 1;
    let queues = (0..=MAX_LAPSES).map(|lapses| codec::holder(Holder::Queue(lapses)));
    let holders: Vec<String> = queues
        .chain([lease.to_string(), format!("{lease}!")])
        .collect();
    let survey = refill::survey(partitions, &holders).await?;
    let queued_with = |lapses: u8| survey.total(lapses.into());

    // A lease that holds an isolated key gets no other.
    let limit = if survey.total(ISOLATED) > 0 { 0 } else { limit };
    let mut order: Vec<usize> = (0..partitions.keyspace.partitions()).collect();
    fastrand::shuffle(&mut order);

    let mut shares = Vec::new();
    for Quota {
        lapses,
        keys: mut quota,
    } in reclaim_quotas(limit, survey.total(HELD), queued_with)
    {
        for &partition in &order {
            let waiting = survey.count(partition, lapses.into()) as usize;
            let keys = quota.min(waiting);
            if keys > 0 {
                shares.push(QueueShare {
                    partition,
                    queue: Holder::Queue(lapses),
                    keys,
                    waiting,
                });
                quota -= keys;
            }
        }
    }
    Ok(Plan {
        shares,
        queued: (0..=MAX_LAPSES).map(queued_with).sum(),
    })
}

/// Reads all shares at once, and keeps their keys until those pass `wanted.bytes`.
async fn read_shares(
    partitions: &Partitions,
    shares: &[QueueShare],
    wanted: Wanted,
) -> Result<Vec<Candidate>> {
    let bytes_each = wanted.bytes / shares.len();
    let reading = shares
        .iter()
        .map(|share| share.read(partitions, bytes_each, wanted.is_contended));

    let mut candidates = Vec::new();
    let mut bytes = 0;
    for sized in try_join_all(reading).await?.into_iter().flatten() {
        if bytes >= wanted.bytes {
            break;
        }
        bytes += sized.bytes;
        candidates.push(sized.candidate);
    }
    Ok(candidates)
}

impl QueueShare {
    /// Reads the share's keys, until they pass `most_bytes`.
    async fn read(
        &self,
        partitions: &Partitions,
        most_bytes: usize,
        is_contended: bool,
    ) -> Result<Vec<SizedCandidate>> {
        let mut skip = if is_contended {
            self.random_offset()
        } else {
            0
        };
        let mut from = Vec::new();
        let mut found = Vec::new();
        let mut bytes = 0;
        loop {
            let range = skip..skip + CALL_KEYS.min(self.keys - found.len());
            let page = held::read(
                partitions,
                self.partition,
                self.queue,
                &from,
                range,
                most_bytes - bytes,
            )
            .await?;
            if page.is_empty() {
                return Ok(found);
            }

            skip = 0;
            for Described { key, row, entry } in page {
                let entry = codec::read_entry(&entry)?.ok_or_else(codec::damaged)?;
                let (spelling, payload) = entry.stored_parts();
                let size =
                    key.len().max(spelling.len()) + payload.len() + codec::version_bytes(&row);
                bytes += size;
                // The first position after this key.
                from = [&codec::time(entry.turn), &key, &[0][..]].concat();
                let candidate = Candidate {
                    turn: Some(entry.turn),
                    key,
                    spelling: entry.spelling,
                };
                found.push(SizedCandidate {
                    candidate,
                    bytes: size,
                });
            }
            if found.len() >= self.keys || bytes >= most_bytes {
                return Ok(found);
            }
        }
    }

    /// A random place to start in the queue, so that workers that have just gone for the same keys
    /// seldom do so again.
    fn random_offset(&self) -> usize {
        let blocks = (self.waiting.min(CONTENDED_WINDOW) / self.keys).max(1);
        self.keys * fastrand::usize(..blocks)
    }
}
