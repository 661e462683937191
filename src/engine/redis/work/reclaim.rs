//! Hands queued keys to a lease.
//!
//! A reclaim spans partitions, so it cannot be one atomic step. It writes the keys that it means to
//! take into its receipt first, then takes them, and seals the receipt when it has enough or finds
//! no more. Every step can be repeated, so a retry at any replica finishes the same work and gives
//! the same answer.

use std::collections::HashSet;

use futures_util::future::try_join_all;

use super::{outcomes, refill};
use crate::engine::redis::catalog::keyspace::by_index;
use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::store::codec::{self, Candidate, Described, Receipt};
use crate::engine::redis::store::scripts::CALL_KEYS;
use crate::engine::redis::store::scripts::Consistency::Replicated;
use crate::model::{Holder, LeaseId, MAX_LAPSES, Reclaim, RetryId, UnfinishedKey, reclaim_quotas};
use crate::{Error, Result};

pub async fn reclaim(partitions: &Partitions, request: Reclaim) -> Result<Vec<UnfinishedKey>> {
    let Reclaim { lease, limit, .. } = request;
    let unique = || RetryId::of([&partitions.context.store.unique().to_be_bytes()[..]]);
    let owner = request.retry_id.unwrap_or_else(unique);
    // Replaces the receipt if it still is `expected`, and returns it as it is then.
    let swap_receipt = async |expected: &[u8], replacement: &[u8]| {
        let arguments = (lease.to_string(), owner.0.get(), expected, replacement);
        let swap = partitions.ask_leases("swap_receipt", arguments, Replicated);
        let (live, receipt): (bool, Vec<u8>) = swap.await?;
        live.then_some(receipt).ok_or(Error::LeaseLapsed)
    };
    let mut stored = swap_receipt(b"", b"").await?;
    loop {
        let receipt = Receipt::decode(&stored)?;
        let wanted = receipt.candidates.len();
        let (mut candidates, work) = take(partitions, lease, owner, receipt.candidates).await?;
        if receipt.sealed {
            return Ok(work);
        }
        let bytes: usize = work.iter().map(UnfinishedKey::bytes).sum();
        let keys = limit.saturating_sub(work.len());
        let bytes = partitions
            .context
            .options
            .reclaim_bytes()
            .saturating_sub(bytes);
        let is_contended = work.len() < wanted;
        let mut more = find(partitions, lease, keys, bytes, is_contended).await?;
        // A key that moves while the queues are read can be found twice.
        let mut listed = HashSet::<_>::from_iter(candidates.iter().map(|taken| taken.key.clone()));
        more.retain(|candidate| listed.insert(candidate.key.clone()));

        let sealed = more.is_empty();
        candidates.append(&mut more);
        let next = Receipt { sealed, candidates }.encode();
        stored = match request.retry_id {
            Some(_) => swap_receipt(&stored, &next).await?,
            None => next.clone(),
        };
        if sealed && stored == next {
            return Ok(work);
        }
    }
}

/// Takes the candidates that nobody else has, and returns all that `owner` now owns.
async fn take(
    partitions: &Partitions,
    lease: LeaseId,
    owner: RetryId,
    candidates: Vec<Candidate>,
) -> Result<(Vec<Candidate>, Vec<UnfinishedKey>)> {
    let hash = |candidate: &Candidate| partitions.mirror.rules.hash(&candidate.key);
    let pieces = partitions
        .keyspace
        .split(candidates.iter().map(hash).enumerate());
    let retry_id = codec::retry_id(Some(owner));
    let taking = pieces.iter().map(|(partition, indexes)| {
        let pair = |&index: &usize| {
            let Candidate { key, turn, .. } = &candidates[index];
            (key, turn.map(codec::time).unwrap_or_default())
        };
        let arguments = (
            lease.to_string(),
            &retry_id[..],
            Vec::from_iter(indexes.iter().map(pair)),
        );
        partitions.ask_work::<Vec<Described>>(*partition, "take", arguments, Replicated)
    });
    let mut taken = vec![None; candidates.len()];
    for (index, described) in by_index(&pieces, try_join_all(taking).await?) {
        taken[index] = codec::read_work(&candidates[index].as_first_sent(), &described)?;
    }
    let owned = candidates.into_iter().zip(taken);
    let owned = owned.filter_map(|(candidate, work)| {
        Some((
            Candidate {
                turn: None,
                ..candidate
            },
            work?,
        ))
    });
    Ok(owned.unzip())
}

