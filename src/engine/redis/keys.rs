//! Claiming, checking and removing keys. A batch becomes one call for each partition that it
//! touches, and fails as a whole if any call does.
//!
//! The filter spares the store work only in `check` and `maybe`. A claim sends every key.

use std::sync::Arc;

use futures_util::future::try_join_all;
use redis::FromRedisValue;

use super::catalog::keyspace::{Piece, by_index};
use super::net::ScriptCall;
use super::partitions::handle::Partitions;
use super::partitions::leases;
use super::partitions::mirror::Effect;
use super::partitions::scan::{KeyScan, ScanForm, ScanPage};
use super::store::client::{CALL_KEYS, parse};
use super::store::codec::{self, Described, claimed};
use crate::Result;
use crate::engine::{Claim, Entry, STEP_BYTES, Verdict};
use crate::model::KeyBatch;
use crate::util::{Millis, millis};

fn split(partitions: &Partitions, keys: &KeyBatch) -> Vec<Piece> {
    let hashes = keys.hashes().iter().copied();
    partitions.keyspace.split(hashes.enumerate())
}

fn with_keys(mut call: ScriptCall, keys: &KeyBatch, piece: &Piece) -> ScriptCall {
    for &index in &piece.indexes {
        call = call.with(keys.key(index));
    }
    call
}

/// Runs an operation that takes only keys, and returns its result for each piece.
async fn ask_each<T: FromRedisValue>(
    partitions: &Partitions,
    op: &str,
    keys: &KeyBatch,
    pieces: &[Piece],
) -> Result<Vec<T>> {
    let asking = pieces.iter().map(|piece| {
        let call = partitions.call(piece.partition, op);
        partitions.ask(piece.partition, with_keys(call, keys, piece))
    });
    try_join_all(asking).await
}

/// The store decides every key, so a claim is right even if the filter is wrong. The filter only
/// chooses how the script does it: a key that it rules out gets its own `HSETNX`, and the others are
/// read together and then written together. The first way is not cheaper.
pub async fn claim(
    partitions: &Partitions,
    keys: &KeyBatch,
    claim: &Claim,
) -> Result<Vec<Verdict>> {
    let mirror = &partitions.mirror;
    let maybe = mirror.filter.contains(keys.hashes());
    let is_ruled_out = |index: usize| maybe.as_ref().is_some_and(|maybe| !maybe[index]);

    // The script takes the keys that the filter rules out first.
    let mut pieces = split(partitions, keys);
    for piece in &mut pieces {
        piece.indexes.sort_by_key(|&index| !is_ruled_out(index));
    }
    let claiming = pieces.iter().map(|piece| {
        let ruled_out = piece.indexes.partition_point(|&index| is_ruled_out(index));
        let call = claim_call(partitions, keys, claim, piece, ruled_out);
        let hashes = piece
            .indexes
            .iter()
            .map(|&index| keys.hashes()[index])
            .collect();
        partitions.send(piece.partition, call, Effect::Claim { hashes })
    });
    let replies = try_join_all(claiming).await?;
    let answers: Result<Vec<Vec<u8>>> = replies
        .into_iter()
        .map(|reply| parse(reply.value))
        .collect();

    let mut verdicts = vec![Verdict::Duplicate; keys.len()];
    let mut negatives = 0;
    let mut false_positives = 0;
    for (index, answer) in by_index(&pieces, answers?)? {
        verdicts[index] = match answer {
            claimed::DUPLICATE => Verdict::Duplicate,
            claimed::CHANGED => Verdict::Changed,
            _ => Verdict::New,
        };
        if answer == claimed::ADDED {
            if is_ruled_out(index) {
                negatives += 1;
            } else {
                false_positives += 1;
            }
        }
    }

    if maybe.is_some() {
        mirror.counters.filtered(negatives, false_positives);
    }
    mirror.counters.looked_up(0, keys.len() - negatives);
    Ok(verdicts)
}

/// The call of `ops.claim` for one piece, whose first `ruled_out` keys are not in the filter.
fn claim_call(
    partitions: &Partitions,
    keys: &KeyBatch,
    claim: &Claim,
    piece: &Piece,
    ruled_out: usize,
) -> ScriptCall {
    let next_fence = partitions.context.store.unique();
    let retry_id = codec::retry_id(claim.retry_id);
    let ttl = claim.ttl.map_or(0, millis);
    let count = piece.indexes.len();
    let versioned = keys.versions().is_some();
    let mut call = partitions.call(piece.partition, "claim");
    call = call.with((next_fence, &retry_id[..], ttl, ruled_out, count, versioned));

    call = with_keys(call, keys, piece);
    if versioned {
        for &index in &piece.indexes {
            call = call.with(codec::version(keys.version(index)));
        }
    }
    for &index in &piece.indexes {
        // Either all of a claim's keys are unfinished, or none is.
        let Some(unfinished) = claim.unfinished(keys, index) else {
            break;
        };
        call = call.with(codec::entry(&unfinished));
    }
    call
}

