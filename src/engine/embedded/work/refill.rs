//! Moves keys to the queue: those of leases that have ended, and delayed ones whose turn has come.
//! So ending a lease costs the same however many keys it has, and a reclaim reads only the queue.

use std::collections::HashMap;

use super::batch::{STEP_KEYS, WorkBatch};
use super::leases;
use crate::Result;
use crate::engine::STEP_BYTES;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::schema::Space;
use crate::engine::embedded::state::{QueueState, SetState};
use crate::engine::embedded::write::writer::Grouping;
use crate::engine::set_aside::{self, Cause};
use crate::model::Holder;
use crate::util::Millis;

/// The most ended leases that one step looks at.
const STEP_LEASES: usize = 256;

pub fn is_due(set: &SetState, now: Millis) -> bool {
    let holders = set.holders.lock();
    holders.lapsed(now).next().is_some()
        || holders.ended().next().is_some()
        || holders.may_have_due(now)
}

pub fn step(handle: &EmbeddedSet, state: &mut QueueState) -> Result<()> {
    leases::end_lapsed(handle)?;
    let (set, now) = (&handle.set, handle.engine.now());
    let (mut sources, mut endings) = (Vec::new(), HashMap::new());
    {
        let mut holders = set.holders.lock();
        if holders.may_have_due(now) {
            sources.push((Holder::Delayed, holders.begin_scan(Holder::Delayed), now));
        }
        for (id, ending) in Vec::from_iter(holders.ended().take(STEP_LEASES)) {
            let holder = Holder::Lease(id);
            endings.insert(holder, ending);
            sources.push((holder, holders.begin_scan(holder), Millis::MAX));
        }
    }

    let mut step = WorkBatch::begin(handle, STEP_BYTES)?;
    let (mut reached, mut emptied, mut deletions) = (Vec::new(), Vec::new(), Vec::new());
    for (holder, head, until) in sources {
        let scanned = step.scan(holder, &head, STEP_KEYS, until)?;
        reached.push((holder, scanned.position));
        if let (Holder::Lease(id), true) = (holder, scanned.is_whole) {
            let receipts = Space::Receipt.key(set.id, &[id.0.get()]);
            for receipt in step.reader.snapshot.scan_readable(&receipts, &receipts) {
                deletions.push(receipt?.0);
            }
            deletions.push(Space::Lease.key(set.id, &[id.0.get()]).into());
            emptied.push(id);
        }
        if !scanned.is_whole || deletions.len() >= STEP_KEYS {
            break;
        }
    }

    let (step, max_attempts) = (step.finish(), handle.engine.options.max_attempts);
    let (_, set_aside) = handle.write_blocking(Grouping::Grouped, move |txn, set| {
        let now = txn.now;
        let written = step.write(txn, set, |_, _, key| {
            match endings.get(&key.holder) {
                Some(&ending) => key.end_lease(ending, max_attempts, now),
                None if key.turn <= now => key.enqueue(now),
                None => return false,
            }
            true
        })?;
        deletions.iter().for_each(|key| txn.batch.delete(key));
        Ok(written)
    })?;
    set_aside::log(&set.settings().name, set_aside, Cause::Lapse);

    let mut holders = set.holders.lock();
    for (holder, position) in reached {
        holders.end_scan(holder, position);
    }
    for id in emptied {
        holders.forget(id);
        state.takers.remove(&id);
    }
    Ok(())
}
