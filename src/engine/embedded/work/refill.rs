//! Moves keys to the queue: those of leases that have ended, and delayed ones whose turn has come.
//! So ending a lease costs the same however many keys it has, and a reclaim reads only the queue.

use std::collections::HashMap;

use super::batch::STEP_KEYS;
use super::leases;
use super::scan::{QueueScan, ScanLimits, ScanSource};
use crate::Result;
use crate::engine::STEP_BYTES;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::schema::Space;
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::state::queue::LockedQueue;
use crate::engine::embedded::write::room::check_room;
use crate::engine::set_aside::{self, Cause};
use crate::lsm::Slice;
use crate::model::{Ending, Holder, LeaseId};
use crate::util::Millis;

/// The most ended leases that one step looks at.
const STEP_LEASES: usize = 256;

const STEP_LIMITS: ScanLimits = ScanLimits {
    keys: STEP_KEYS,
    bytes: STEP_BYTES,
};

/// Whether a step may have work to do. This neither reads the store nor waits for the queue.
pub fn is_due(set: &SetState, now: Millis) -> bool {
    let holders = set.holders.lock();
    holders.lapsed(now).next().is_some()
        || holders.ended().next().is_some()
        || set.queue.due_head(&holders, now).is_some()
}

/// Takes steps until none is due, or one of them leaves `wanted` keys waiting in the queue.
pub fn until_waiting(handle: &EmbeddedSet, queue: &mut LockedQueue, wanted: usize) -> Result<()> {
    let set = &handle.set;
    while is_due(set, handle.engine.now()) {
        step(handle, queue)?;
        let waiting = set.queue.waiting(&set.holders.lock());
        if waiting.iter().sum::<u64>() >= wanted as u64 {
            break;
        }
    }
    Ok(())
}

/// Takes a step that no reclaim waits for. On a full disk it only ends leases, because what room
/// there is belongs to the workers that drain the queue. Returns whether the step was whole.
pub fn step_ahead(handle: &EmbeddedSet, queue: &mut LockedQueue) -> Result<bool> {
    if check_room(&handle.engine, 0).is_err() {
        leases::end_lapsed(handle)?;
        return Ok(false);
    }
    step(handle, queue)?;
    Ok(true)
}

/// Moves a bounded number of keys with one commit, and deletes the leases that this empties.
fn step(handle: &EmbeddedSet, queue: &mut LockedQueue) -> Result<()> {
    leases::end_lapsed(handle)?;

    let Due { sources, endings } = find_due(&handle.set, handle.engine.now());
    let failed_reads = handle.engine.store.failed_reads();
    let mut scan = QueueScan::begin(handle, queue, sources, STEP_LIMITS)?;
    let Emptied {
        leases,
        mut store_keys,
    } = read_sources(&handle.set, &mut scan)?;
    // A lease stays in the store until all that it has left has been read.
    let has_read_all = handle.engine.store.failed_reads() == failed_reads;
    if !has_read_all {
        store_keys.clear();
    }

    let max_attempts = handle.engine.options.max_attempts;
    let written = scan.commit(move |txn, set, keys| {
        let now = txn.now;
        let written = keys.write(txn, set, |_, _, unfinished| {
            match endings.get(&unfinished.holder) {
                Some(&ending) => unfinished.end_lease(ending, max_attempts, now),
                None if unfinished.turn <= now => unfinished.enqueue(now),
                None => return false,
            }
            true
        })?;
        for store_key in &store_keys {
            txn.batch.delete(store_key);
        }
        Ok(written)
    })?;
    set_aside::log(&handle.set.settings().name, written.set_aside, Cause::Lapse);

    let mut holders = handle.set.holders.lock();
    for lease in leases {
        // An earlier step may have passed keys that it could not read.
        if has_read_all && holders.held(Holder::Lease(lease)) == 0 {
            holders.forget(lease);
        } else {
            holders.postpone(lease);
        }
        queue.forget_lease(lease);
    }
    Ok(())
}

/// The holders that have keys for the queue.
#[derive(Default)]
struct Due {
    sources: Vec<ScanSource>,
    /// How each lease among them ended.
    endings: HashMap<Holder, Ending>,
}

fn find_due(set: &SetState, now: Millis) -> Due {
    let source = |holder, until| ScanSource {
        holder,
        max_keys: STEP_KEYS,
        until,
    };
    let mut due = Due::default();
    let holders = set.holders.lock();
    if set.queue.due_head(&holders, now).is_some() {
        due.sources.push(source(Holder::Delayed, now));
    }
    for (lease, ending) in holders.ended().take(STEP_LEASES) {
        due.sources.push(source(Holder::Lease(lease), Millis::MAX));
        due.endings.insert(Holder::Lease(lease), ending);
    }
    due
}

/// The ended leases whose last keys a step moves.
#[derive(Default)]
struct Emptied {
    leases: Vec<LeaseId>,
    /// Their records and receipts, which the step deletes.
    store_keys: Vec<Slice>,
}

/// Reads sources until the step is full.
fn read_sources(set: &SetState, scan: &mut QueueScan<'_>) -> Result<Emptied> {
    let mut emptied = Emptied::default();
    while emptied.store_keys.len() < STEP_KEYS
        && let Some(read) = scan.read_next()?
        && read.is_whole
    {
        let Holder::Lease(lease) = read.holder else {
            continue;
        };
        let receipts = Space::Receipt.key(set.id, &[lease.0.get()]);
        for receipt in scan.snapshot().scan_readable(&receipts, &receipts) {
            let (store_key, _) = receipt?;
            emptied.store_keys.push(store_key);
        }
        let record = Space::Lease.key(set.id, &[lease.0.get()]);
        emptied.store_keys.push(record.into());
        emptied.leases.push(lease);
    }
    Ok(emptied)
}