/// Keys that the filter rules out are not sent, but their partitions are still called, for their
/// fences. A "no" counts only if the filter still gives it after those replies.
pub async fn check(partitions: &Partitions, keys: &KeyBatch) -> Result<Vec<bool>> {
    let mirror = &partitions.mirror;
    let mut present = vec![false; keys.len()];
    let mut pieces = split(partitions, keys);
    let Some(sent) = mirror.filter.contains(keys.hashes()) else {
        read_presence(partitions, keys, &pieces, &mut present).await?;
        return Ok(present);
    };
    for piece in &mut pieces {
        piece.indexes.retain(|&index| sent[index]);
    }
    read_presence(partitions, keys, &pieces, &mut present).await?;

    // Ask the filter again, and read the keys that were not sent and that it no longer rules out.
    let maybe = mirror.filter.contains(keys.hashes());
    let is_ruled_out = |index: usize| maybe.as_ref().is_some_and(|maybe| !maybe[index]);
    let hashes = keys.hashes().iter().copied().enumerate();
    let in_doubt = hashes.filter(|&(index, _)| !sent[index] && !is_ruled_out(index));
    let doubted = partitions.keyspace.split(in_doubt);
    read_presence(partitions, keys, &doubted, &mut present).await?;

    if let Some(maybe) = maybe {
        let absent = present.iter().filter(|&&present| !present).count();
        let negatives = (0..keys.len()).filter(|&i| !sent[i] && !maybe[i]).count();
        mirror.counters.filtered(negatives, absent - negatives);
    }
    Ok(present)
}

/// Asks the store about the pieces' keys, and writes the answers to `present`.
async fn read_presence(
    partitions: &Partitions,
    keys: &KeyBatch,
    pieces: &[Piece],
    present: &mut [bool],
) -> Result<()> {
    let replies: Vec<Vec<u8>> = ask_each(partitions, "check", keys, pieces).await?;
    let reads = pieces.iter().map(|piece| piece.indexes.len()).sum();
    partitions.mirror.counters.looked_up(0, reads);
    for (index, answer) in by_index(pieces, replies)? {
        present[index] = answer == b'y';
    }
    Ok(())
}

/// The filter's answers, once the fences have shown that it is still complete. Without a complete
/// filter, every key may be present.
pub async fn maybe(partitions: &Partitions, keys: &KeyBatch) -> Result<Vec<bool>> {
    let filter = &partitions.mirror.filter;
    if filter.is_complete() {
        // A check of no keys brings a partition's fence to the mirror.
        let mut pieces = split(partitions, keys);
        for piece in &mut pieces {
            piece.indexes.clear();
        }
        ask_each::<()>(partitions, "check", keys, &pieces).await?;
        if let Some(maybe) = filter.contains(keys.hashes()) {
            return Ok(maybe);
        }
    }
    Ok(vec![true; keys.len()])
}

pub async fn lookup(partitions: &Partitions, keys: &KeyBatch) -> Result<Vec<Option<Entry>>> {
    let pieces = split(partitions, keys);
    let replies: Vec<(Millis, Vec<Described>)> =
        ask_each(partitions, "lookup", keys, &pieces).await?;
    let now = replies.iter().map(|&(now, _)| now).max().unwrap_or(0);
    let answers = replies
        .into_iter()
        .map(|(_, described)| described)
        .collect();

    let mut entries = vec![None; keys.len()];
    for (index, described) in by_index(&pieces, answers)? {
        let unfinished = codec::read_entry(&described.entry)?;
        entries[index] = codec::read_row(&described.row)?.map(|row| Entry {
            row,
            unfinished,
            reclaimable: false,
        });
    }

    // Whether a key under a lease is reclaimable depends on the lease, which only the set's home
    // partition knows.
    let lease_of = |entry: &Entry| entry.unfinished.as_ref()?.holder.lease();
    let holding_leases = entries.iter().flatten().filter_map(lease_of).collect();
    let lapsed = leases::lapsed_among(partitions, holding_leases).await?;
    for entry in entries.iter_mut().flatten() {
        if let Some(unfinished) = &entry.unfinished {
            entry.reclaimable = unfinished.is_reclaimable(now, |id| lapsed.contains(&id));
        }
    }
    Ok(entries)
}

pub async fn remove(partitions: &Partitions, keys: &KeyBatch) -> Result<u64> {
    let removing = split(partitions, keys).into_iter().map(|piece| {
        let call = partitions.call(piece.partition, "remove");
        partitions.send_removal(piece.partition, with_keys(call, keys, &piece))
    });
    Ok(try_join_all(removing).await?.iter().sum())
}

/// Keys are gathered over several pages, as a page of a large set has few under any one prefix.
pub async fn remove_prefix(partitions: &Arc<Partitions>, prefix: Vec<u8>) -> Result<u64> {
    let mut scan = KeyScan::new(partitions.clone(), ScanForm::All, prefix);
    let mut found = Vec::new();
    let mut removed = 0;
    while let Some(ScanPage {
        partition,
        mut items,
    }) = scan.next::<Vec<u8>>().await?
    {
        found.append(&mut items);
        let found_bytes: usize = found.iter().map(Vec::len).sum();
        if found_bytes < STEP_BYTES && scan.is_in(partition) {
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
