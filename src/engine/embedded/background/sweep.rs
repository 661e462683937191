//! Sweeps expired rows. One small commit moves a set's `swept_through`, which takes the rows out
//! of its counts; merges then drop them, so no row is written to be deleted.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::filters;
use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::keys::removal;
use crate::engine::embedded::schema::{Counts, Space, StoredRow};
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::write::txn::Txn;
use crate::engine::embedded::write::writer::Grouping;
use crate::lsm::Snapshot;
use crate::model::Holder;
use crate::model::sizing::FilterKind;
use crate::util::Millis;

/// With few expired rows, the wait between a set's sweeps is its number of rows at this rate. That
/// keeps the scans that some filters need near 1% of a core.
const ROWS_PER_MILLISECOND: u64 = 20;
const LONGEST_WAIT: Millis = 600_000;

pub fn is_due(counts: &Counts, now: Millis) -> bool {
    let waited = now.saturating_sub(counts.swept_through);
    counts.expired > 0
        && (counts.expired >= counts.rows / 16
            || waited >= (counts.rows / ROWS_PER_MILLISECOND).min(LONGEST_WAIT))
}

/// Sweeps sets with one commit. It must not run beside a rebuild of their filters. An error of
/// `check_running` ends the work.
pub fn sweep(handles: &[EmbeddedSet], check_running: impl Fn() -> Result<()>) -> Result<()> {
    let set_sweeping = |is| {
        handles
            .iter()
            .for_each(|it| it.set.is_sweeping.store(is, SeqCst))
    };
    set_sweeping(true);
    // Keys that are set aside have more than a row, so they are deleted one by one, and first.
    let is_ready = |handle: &&EmbeddedSet| {
        handle.set.holders.lock().held(Holder::SetAside) == 0
            || removal::remove_expired_set_aside(handle, &check_running).is_ok()
    };
    let ready = Vec::from_iter(handles.iter().filter(is_ready));
    let sets = Vec::from_iter(ready.iter().map(|handle| handle.set.clone()));
    let swept = handles[0]
        .writer
        .submit_and_block(Grouping::Alone, move |txn| {
            let before = Vec::from_iter(sets.iter().map(|set| advance(txn, set)));
            Ok((before, txn.engine.store.snapshot()))
        });
    set_sweeping(false);
    let (before, snapshot) = swept?;
    handles[0].engine.has_new_garbage.store(true, SeqCst);
    for (handle, before) in ready.into_iter().zip(before) {
        // What this leaves in a filter does no harm.
        let _ = update_filter(handle, &*snapshot, before, &check_running);
    }
    Ok(())
}

/// Returns the counts as they were.
fn advance(txn: &mut Txn<'_>, set: &Arc<SetState>) -> Counts {
    if set.check_exists().is_ok() {
        let counts = txn.counts_mut(set);
        counts.rows = counts
            .rows
            .saturating_sub(std::mem::take(&mut counts.expired));
        counts.swept_through = counts.folded_through;
    }
    set.counts()
}

/// `snapshot` is from just before the sweep, so each row that it swept is in the filter once.
fn update_filter(
    handle: &EmbeddedSet,
    snapshot: &dyn Snapshot,
    before: Counts,
    check_running: impl Fn() -> Result<()>,
) -> Result<()> {
    let filter = &handle.set.filter;
    match filter.stats(before.rows).filter {
        // It is rebuilt once it has enough stale keys.
        FilterKind::Bloom => {}
        // It does not count repeats, so a removal could take out a key that was claimed again.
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
