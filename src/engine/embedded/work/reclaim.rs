//! Hands queued keys to a lease. A set has one reclaim at a time.

use std::collections::hash_map::Entry;

use super::batch::WorkBatch;
use super::refill;
use crate::Result;
use crate::engine::RECEIPTS_PER_LEASE;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::schema::{self, Space};
use crate::engine::embedded::state::{LeaseReceipts, QueueState, SetState};
use crate::engine::embedded::write::writer::Grouping;
use crate::lsm::OpKind;
use crate::model::{Holder, LeaseId, MAX_LAPSES, Reclaim, UnfinishedKey, reclaim_quotas};
use crate::util::Millis;

pub fn reclaim(
    handle: &EmbeddedSet,
    state: &mut QueueState,
    request: Reclaim,
) -> Result<Vec<UnfinishedKey>> {
    handle.set.check_lease(request.lease, handle.engine.now())?;
    if let Some(work) = replay(request, handle)? {
        return Ok(work);
    }
    while refill::is_due(&handle.set, handle.engine.now()) {
        refill::step(handle, state)?;
        let holders = handle.set.holders.lock();
        let queued = (0..=MAX_LAPSES).map(|lapses| holders.waiting(Holder::Queue(lapses)));
        if queued.sum::<u64>() >= request.limit as u64 {
            break;
        }
    }
    let taker = match state.takers.entry(request.lease) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(unread) => unread.insert(read_taker(handle, request.lease)?),
    };
    let limit = match &taker.isolated {
        Some(key) if holds_isolated(handle, request.lease, key)? => 0,
        _ => request.limit,
    };
    let receipts = &mut taker.receipts;
    let is_full = receipts.len() >= RECEIPTS_PER_LEASE;
    let oldest = receipts.front().filter(|_| is_full).copied();
    loop {
        let (step, reached) = read_queue(handle, request.lease, limit)?;
        let found_none = step.key_count() == 0;
        // Keys that damage hides took the whole quota, and `waiting` will now leave them out.
        if found_none && !reached.is_empty() {
            end_scans(handle, reached);
            continue;
        }
        let step = step.finish();
        let (work, isolated) = handle.write_blocking(Grouping::Grouped, move |txn, set| {
            set.check_lease(request.lease, txn.now)?;
            let (mut work, mut isolated) = (Vec::new(), None);
            step.write(txn, set, |key, row, unfinished| {
                row.retry_id = request.retry_id;
                unfinished.reclaim(request.lease);
                if unfinished.lapses == MAX_LAPSES {
                    isolated = Some(key.to_vec());
                }
                work.push(UnfinishedKey::new(
                    key,
                    row.clone(),
                    Some(unfinished.clone()),
                ));
                true
            })?;
            if let Some(key) = receipt_key(request, set).filter(|_| found_none || !work.is_empty())
            {
                let receipt = schema::encode_receipt(work.iter().map(|work| &work.key));
                txn.batch.push(OpKind::Insert, &key, &[], &receipt);
                if let Some(id) = oldest {
                    txn.batch
                        .delete(&Space::Receipt.key(set.id, &[request.lease.0.get(), id]));
                }
            }
            Ok((work, isolated))
        })?;
        end_scans(handle, reached);
        // An empty answer says that there is nothing to take, so a lost race must not cause one.
        if found_none || !work.is_empty() {
            if let Some(id) = request.retry_id {
                receipts.drain(..usize::from(oldest.is_some()));
                receipts.push_back(id.0.get());
            }
            if limit > 0 {
                taker.isolated = isolated;
            }
            return Ok(work);
        }
    }
}

fn holds_isolated(handle: &EmbeddedSet, lease: LeaseId, key: &[u8]) -> Result<bool> {
    let entry = handle.reader()?.entry(&handle.set.holders, key)?;
    let held = entry.and_then(|entry| entry.unfinished);
    Ok(held.is_some_and(|held| held.holder == Holder::Lease(lease) && held.lapses == MAX_LAPSES))
}

/// The position that a scan reached in each queue.
type Reached = Vec<(Holder, Vec<u8>)>;

fn end_scans(handle: &EmbeddedSet, reached: Reached) {
    for (holder, position) in reached {
        handle.set.holders.lock().end_scan(holder, position);
    }
}

/// The keys that a lease may take next.
fn read_queue(handle: &EmbeddedSet, lease: LeaseId, limit: usize) -> Result<(WorkBatch, Reached)> {
    let mut holders = handle.set.holders.lock();
    let waiting = |lapses| holders.waiting(Holder::Queue(lapses));
    let quotas = reclaim_quotas(limit, holders.held(Holder::Lease(lease)), waiting);
    let mut reached = Reached::new();
    for &(lapses, _) in &quotas {
        let queue = Holder::Queue(lapses);
        reached.push((queue, holders.begin_scan(queue)));
    }
    drop(holders);

    let mut step = WorkBatch::begin(handle, handle.engine.options.reclaim_bytes())?;
    for ((queue, position), (_, count)) in reached.iter_mut().zip(quotas) {
        let most = step.key_count() + count;
        *position = step.scan(*queue, position, most, Millis::MAX)?.position;
    }
    Ok((step, reached))
}

/// What a lease's reclaims before this process started have left.
fn read_taker(handle: &EmbeddedSet, lease: LeaseId) -> Result<LeaseReceipts> {
    // The refill may have just forgotten this lease, and nothing would drop it again.
    handle.set.check_lease(lease, handle.engine.now())?;
    let (reader, holder) = (handle.reader()?, Holder::Lease(lease));
    let receipts = reader
        .snapshot
        .scan(&Space::Receipt.key(handle.set.id, &[lease.0.get()]));
    let (mut isolated, held) = (None, handle.set.holders.lock().held(holder));
    if held == 1 {
        isolated = reader.held_by(holder, &[]).next().transpose()?;
    }
    Ok(LeaseReceipts {
        receipts: receipts
            .map(|pair| schema::number_in(&pair?.0, 1))
            .collect::<Result<_>>()?,
        isolated: isolated.map(|entry| entry.key),
    })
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
        let key = set.rules.stored_form(&sent);
        if let Some(stored) = reader.live_row(&key)?
            && stored.row.retry_id == request.retry_id
            && stored
                .place
                .is_none_or(|at| at.holder == Holder::Lease(request.lease))
        {
            let unfinished = reader.unfinished(&key, &stored)?;
            work.push(UnfinishedKey::new(&sent, stored.row, unfinished));
        }
    }
    Ok(Some(work))
}

fn receipt_key(request: Reclaim, set: &SetState) -> Option<Vec<u8>> {
    Some(Space::Receipt.key(set.id, &[request.lease.0.get(), request.retry_id?.0.get()]))
}
