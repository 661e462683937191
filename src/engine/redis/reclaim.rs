//! Taking over the keys of lapsed leases, and listing those that were set aside.
//!
//! A reclaim spans partitions, so it cannot be one atomic step. It writes the keys that it means to
//! take into its receipt first, then takes them, and seals the receipt when it has enough or finds
//! no more. Every step can be repeated, so a retry at any replica finishes the same work and gives
//! the same answer.

use std::collections::HashSet;
use std::ops::Range;

use futures_util::future::try_join_all;

use super::codec::{self, Candidate, Described, Receipt};
use super::keyspace::by_index;
use super::partitions::Partitions;
use super::status::Holding;
use super::store::{
    CALL_KEYS,
    Consistency::{Primary, Replicated},
};
use super::{leases, status};
use crate::engine::MAX_WORK_BYTES;
use crate::model::{Holder, LeaseId, Reclaim, RetryId, UnfinishedKey};
use crate::{Error, Result};

pub async fn reclaim(partitions: &Partitions, terms: Reclaim) -> Result<Vec<UnfinishedKey>> {
    let Reclaim { lease, limit, .. } = terms;
    let unique = || RetryId::of([&partitions.context.store.unique().to_be_bytes()[..]]);
    let owner = terms.retry_id.unwrap_or_else(unique);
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
        let (mut candidates, work) = take(partitions, lease, owner, receipt.candidates).await?;
        if receipt.sealed {
            return Ok(work);
        }
        let bytes: usize = work.iter().map(codec::work_bytes).sum();
        let keys = limit.saturating_sub(work.len());
        let bytes = MAX_WORK_BYTES.saturating_sub(bytes);
        let mut more = find_lapsed(partitions, lease, keys, bytes).await?;
        let taken: HashSet<_> = candidates.iter().map(|taken| &taken.key).collect();
        more.retain(|candidate| !taken.contains(&candidate.key));

        let sealed = more.is_empty();
        candidates.append(&mut more);
        let next = Receipt { sealed, candidates }.encode();
        stored = match terms.retry_id {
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
    let (retry_id, max_attempts) = (
        codec::retry_id(Some(owner)),
        partitions.context.options.max_attempts,
    );
    let taking = pieces.iter().map(|(partition, indexes)| {
        let terms = (lease.to_string(), &retry_id[..], max_attempts);
        let mut call = partitions.call(*partition, "take").with(terms);
        for Candidate { key, from, .. } in indexes.iter().map(|&index| &candidates[index]) {
            call = call.with((key, from.map_or("-".into(), codec::holder)));
        }
        partitions.ask::<Vec<Described>>(*partition, call)
    });
    let replies = try_join_all(taking).await?;

    let mut entries = vec![None; candidates.len()];
    for (index, (_, row, entry)) in by_index(&pieces, replies) {
        entries[index] = (!row.is_empty()).then_some(entry);
    }
    let (mut owned, mut work) = (Vec::new(), Vec::new());
    for (mut candidate, entry) in candidates.into_iter().zip(entries) {
        let Some(entry) = entry else { continue };
        let unfinished = codec::read_entry(&entry)?;
        work.push(UnfinishedKey::new(candidate.as_first_sent(), unfinished));
        candidate.from = None;
        owned.push(candidate);
    }
    Ok((owned, work))
}

/// Up to `keys` keys of lapsed leases, stopping once they pass `bytes`.
async fn find_lapsed(
    partitions: &Partitions,
    taker: LeaseId,
    keys: usize,
    bytes: usize,
) -> Result<Vec<Candidate>> {
    if keys == 0 || bytes == 0 {
        return Ok(Vec::new());
    }
    let status = status::read(partitions).await?;
    let live = leases::live(partitions, Replicated).await?;
    if live.has_lapsed(Holder::Lease(taker)) {
        return Err(Error::LeaseLapsed);
    }
    let mut lapsed: Vec<_> = (status.holdings())
        .filter(|holding| live.has_lapsed(holding.holder))
        .collect();
    fastrand::shuffle(&mut lapsed);
    let mut wanted = keys.min(CALL_KEYS);
    let quotas = lapsed.into_iter().map_while(|holding| {
        let count = wanted.min(holding.keys as usize);
        wanted -= count;
        (count > 0).then_some((holding, count))
    });
    let quotas: Vec<_> = quotas.collect();
    let share = bytes / quotas.len().max(1);
    let reading =
        (quotas.iter()).map(|&(holding, count)| sample(partitions, holding, count, share));

    let (mut found, mut size) = (Vec::new(), 0);
    for (key, _, entry) in try_join_all(reading).await?.into_iter().flatten() {
        if size >= bytes {
            break;
        }
        let entry = codec::read_entry(&entry)?.ok_or_else(codec::damaged)?;
        size += codec::work_bytes(&entry.clone().with_key(&key));
        found.push(Candidate {
            from: Some(entry.holder),
            key,
            spelling: entry.spelling,
        });
    }
    Ok(found)
}

/// A holder's keys from a random place, so that workers who reclaim at once seldom go for the
/// same ones. The store walks past the keys that it skips, so the place is near the start.
async fn sample(
    partitions: &Partitions,
    holding: Holding,
    count: usize,
    bytes: usize,
) -> Result<Vec<Described>> {
    let blocks = (holding.keys as usize).min(4 * CALL_KEYS) / count;
    let start = count * fastrand::usize(..blocks);
    match held(partitions, holding, start..start + count, bytes).await? {
        none if none.is_empty() && start > 0 => held(partitions, holding, 0..count, bytes).await,
        some => Ok(some),
    }
}

/// Some of a holder's keys: at least one if there are any, and no more once they pass `bytes`.
async fn held(
    partitions: &Partitions,
    holding: Holding,
    range: Range<usize>,
    bytes: usize,
) -> Result<Vec<Described>> {
    let call = (partitions.keyspace).keys_call(holding.partition, "held", Primary);
    let call = call.with((
        codec::holder(holding.holder),
        range.start,
        range.len(),
        bytes,
    ));
    partitions.ask(holding.partition, call).await
}

pub async fn set_aside(partitions: &Partitions, limit: usize) -> Result<Vec<UnfinishedKey>> {
    let status = status::after_sweep(partitions).await?;
    let holdings = status.holdings().filter(|h| h.holder == Holder::SetAside);
    let (mut list, mut size) = (Vec::new(), 0);
    for holding in holdings.collect::<Vec<_>>() {
        let mut read = 0;
        while read < holding.keys as usize {
            let page = held(partitions, holding, read..read + CALL_KEYS, MAX_WORK_BYTES);
            let page = page.await?;
            if page.is_empty() {
                break;
            }
            read += page.len();
            for (key, _, entry) in page.iter().filter(|(_, row, _)| !row.is_empty()) {
                if list.len() == limit || size >= MAX_WORK_BYTES {
                    return Ok(list);
                }
                let work = codec::read_entry(entry)?
                    .ok_or_else(codec::damaged)?
                    .with_key(key);
                size += codec::work_bytes(&work);
                list.push(work);
            }
        }
    }
    Ok(list)
}
