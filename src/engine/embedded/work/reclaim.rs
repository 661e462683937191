//! Hands queued keys to a lease. A set has one reclaim at a time.

use std::sync::Arc;

use super::batch::PendingKeys;
use super::refill;
use super::scan::{QueueScan, ScanLimits, ScanSource};
use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::schema::{self, Space};
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::state::queue::LockedQueue;
use crate::engine::embedded::state::receipts::{LeaseReceipts, Receipt};
use crate::engine::embedded::write::room::check_room;
use crate::engine::embedded::write::txn::Txn;
use crate::lsm::OpKind;
use crate::model::{
    Holder, LeaseId, MAX_LAPSES, Quota, Reclaim, RetryId, UnfinishedKey, reclaim_quotas,
};
use crate::util::Millis;

/// Unless the disk is full, a lease keeps its spent receipts while all of them take this much.
const RECEIPT_BYTES_PER_LEASE: usize = 1 << 20;

pub fn reclaim(
    handle: &EmbeddedSet,
    queue: &mut LockedQueue,
    request: Reclaim,
) -> Result<Vec<UnfinishedKey>> {
    let lease = request.lease;
    handle.set.check_lease(lease, handle.engine.now())?;

    // A retry gets the answer of its first try.
    if let Some(keys) = replay(handle, request)? {
        return Ok(keys);
    }

    // The keys of ended leases, and delayed keys that are due, must first join the queue.
    refill::until_waiting(handle, queue, request.limit)?;

    // A lease that holds an isolated key gets no other.
    let receipts = receipts_of(handle, queue, lease)?;
    let limit = match &receipts.isolated {
        Some(key) if holds_isolated(handle, lease, key)? => 0,
        _ => request.limit,
    };

    // One commit moves the keys to the lease, and stores the receipt for a retry.
    let evicted = choose_evicted(handle, receipts, request);
    let taken = take_keys(handle, queue, Reclaim { limit, ..request }, &evicted)?;

    let receipts = receipts_of(handle, queue, lease)?;
    receipts.remove(&evicted);
    if let Some(receipt) = taken.receipt {
        receipts.push(receipt);
    }
    if limit > 0 {
        receipts.isolated = taken.isolated;
    }
    Ok(taken.keys)
}

/// The retry ids of the receipts that go when this request's is stored.
fn choose_evicted(
    handle: &EmbeddedSet,
    receipts: &mut LeaseReceipts,
    request: Reclaim,
) -> Vec<u64> {
    if request.retry_id.is_none() {
        return Vec::new();
    }
    let most_bytes = match check_room(&handle.engine, 0) {
        Ok(()) => RECEIPT_BYTES_PER_LEASE,
        Err(_) => 0,
    };
    let mut evicted = receipts.next_to_look_at(most_bytes);
    if handle.set.holders.lock().held(Holder::Lease(request.lease)) > 0 {
        // A receipt that cannot be read just now stays.
        evicted.retain(|&retry_id| is_spent(handle, request.lease, retry_id) == Ok(true));
    }
    if evicted.is_empty() {
        evicted.extend(receipts.oldest_if_full());
    }
    evicted
}

