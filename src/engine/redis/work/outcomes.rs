//! What a caller reports about unfinished keys, and the list of those that are set aside.

use std::ops::Range;

use futures_util::future::try_join_all;
use redis::ToRedisArgs;

use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::partitions::{leases, status};
use crate::engine::redis::store::codec::{self, Described};
use crate::engine::redis::store::scripts::CALL_KEYS;
use crate::engine::redis::store::scripts::Consistency::{Primary, Replicated};
use crate::engine::set_aside::{self, Cause};
use crate::engine::{MAX_WORK_BYTES, SetAsidePage};
use crate::lsm::keys::successor;
use crate::model::{Failure, Holder, KeyBatch, LeaseId};
use crate::util::millis;
use crate::{Error, Result};

/// Runs an operation that takes keys with their expected versions, and counts those it changed.
pub async fn change(
    partitions: &Partitions,
    op: &str,
    terms: impl ToRedisArgs,
    keys: &KeyBatch,
) -> Result<u64> {
    let sent = Vec::from_iter(keys.expected_versions());
    let hashes = sent.iter().map(|&(index, _)| keys.hashes()[index]);
    let pieces = partitions.keyspace.split(hashes.enumerate());
    let changing = pieces.iter().map(async |(partition, places)| {
        let pair = |&at: &usize| {
            let (index, expected) = sent[at];
            (
                keys.key(index),
                expected.map_or(codec::ANY_VERSION, codec::version),
            )
        };
        let arguments = (&terms, Vec::from_iter(places.iter().map(pair)));
        let (changed, set_aside) = partitions
            .ask_work(*partition, op, arguments, Replicated)
            .await?;
        set_aside::log(&partitions.name, set_aside, Cause::Failure);
        Ok::<u64, Error>(changed)
    });
    Ok(try_join_all(changing).await?.iter().sum())
}

pub async fn fail(
    partitions: &Partitions,
    keys: &KeyBatch,
    lease: LeaseId,
    failure: Failure,
) -> Result<u64> {
    match leases::ttl(partitions, "ttl", lease, Primary).await {
        Err(Error::LeaseLapsed) => return Ok(0),
        ttl => ttl?,
    };
    let delay = failure.retry_after.map(|delay| millis(delay).to_string());
    let terms = (
        lease.to_string(),
        partitions.context.options.max_attempts,
        delay.unwrap_or_default(),
        failure.reason.as_deref().unwrap_or_default(),
    );
    change(partitions, "fail", terms, keys).await
}

/// Some of a holder's keys in one partition, counted from the position `from`: at least one if
/// there are any, and no more once they pass `bytes`.
pub async fn held(
    partitions: &Partitions,
    (partition, holder): (usize, Holder),
    from: &[u8],
    range: Range<usize>,
    bytes: usize,
) -> Result<Vec<Described>> {
    let arguments = (codec::holder(holder), from, range.start, range.len(), bytes);
    partitions
        .ask_work(partition, "held", arguments, Primary)
        .await
}

/// A position is a key after the two bytes of its partition.
pub async fn set_aside(partitions: &Partitions, from: &[u8], limit: usize) -> Result<SetAsidePage> {
    let (status, mut page) = (
        status::after_sweep(partitions).await?,
        SetAsidePage::default(),
    );
    let holdings = status.holdings().filter(|h| h.holder == Holder::SetAside);
    for partition in Vec::from_iter(holdings.map(|holding| holding.partition)) {
        let start = (partition as u16).to_be_bytes();
        let mut next = match from.strip_prefix(&start) {
            Some(key) => key.to_vec(),
            None if from < &start[..] => Vec::new(),
            None => continue,
        };
        loop {
            let (place, wanted) = (
                (partition, Holder::SetAside),
                CALL_KEYS.min(limit.saturating_add(1)),
            );
            let found = held(partitions, place, &next, 0..wanted, MAX_WORK_BYTES).await?;
            let Some((last, ..)) = found.last() else {
                break;
            };
            next = successor(last);
            for described in &found {
                if let Some(key) = codec::read_work(&described.0, described)?
                    && !page.push(&[&start, &described.0[..]].concat(), key, limit)
                {
                    return Ok(page);
                }
            }
        }
    }
    Ok(page)
}
