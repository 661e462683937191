//! Sweeps expired rows. One small commit moves a set's `swept_through`, which takes the rows out
//! of its counts; merges then drop them, so no row is written to be deleted.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};

use super::filters;
use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::keys::removal;
use crate::engine::embedded::schema::{Counts, Space, StoredRow};
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::write::room::Demand;
use crate::engine::embedded::write::txn::Txn;
use crate::engine::embedded::write::writer::Grouping;
use crate::lsm::{Purpose, Snapshot};
use crate::model::Holder;
use crate::model::sizing::FilterKind;
use crate::util::Millis;

/// With few expired rows, the wait between a set's sweeps is its number of rows at this rate. That
/// keeps the scans that some filters need near 1% of a core.
const ROWS_PER_MILLISECOND: u64 = 20;
const LONGEST_WAIT: Millis = 600_000;
/// A set is swept without a wait once one in this many of its rows has expired.
const ROWS_PER_EXPIRED: u64 = 16;

pub fn is_due(counts: &Counts, now: Millis, is_disk_full: bool) -> bool {
    if counts.expired == 0 {
        return false;
    }
    let waited = now.saturating_sub(counts.swept_through);
    let wait = (counts.rows / ROWS_PER_MILLISECOND).min(LONGEST_WAIT);
    is_disk_full || counts.expired >= counts.rows / ROWS_PER_EXPIRED || waited >= wait
}

/// Sweeps one or more sets with one commit. This must not run beside a rebuild of their filters. An
/// error of `check_running` ends the work.
pub fn sweep(handles: &[EmbeddedSet], check_running: impl Fn() -> Result<()>) -> Result<()> {
    let writer = &handles[0].writer;
    mark_sweeping(handles, true);

    // Keys that are set aside have more than a row, so they are deleted one by one, and first.
    let mut ready = Vec::new();
    for handle in handles {
        let has_set_aside = handle.set.holders.lock().held(Holder::SetAside) > 0;
        if !has_set_aside || removal::remove_expired_set_aside(handle, &check_running).is_ok() {
            ready.push(handle);
        }
    }

    let sets = Vec::from_iter(ready.iter().map(|handle| handle.set.clone()));
    let demand = Demand::Room(Purpose::Free, sets.len() * size_of::<Counts>());
    let (send_snapshot, snapshot) = mpsc::channel();
    let swept = writer.submit_and_block(Grouping::Alone, demand, move |txn| {
        txn.assert_untouched();
        let counts_before = Vec::from_iter(sets.iter().map(|set| set.counts()));
        for set in &sets {
            advance(txn, set);
        }
        // No sooner, since the commit may wait for merges, whose inputs a snapshot would keep.
        txn.on_commit(move |engine| {
            let _ = send_snapshot.send(engine.store.snapshot());
            engine.has_new_garbage.store(true, SeqCst);
        });
        Ok(counts_before)
    });
    mark_sweeping(handles, false);
    let counts_before = swept?;
    let snapshot = snapshot.recv().expect("the sweep has been committed");

    for (handle, before) in ready.into_iter().zip(counts_before) {
        // Keys that a failure leaves in a filter do no harm.
        let _ = update_filter(handle, &*snapshot, before, &check_running);
    }
    Ok(())
}

fn mark_sweeping(handles: &[EmbeddedSet], is_sweeping: bool) {
    for handle in handles {
        handle.set.is_sweeping.store(is_sweeping, SeqCst);
    }
}

/// Moves a set's `swept_through` past the rows that are counted as expired.
fn advance(txn: &mut Txn<'_>, set: &Arc<SetState>) {
    if set.check_exists().is_err() {
        return;
    }
    let counts = txn.counts_mut(set);
    counts.rows = counts.rows.saturating_sub(counts.expired);
    counts.expired = 0;
    counts.swept_through = counts.folded_through;
}

/// Takes the swept rows out of a set's filter.
///
/// `snapshot` has the rows as the sweep found them, so each row that it swept is in the filter once.
fn update_filter(
    handle: &EmbeddedSet,
    snapshot: &dyn Snapshot,
    before: Counts,
    check_running: impl Fn() -> Result<()>,
) -> Result<()> {
    let filter = &handle.set.filter;
    match filter.stats(before.rows).filter {
        // A Bloom filter is rebuilt once it has enough stale keys.
        FilterKind::Bloom => {}
        // A bitmap does not count repeats, so a removal could take out a key that was claimed
        // again.
        FilterKind::Bitmap => filter.request_rebuild(),
        FilterKind::Counting | FilterKind::Cuckoo => {
            let is_swept_now = |value: &[u8]| {
                let row = StoredRow::decode(value)?;
                Ok(row.is_swept(before.folded_through) && !row.is_swept(before.swept_through))
            };
            let mut rows = snapshot.scan(&Space::Row.prefix(handle.set.id));
            while let Some(hashes) = filters::next_hashes(handle, &mut rows, is_swept_now)? {
                check_running()?;
                filter.remove(&hashes);
            }
        }
    }
    Ok(())
}
