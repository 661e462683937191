//! Claiming, checking and removing keys. A batch becomes one call for each partition that it
//! touches, and fails as a whole if any call does.

use std::sync::Arc;

use futures_util::future::try_join_all;
use redis::FromRedisValue;

use super::catalog::keyspace::{Piece, by_index};
use super::net::ScriptCall;
use super::partitions::handle::Partitions;
use super::partitions::leases;
use super::partitions::mirror::Effect;
use super::partitions::scan::{KeyScan, ScanForm};
use super::store::codec::{self, Described};
use super::store::scripts::{CALL_KEYS, parse};
use crate::Result;
use crate::engine::{Claim, Entry, STEP_BYTES, Verdict};
use crate::model::{KeyBatch, Unfinished};
use crate::util::{Millis, millis};

fn split(partitions: &Partitions, keys: &KeyBatch) -> Vec<Piece> {
    let hashes = keys.hashes().iter().copied();
    partitions.keyspace.split(hashes.enumerate())
}

fn with_keys(call: ScriptCall, keys: &KeyBatch, indexes: &[usize]) -> ScriptCall {
    (indexes.iter()).fold(call, |call, &index| call.with(keys.key(index)))
}

/// The result of an operation that takes only keys, for each piece.
async fn ask_each<T: FromRedisValue>(
    partitions: &Partitions,
    op: &str,
    keys: &KeyBatch,
    pieces: &[Piece],
) -> Result<Vec<T>> {
    let asking = pieces.iter().map(|(partition, indexes)| {
        let call = partitions.call(*partition, op);
        partitions.ask(*partition, with_keys(call, keys, indexes))
    });
    try_join_all(asking).await
}

/// The filter's "no" only picks the cheaper of two ways in which the store decides, so a claim
/// is right even if the filter is not.
pub async fn claim(
    partitions: &Partitions,
    keys: &KeyBatch,
    claim: &Claim,
) -> Result<Vec<Verdict>> {
    let (hashes, mirror) = (keys.hashes(), &partitions.mirror);
    let maybe = mirror.filter.contains(hashes);
    let is_unseen = |index: usize| maybe.as_ref().is_some_and(|maybe| !maybe[index]);
    let (ttl, versioned) = (claim.ttl.map_or(0, millis), keys.versions().is_some());

    let mut pieces = split(partitions, keys);
    for (_, indexes) in &mut pieces {
        indexes.sort_by_key(|&index| !is_unseen(index));
    }
    let claiming = pieces.iter().map(|(partition, indexes)| {
        let unseen = indexes.partition_point(|&index| is_unseen(index));
        let (fence, retry_id) = (
            partitions.context.store.unique(),
            codec::retry_id(claim.retry_id),
        );
        let terms = (fence, &retry_id[..], ttl, unseen, indexes.len(), versioned);
        let call = partitions.call(*partition, "claim").with(terms);
        let mut call = with_keys(call, keys, indexes);
        for &index in indexes.iter().filter(|_| versioned) {
            call = call.with(codec::version(keys.version(index)));
        }
        for unfinished in indexes
            .iter()
            .map_while(|&index| claim.unfinished(keys, index))
        {
            call = call.with(codec::entry(&unfinished));
        }
        let effect = Effect::Claim(indexes.iter().map(|&index| hashes[index]).collect());
        partitions.send(*partition, call, effect)
    });
    let replies = try_join_all(claiming).await?.into_iter();
    let replies = replies.map(|reply| parse::<Vec<u8>>(reply.value));

    let mut new = vec![Verdict::Duplicate; keys.len()];
    let (mut negatives, mut false_positives) = (0, 0);
    for (index, answer) in by_index(&pieces, replies.collect::<Result<_>>()?) {
        new[index] = match answer {
            b'd' => Verdict::Duplicate,
            b'c' => Verdict::Changed,
            _ => Verdict::New,
        };
        negatives += usize::from(answer == b'a' && is_unseen(index));
        false_positives += usize::from(answer == b'a' && !is_unseen(index));
    }
    if maybe.is_some() {
        mirror.counters.filtered(negatives, false_positives);
    }
    mirror.counters.confirmed(0, keys.len() - negatives);
    Ok(new)
}