fn is_spent(handle: &EmbeddedSet, lease: LeaseId, retry_id: u64) -> Result<bool> {
    let reader = handle.reader()?;
    let store_key = schema::receipt_key(reader.set, lease, retry_id);
    let receipt = reader.snapshot.get(&store_key)?.unwrap_or_default();
    for sent in schema::decode_receipt(&receipt)? {
        if let Some(stored) = reader.live_row(&handle.set.rules.stored_form(&sent))?
            && stored.row.retry_id == RetryId::from_stored(retry_id)
            && stored
                .place
                .is_some_and(|place| place.holder == Holder::Lease(lease))
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// What one commit moved to a lease.
#[derive(Default)]
struct Taken {
    keys: Vec<UnfinishedKey>,
    /// The stored form of the key among them that is isolated.
    isolated: Option<Vec<u8>>,
    receipt: Option<Receipt>,
}

/// Moves keys from the head of the queue to the lease. The receipt replaces those of `evicted`.
fn take_keys(
    handle: &EmbeddedSet,
    queue: &mut LockedQueue,
    request: Reclaim,
    evicted: &[u64],
) -> Result<Taken> {
    let limits = ScanLimits {
        keys: request.limit,
        bytes: handle.engine.options.reclaim_bytes(),
    };
    loop {
        let sources = choose_sources(&handle.set, request);
        let expects_keys = !sources.is_empty();
        let mut scan = QueueScan::begin(handle, queue, sources, limits)?;
        scan.read_all()?;
        if expects_keys && scan.key_count() == 0 {
            // Keys that damage hides took the whole quota. They no longer count as waiting.
            scan.skip()?;
            continue;
        }

        let evicted = evicted.to_vec();
        let taken = scan.commit(move |txn, set, keys| {
            set.check_lease(request.lease, txn.now)?;
            let mut taken = give_to_lease(txn, set, keys, request)?;
            if expects_keys && taken.keys.is_empty() {
                // Other writes won the race for every key. An empty answer would say that there
                // is nothing to take, so scan again.
                return Ok(None);
            }
            taken.receipt = write_receipt(txn, set, request, &taken.keys);
            for retry_id in evicted {
                txn.batch
                    .delete(&schema::receipt_key(set.id, request.lease, retry_id));
            }
            Ok(Some(taken))
        })?;
        if let Some(taken) = taken {
            return Ok(taken);
        }
    }
}

/// The parts of the queue that the lease may take from next, and how many keys from each.
fn choose_sources(set: &SetState, request: Reclaim) -> Vec<ScanSource> {
    let holders = set.holders.lock();
    let waiting = set.queue.waiting(&holders);
    let held = holders.held(Holder::Lease(request.lease));
    drop(holders);

    let quotas = reclaim_quotas(request.limit, held, |lapses| waiting[usize::from(lapses)]);
    let source = |quota: Quota| ScanSource {
        holder: Holder::Queue(quota.lapses),
        max_keys: quota.keys,
        until: Millis::MAX,
    };
    quotas.into_iter().map(source).collect()
}

fn give_to_lease(
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    keys: PendingKeys,
    request: Reclaim,
) -> Result<Taken> {
    let mut taken = Taken::default();
    keys.write(txn, set, |key, row, unfinished| {
        // The reclaim owns the key from now on, so a retry of its claim hears "duplicate".
        row.retry_id = request.retry_id;
        unfinished.reclaim(request.lease);
        if unfinished.lapses == MAX_LAPSES {
            taken.isolated = Some(key.to_vec());
        }
        let answer = UnfinishedKey::new(key, row.clone(), Some(unfinished.clone()));
        taken.keys.push(answer);
        true
    })?;
    Ok(taken)
}

/// A request without a retry id gets no receipt.
fn write_receipt(
    txn: &mut Txn<'_>,
    set: &SetState,
    request: Reclaim,
    keys: &[UnfinishedKey],
) -> Option<Receipt> {
    let retry_id = request.retry_id?.0.get();
    let store_key = schema::receipt_key(set.id, request.lease, retry_id);
    let receipt = schema::encode_receipt(keys.iter().map(|taken| &taken.key));
    txn.batch.push(OpKind::Insert, &store_key, &[], &receipt);
    let bytes = receipt.len();
    Some(Receipt { retry_id, bytes })
}

/// If the request is a retry: the keys of its first try that no later request has taken. Those that
/// have been finished since, and so have no place, are among them.
fn replay(handle: &EmbeddedSet, request: Reclaim) -> Result<Option<Vec<UnfinishedKey>>> {
    let reader = handle.reader()?;
    let Some(retry_id) = request.retry_id else {
        return Ok(None);
    };
    let store_key = schema::receipt_key(reader.set, request.lease, retry_id.0.get());
    let Some(receipt) = reader.snapshot.get(&store_key)? else {
        return Ok(None);
    };

    let holder = Holder::Lease(request.lease);
    let mut keys = Vec::new();
    for sent in schema::decode_receipt(&receipt)? {
        let key = handle.set.rules.stored_form(&sent);
        if let Some(stored) = reader.live_row(&key)?
            && stored.row.retry_id == request.retry_id
            && stored.place.is_none_or(|place| place.holder == holder)
        {
            let unfinished = reader.unfinished(&key, &stored)?;
            keys.push(UnfinishedKey::new(&sent, stored.row, unfinished));
        }
    }
    Ok(Some(keys))
}

fn holds_isolated(handle: &EmbeddedSet, lease: LeaseId, key: &[u8]) -> Result<bool> {
    let entry = handle.reader()?.entry(&handle.set.holders, key)?;
    let held = entry.and_then(|entry| entry.unfinished);
    Ok(held.is_some_and(|held| held.holder == Holder::Lease(lease) && held.lapses == MAX_LAPSES))
}

fn receipts_of<'q>(
    handle: &EmbeddedSet,
    queue: &'q mut LockedQueue,
    lease: LeaseId,
) -> Result<&'q mut LeaseReceipts> {
    queue.receipts(lease, || read_receipts(handle, lease))
}

/// What a lease's reclaims left in the store before this process started.
fn read_receipts(handle: &EmbeddedSet, lease: LeaseId) -> Result<LeaseReceipts> {
    // The refill may have just forgotten this lease, and nothing would make the queue forget it
    // again.
    handle.set.check_lease(lease, handle.engine.now())?;
    let reader = handle.reader()?;

    let holder = Holder::Lease(lease);
    let held = handle.set.holders.lock().held(holder);
    let mut receipts = LeaseReceipts::default();
    if held == 1
        && let Some(entry) = reader.held_by(holder, &[]).next()
    {
        receipts.isolated = Some(entry?.key);
    }

    let prefix = Space::Receipt.key(reader.set, &[lease.0.get()]);
    for pair in reader.snapshot.scan(&prefix) {
        let (store_key, value) = pair?;
        receipts.push(Receipt {
            retry_id: schema::number_in(&store_key, 1)?,
            bytes: value.len(),
        });
    }
    Ok(receipts)
}
