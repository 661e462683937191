//! Hands the unfinished keys of ended leases to a live one. A set has one reclaim at a time: it
//! reads its candidates on another thread, and the writer then checks that each is unchanged.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::handle::EmbeddedSet;
use super::leases;
use super::reads::IndexEntry;
use super::schema::{self, Space, StoredRow};
use super::screen::{Need, Screen};
use super::state::{Reclaims, SetState};
use super::txn::{RowKey, Txn};
use super::writer::Grouping;
use crate::Result;
use crate::engine::MAX_WORK_BYTES;
use crate::lsm::{OpKind, Slice};
use crate::model::{Holder, KeyBatch, LeaseId, Reclaim, UnfinishedKey};

/// An idle worker polls for as long as its lease lives, so only its latest reclaims can be retried.
const RECEIPTS_PER_LEASE: usize = 1000;

type Cursors = HashMap<Holder, Vec<u8>>;

pub async fn reclaim(handle: &EmbeddedSet, request: Reclaim) -> Result<Vec<UnfinishedKey>> {
    let mut state = handle.set.reclaims.clone().lock_owned().await;
    let work = move |handle: &EmbeddedSet| run(request, handle, &mut state);
    handle.blocking(work).await
}

fn run(request: Reclaim, handle: &EmbeddedSet, state: &mut Reclaims) -> Result<Vec<UnfinishedKey>> {
    leases::end_lapsed(handle)?;
    handle.set.check_lease(request.lease, handle.core.now())?;
    if let Some(work) = replay(request, handle)? {
        return Ok(work);
    }
    let Reclaims { cursors, receipts } = state;
    let receipts = known_receipts(request, handle, receipts)?;
    let is_full = receipts.len() >= RECEIPTS_PER_LEASE;
    let oldest = receipts.front().filter(|_| is_full).cloned();
    loop {
        let (candidates, more) = next_candidates(request, handle, cursors)?;
        let keys = KeyBatch::of_stored(&handle.set.rules, candidates.iter().map(IndexEntry::key));
        let screen = handle.screen_blocking(&keys, Need::Row)?;
        let cursor = |held: &IndexEntry| (held.unfinished.holder, held.index_key.to_vec());
        let reached: Cursors = candidates.iter().map(cursor).collect();
        let displaced = oldest.clone();
        let work = handle.write_blocking(Grouping::Grouped, move |txn, set| {
            set.check_lease(request.lease, txn.now)?;
            let work = take(request, txn, set, candidates, &keys, &screen)?;
            if let Some(key) = receipt_key(request, set).filter(|_| !work.is_empty() || !more) {
                let receipt = schema::encode_receipt(work.iter().map(|work| &work.key));
                txn.batch.push(OpKind::Insert, &key, &[], &receipt);
                displaced.iter().for_each(|key| txn.batch.delete(key));
            }
            Ok(work)
        })?;
        cursors.extend(reached);
        // An empty answer says that nothing is left, so keys set aside must not cause one.
        if !work.is_empty() || !more {
            if let Some(key) = receipt_key(request, &handle.set) {
                receipts.drain(..usize::from(oldest.is_some()));
                receipts.push_back(key.into());
            }
            return Ok(work);
        }
    }
}

fn known_receipts<'a>(
    request: Reclaim,
    handle: &EmbeddedSet,
    known: &'a mut HashMap<LeaseId, VecDeque<Slice>>,
) -> Result<&'a mut VecDeque<Slice>> {
    known.retain(|lease, _| handle.set.leases.lock().open.contains_key(lease));
    Ok(match known.entry(request.lease) {
        Entry::Occupied(receipts) => receipts.into_mut(),
        Entry::Vacant(unread) => {
            let prefix = Space::Receipt.key(handle.set.id, &[request.lease.0.get()]);
            let stored = handle.core.store.snapshot().scan(&prefix);
            unread.insert(stored.map(|pair| Ok(pair?.0)).collect::<Result<_>>()?)
        }
    })
}

/// The next keys of ended leases, and whether others may follow them.
fn next_candidates(
    request: Reclaim,
    handle: &EmbeddedSet,
    cursors: &mut Cursors,
) -> Result<(Vec<IndexEntry>, bool)> {
    let abandoned = handle.set.leases.lock().abandoned();
    cursors.retain(|lease, _| abandoned.contains(lease));
    let (reader, max_attempts) = (handle.reader()?, handle.core.options.max_attempts);
    let (mut found, mut to_hand_out, mut bytes) = (Vec::new(), 0, 0);
    for lease in abandoned {
        let from = cursors.get(&lease).map(Vec::as_slice);
        for held in reader.held_by(lease, from) {
            if to_hand_out >= request.limit || bytes >= MAX_WORK_BYTES {
                return Ok((found, request.limit > 0));
            }
            let held = held?;
            to_hand_out += usize::from(held.unfinished.attempts < max_attempts);
            bytes += held.bytes;
            found.push(held);
        }
    }
    Ok((found, false))
}

fn take(
    request: Reclaim,
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    candidates: Vec<IndexEntry>,
    keys: &KeyBatch,
    screen: &Screen,
) -> Result<Vec<UnfinishedKey>> {
    let mut work = Vec::new();
    for (index, candidate) in candidates.into_iter().enumerate() {
        let (at, mut unfinished) = (RowKey::in_batch(set, keys, index), candidate.unfinished);
        let old = txn.row(at, screen, index)?;
        let Some(StoredRow { mut row, .. }) =
            old.filter(|old| old.holder == Some(unfinished.holder))
        else {
            continue;
        };
        if !row.is_live(txn.now) {
            txn.write_row(at, old, None);
        } else if unfinished.attempts >= txn.core.options.max_attempts {
            (row.retry_id, unfinished.holder) = (None, Holder::SetAside);
            txn.write_row(at, old, Some((row, Some(&unfinished))));
        } else {
            (row.retry_id, unfinished.holder) = (request.retry_id, Holder::Lease(request.lease));
            unfinished.attempts += 1;
            txn.write_row(at, old, Some((row, Some(&unfinished))));
            work.push(unfinished.with_key(at.key));
        }
    }
    Ok(work)
}

/// If this is a retry: the keys of the first try that it still owns.
fn replay(request: Reclaim, handle: &EmbeddedSet) -> Result<Option<Vec<UnfinishedKey>>> {
    let (set, reader) = (&handle.set, handle.reader()?);
    let receipt = receipt_key(request, set).map(|key| reader.snapshot.get(&key));
    let Some(receipt) = receipt.transpose()?.flatten() else {
        return Ok(None);
    };
    let mut work = Vec::new();
    for sent in schema::decode_receipt(&receipt)? {
        let entry = reader.entry(&set.leases, &set.rules.stored_form(&sent))?;
        if let Some(entry) = entry.filter(|entry| entry.row.retry_id == request.retry_id) {
            work.push(UnfinishedKey::new(sent, entry.unfinished));
        }
    }
    Ok(Some(work))
}

fn receipt_key(request: Reclaim, set: &SetState) -> Option<Vec<u8>> {
    Some(Space::Receipt.key(set.id, &[request.lease.0.get(), request.retry_id?.0.get()]))
}