/// Up to `keys` keys that the lease may take next, stopping once they pass `bytes`.
async fn find(
    partitions: &Partitions,
    lease: LeaseId,
    keys: usize,
    bytes: usize,
    is_contended: bool,
) -> Result<Vec<Candidate>> {
    if keys == 0 || bytes == 0 {
        return Ok(Vec::new());
    }
    loop {
        let has_more = refill::step(partitions).await? == refill::Emptied::NotAll;
        let (shares, queued) = plan(partitions, lease, keys).await?;
        if has_more && queued < keys as u64 {
            continue;
        }
        let each = bytes / shares.len().max(1);
        let reading = shares
            .iter()
            .map(|share| share.read(partitions, each, is_contended));
        let (mut found, mut size) = (Vec::new(), 0);
        for (candidate, bytes_of_it) in try_join_all(reading).await?.into_iter().flatten() {
            if size >= bytes {
                break;
            }
            size += bytes_of_it;
            found.push(candidate);
        }
        // An empty answer says that there is nothing to take, so a lost race must not cause one.
        if !found.is_empty() || shares.is_empty() {
            return Ok(found);
        }
    }
}

/// How many keys to take from one queue of one partition.
struct QueueShare {
    queue: (usize, Holder),
    keys: usize,
    waiting: usize,
}

impl QueueShare {
    /// Its keys, each with roughly its size in an answer, until they pass `bytes`.
    async fn read(
        &self,
        partitions: &Partitions,
        bytes: usize,
        is_contended: bool,
    ) -> Result<Vec<(Candidate, usize)>> {
        // From a random place, so that workers who have gone for the same keys seldom do so again.
        // The store walks past the keys that it skips, so the place is near the start.
        let blocks = (self.waiting.min(4 * CALL_KEYS) / self.keys).max(1);
        let mut skip = if is_contended {
            self.keys * fastrand::usize(..blocks)
        } else {
            0
        };
        let (mut found, mut size, mut from) = (Vec::new(), 0, Vec::new());
        loop {
            let range = skip..skip + CALL_KEYS.min(self.keys - found.len());
            let page = outcomes::held(partitions, self.queue, &from, range, bytes - size).await?;
            let is_last = page.is_empty();
            for (key, row, entry) in page {
                let entry = codec::read_entry(&entry)?.ok_or_else(codec::damaged)?;
                let (spelling, payload) = entry.stored_parts();
                let bytes_of_it =
                    key.len().max(spelling.len()) + payload.len() + codec::version_bytes(&row);
                (size, skip) = (size + bytes_of_it, 0);
                from = [&codec::time(entry.turn), &key, &[0][..]].concat();
                let (turn, spelling) = (Some(entry.turn), entry.spelling);
                found.push((
                    Candidate {
                        turn,
                        key,
                        spelling,
                    },
                    bytes_of_it,
                ));
            }
            if is_last || found.len() >= self.keys || size >= bytes {
                return Ok(found);
            }
        }
    }
}

/// Also returns how many keys are queued.
async fn plan(
    partitions: &Partitions,
    lease: LeaseId,
    limit: usize,
) -> Result<(Vec<QueueShare>, u64)> {
    let queues = (0..=MAX_LAPSES).map(|lapses| codec::holder(Holder::Queue(lapses)));
    let holders = Vec::from_iter(queues.chain([lease.to_string(), format!("{lease}!")]));
    let counts = refill::survey(partitions, &holders).await?;
    let [held, isolated] = [2, 1].map(|back| refill::total(&counts, holders.len() - back));
    let limit = if isolated > 0 { 0 } else { limit };
    let mut order = Vec::from_iter(counts.iter().enumerate());
    fastrand::shuffle(&mut order);
    let mut shares = Vec::new();
    let waiting = |lapses: u8| refill::total(&counts, lapses.into());
    for (lapses, mut wanted) in reclaim_quotas(limit, held, waiting) {
        for &(partition, counts) in &order {
            let waiting = counts
                .get(usize::from(lapses))
                .map_or(0, |&keys| keys as usize);
            let (queue, keys) = ((partition, Holder::Queue(lapses)), wanted.min(waiting));
            shares.extend((keys > 0).then_some(QueueShare {
                queue,
                keys,
                waiting,
            }));
            wanted -= keys;
        }
    }
    Ok((shares, (0..=MAX_LAPSES).map(waiting).sum()))
}