/// Keys that the filter rules out are not sent, but their partitions are still called, for their
/// fences. A "no" counts only if the filter still gives it after those replies.
pub async fn check(partitions: &Partitions, keys: &KeyBatch) -> Result<Vec<bool>> {
    let (filter, counters) = (&partitions.mirror.filter, &partitions.mirror.counters);
    let (mut present, mut pieces) = (vec![false; keys.len()], split(partitions, keys));
    let Some(sent) = filter.contains(keys.hashes()) else {
        read(partitions, keys, &pieces, &mut present).await?;
        return Ok(present);
    };
    for (_, indexes) in &mut pieces {
        indexes.retain(|&index| sent[index]);
    }
    read(partitions, keys, &pieces, &mut present).await?;

    let maybe = filter.contains(keys.hashes());
    let in_doubt = |&(index, _): &(usize, u64)| {
        !sent[index] && maybe.as_ref().is_none_or(|maybe| maybe[index])
    };
    let hashes = keys.hashes().iter().copied().enumerate();
    let doubted = partitions.keyspace.split(hashes.filter(in_doubt));
    read(partitions, keys, &doubted, &mut present).await?;

    if let Some(maybe) = maybe {
        let absent = present.iter().filter(|&&present| !present).count();
        let negatives = (0..keys.len()).filter(|&i| !sent[i] && !maybe[i]).count();
        counters.filtered(negatives, absent - negatives);
    }
    Ok(present)
}

async fn read(
    partitions: &Partitions,
    keys: &KeyBatch,
    pieces: &[Piece],
    present: &mut [bool],
) -> Result<()> {
    let replies: Vec<Vec<u8>> = ask_each(partitions, "check", keys, pieces).await?;
    let reads = pieces.iter().map(|(_, indexes)| indexes.len()).sum();
    partitions.mirror.counters.confirmed(0, reads);
    by_index(pieces, replies).for_each(|(index, answer)| present[index] = answer == b'y');
    Ok(())
}

/// The filter's answers, once the fences have shown that it is still complete.
pub async fn maybe(partitions: &Partitions, keys: &KeyBatch) -> Result<Vec<bool>> {
    let filter = &partitions.mirror.filter;
    let mut maybe = None;
    if filter.is_complete() {
        let mut pieces = split(partitions, keys);
        pieces.iter_mut().for_each(|(_, indexes)| indexes.clear());
        ask_each::<()>(partitions, "check", keys, &pieces).await?;
        maybe = filter.contains(keys.hashes());
    }
    Ok(maybe.unwrap_or_else(|| vec![true; keys.len()]))
}

pub async fn lookup(partitions: &Partitions, keys: &KeyBatch) -> Result<Vec<Option<Entry>>> {
    let pieces = split(partitions, keys);
    let replies: Vec<(Millis, Vec<Described>)> =
        ask_each(partitions, "lookup", keys, &pieces).await?;
    let now = replies.iter().map(|reply| reply.0).max().unwrap_or(0);
    let mut entries = vec![None; keys.len()];
    for (index, (_, row, entry)) in by_index(&pieces, replies.into_iter().map(|r| r.1).collect()) {
        let unfinished = codec::read_entry(&entry)?;
        entries[index] = codec::read_row(&row)?.map(|row| Entry {
            row,
            unfinished,
            reclaimable: false,
        });
    }
    let lease = |entry: &Entry| entry.unfinished.as_ref()?.holder.lease();
    let lapsed = leases::lapsed_among(
        partitions,
        entries.iter().flatten().filter_map(lease).collect(),
    );
    let lapsed = lapsed.await?;
    for entry in entries.iter_mut().flatten() {
        let is_reclaimable = |key: &Unfinished| key.is_reclaimable(now, |id| lapsed.contains(&id));
        entry.reclaimable = entry.unfinished.as_ref().is_some_and(is_reclaimable);
    }
    Ok(entries)
}

pub async fn remove(partitions: &Partitions, keys: &KeyBatch) -> Result<u64> {
    let pieces = split(partitions, keys).into_iter();
    let removing = pieces.map(|(partition, indexes)| {
        let call = partitions.call(partition, "remove");
        partitions.send_removal(partition, with_keys(call, keys, &indexes))
    });
    Ok(try_join_all(removing).await?.iter().sum())
}

/// Keys are gathered over several pages, as a page of a large set has few under any one prefix.
pub async fn remove_prefix(partitions: &Arc<Partitions>, prefix: Vec<u8>) -> Result<u64> {
    let mut scan = KeyScan::new(partitions.clone(), ScanForm::All, prefix);
    let (mut found, mut removed) = (Vec::new(), 0);
    while let Some((partition, mut page)) = scan.next::<Vec<u8>>().await? {
        found.append(&mut page);
        if found.iter().map(Vec::len).sum::<usize>() < STEP_BYTES && scan.is_in(partition) {
            continue;
        }
        let removing = found.chunks(CALL_KEYS).map(|keys| {
            let call = partitions.call(partition, "remove");
            partitions.send_removal(partition, call.with(keys))
        });
        removed += try_join_all(removing).await?.iter().sum::<u64>();
        found.clear();
    }
    Ok(removed)
}
