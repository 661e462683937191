//! What a caller reports about unfinished keys: that they are done, have failed, or should be tried
//! again.

use futures_util::future::try_join_all;
use redis::ToRedisArgs;

use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::partitions::leases;
use crate::engine::redis::store::client::Consistency::Replicated;
use crate::engine::redis::store::client::NO_ARGUMENTS;
use crate::engine::redis::store::codec;
use crate::engine::set_aside::{self, Cause};
use crate::model::{Failure, KeyBatch, LeaseId};
use crate::util::millis;
use crate::{Error, Result};

pub async fn ack(partitions: &Partitions, keys: &KeyBatch) -> Result<u64> {
    change(partitions, "ack", NO_ARGUMENTS, keys).await
}

pub async fn requeue(partitions: &Partitions, keys: &KeyBatch) -> Result<u64> {
    change(partitions, "requeue", NO_ARGUMENTS, keys).await
}

pub async fn fail(
    partitions: &Partitions,
    keys: &KeyBatch,
    lease: LeaseId,
    failure: Failure,
) -> Result<u64> {
    match leases::check_live(partitions, lease).await {
        Ok(()) => {}
        Err(Error::LeaseLapsed) => return Ok(0),
        Err(why) => return Err(why),
    }
    // An empty delay means that there is no retry.
    let delay = failure.retry_after.map(|delay| millis(delay).to_string());
    let arguments = (
        lease.to_string(),
        partitions.context.options.max_attempts,
        delay.unwrap_or_default(),
        failure.reason.as_deref().unwrap_or_default(),
    );
    change(partitions, "fail", arguments, keys).await
}

/// Runs an operation that takes `first_arguments` and then keys with their expected versions.
/// Returns how many keys it changed.
async fn change(
    partitions: &Partitions,
    op: &str,
    first_arguments: impl ToRedisArgs,
    keys: &KeyBatch,
) -> Result<u64> {
    // The pieces index this list, not the batch: a key may be in it with several versions.
    let sent = Vec::from_iter(keys.expected_versions());
    let hashes = sent.iter().map(|&(index, _)| keys.hashes()[index]);
    let pieces = partitions.keyspace.split(hashes.enumerate());

    let key_and_version = |&at: &usize| {
        let (index, expected) = sent[at];
        let version = expected.map_or(codec::ANY_VERSION, codec::version);
        (keys.key(index), version)
    };
    let changing = pieces.iter().map(async |piece| {
        let pairs: Vec<_> = piece.indexes.iter().map(key_and_version).collect();
        let (changed, set_aside): (u64, u64) = partitions
            .ask_work(piece.partition, op, (&first_arguments, pairs), Replicated)
            .await?;
        set_aside::log(&partitions.name, set_aside, Cause::Failure);
        Ok::<u64, Error>(changed)
    });
    Ok(try_join_all(changing).await?.iter().sum())
}
