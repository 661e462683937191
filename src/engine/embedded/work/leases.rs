//! Opening, renewing and ending leases.

use std::sync::Arc;
use std::time::Duration;

use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::schema::{Space, StoredLease};
use crate::engine::embedded::state::{EngineState, SetState};
use crate::engine::embedded::write::room::{Demand, ENTRY_BYTES};
use crate::engine::embedded::write::txn::Txn;
use crate::engine::embedded::write::writer::Grouping;
use crate::engine::limits::too_many_leases;
use crate::lsm::Purpose;
use crate::model::{Ending, Holder, LeaseId};
use crate::util::millis;
use crate::{Error, Result};

/// The most leases that one commit ends.
const END_STEP: usize = 1000;

/// Takes one from the engine's quota of new leases. The sets' leases are counted only when the
/// quota that the last count found is used up.
pub fn take_quota(engine: &EngineState) -> Result<()> {
    let mut quota = engine.lease_quota.lock();
    let max_leases = engine.options.max_leases;
    if *quota == 0 {
        let sets = engine.all_sets();
        let leases = sets.iter().map(|set| set.holders.lock().lease_count());
        // A store may have been opened with more leases than are now allowed.
        *quota = max_leases.saturating_sub(leases.sum());
    }
    if *quota == 0 {
        return Err(too_many_leases(max_leases));
    }
    *quota -= 1;
    Ok(())
}

pub fn open(txn: &mut Txn<'_>, set: &Arc<SetState>, id: LeaseId, ttl: Duration) {
    let record = StoredLease::Open { ttl: millis(ttl) };
    txn.batch
        .put(&Space::Lease.key(set.id, &[id.0.get()]), &record.encode());
    let set = set.clone();
    txn.on_commit(move |engine| set.holders.lock().start(id, ttl, engine.now()));
}

pub fn renew(handle: &EmbeddedSet, id: LeaseId) -> Result<Duration> {
    handle.set.check_exists()?;
    let mut holders = handle.set.holders.lock();
    // Read under the lock, so that a lease that anybody has seen lapse can never be renewed.
    let now = handle.engine.now();
    let ttl = holders.live_ttl(id, now).ok_or(Error::LeaseLapsed)?;
    holders.start(id, ttl, now);
    Ok(ttl)
}

/// Returns whether the lease was open.
pub async fn end(handle: &EmbeddedSet, id: LeaseId, ending: Ending) -> Result<bool> {
    handle.set.check_exists()?;
    if !handle.set.holders.lock().is_open(id) {
        return Ok(false);
    }
    let job = move |txn: &mut Txn<'_>, set: &Arc<SetState>| {
        txn.assert_untouched();
        write_end(txn, set, id, ending);
        Ok(true)
    };
    handle
        .write(Grouping::Alone, Demand::Room(Purpose::Free, 0), job)
        .await
}

/// Passes `outcome` on. If it reports a lapse, the lease is ended first, so that a restart cannot
/// bring it back.
pub async fn record_lapse<T>(handle: &EmbeddedSet, id: LeaseId, outcome: Result<T>) -> Result<T> {
    if matches!(outcome, Err(Error::LeaseLapsed)) {
        Box::pin(end(handle, id, Ending::Lapsed)).await?;
    }
    outcome
}

/// Ends some of the leases that have lapsed.
pub fn end_lapsed(handle: &EmbeddedSet) -> Result<()> {
    let now = handle.engine.now();
    let lapsed = Vec::from_iter(handle.set.holders.lock().lapsed(now).take(END_STEP));
    if lapsed.is_empty() {
        return Ok(());
    }
    let demand = Demand::Room(Purpose::Free, lapsed.len() * ENTRY_BYTES);
    handle.write_blocking(Grouping::Alone, demand, move |txn, set| {
        txn.assert_untouched();
        for id in lapsed {
            write_end(txn, set, id, Ending::Lapsed);
        }
        Ok(())
    })
}

/// The transaction must have written no row, so that the lease's count of keys is exact.
fn write_end(txn: &mut Txn<'_>, set: &Arc<SetState>, id: LeaseId, asked: Ending) {
    let holders = set.holders.lock();
    if !holders.is_open(id) {
        return;
    }
    let ending = if asked == Ending::Released && holders.is_live(id, txn.now) {
        Ending::Released
    } else if holders.held(Holder::Lease(id)) == 1 {
        Ending::LapsedAlone
    } else {
        Ending::Lapsed
    };

    let key = Space::Lease.key(set.id, &[id.0.get()]);
    txn.batch.put(&key, &StoredLease::Ended(ending).encode());
    let set = set.clone();
    txn.on_commit(move |_| set.holders.lock().end(id, ending));
}
