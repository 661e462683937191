//! Writes sealed memtables as runs.
//!
//! Like a merge, a flush syncs its tables, then replaces the manifest, and only then deletes what
//! they replace. A crash at any step leaves files that the next start finds unlisted and deletes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::crowding::Crowding;
use super::{describe, planner};
use crate::lsm::Garbage;
use crate::lsm::files::folder::{self, LOG};
use crate::lsm::memtable::Memtable;
use crate::lsm::reserve::{TABLES_PER_FLUSH, flushed_bytes};
use crate::lsm::run::extents::{self, Extent};
use crate::lsm::run::writer::RunWriter;
use crate::lsm::state::TreeState;
use crate::util::in_parallel;
use crate::{Error, Result};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Ordinary requests let go of replaced tables much sooner than this.
const LONGEST_WAIT_FOR_READERS: Duration = Duration::from_secs(8);

/// Reads slow down with each run, so each one past this many delays a flush while merges catch up.
/// That mostly keeps the runs from their limit, at which all commits stop.
const MANY_RUNS: usize = 20;
const DELAY_PER_RUN: Duration = Duration::from_millis(25);

pub fn flush_until_closed(state: &TreeState) {
    while let Some(memtable) = wait_for_sealed(state) {
        // A flush that outgrows the estimate must not fail while the reserve has space.
        let bytes = 2 * flushed_bytes(memtable.committed() as u64);
        let outcome = wait_for_merges(state)
            .and_then(|()| state.borrow_reserve(bytes, || flush(state, memtable)));

        let mut background = state.background.lock();
        background.flush_failure = outcome.err();
        state.changed.notify_all();
        if background.flush_failure.is_some() {
            state.pause(&mut background, RETRY_PAUSE);
        }
    }
}

/// The oldest sealed memtable, once it is time to flush it. `None` once the store is closing.
fn wait_for_sealed(state: &TreeState) -> Option<Arc<Memtable>> {
    let mut background = state.background.lock();
    let mut waiting_since = None;
    while state.is_open() {
        let version = state.version();
        let oldest_sealed = version.sealed.last().cloned();
        let excess_runs = version.runs.len().saturating_sub(MANY_RUNS);
        // A version that is held during the wait would keep replaced tables on the disk.
        drop(version);

        let Some(memtable) = oldest_sealed else {
            state.changed.wait(&mut background);
            continue;
        };
        let delay = DELAY_PER_RUN * excess_runs as u32;
        let due = *waiting_since.get_or_insert_with(Instant::now) + delay;
        if !background.is_merging || Instant::now() >= due {
            return Some(memtable);
        }
        state.changed.wait_until(&mut background, due);
    }
    None
}

/// Waits until there may be another run. Fails if no merge can make the runs fewer just now.
fn wait_for_merges(state: &TreeState) -> Result<()> {
    let mut last_unhindered = Instant::now();
    while Crowding::of(&state.runs(), state.options).is_at_limit() {
        state.check_open()?;
        if !planner::must_wait_for_readers(&describe::disk(state)) {
            last_unhindered = Instant::now();
        } else if last_unhindered.elapsed() >= LONGEST_WAIT_FOR_READERS {
            return Err(Error::Unavailable(
                "the disk is full, and merges wait for a backup or an export: retry shortly".into(),
            ));
        }
        let mut background = state.background.lock();
        if let Some(failure) = &background.merge_failure {
            return Err(failure.clone());
        }
        background.flush_failure = None;
        state.changed.wait_for(&mut background, DELAY_PER_RUN);
    }
    Ok(())
}

fn flush(state: &TreeState, memtable: Arc<Memtable>) -> Result<()> {
    let garbage = state.garbage();
    let extents = write_tables(state, &memtable, &*garbage)?;

    let note_flush = || {
        let mut background = state.background.lock();
        let has_new_garbage = !Arc::ptr_eq(&background.garbage, &garbage);
        background.last_flush = Some(Instant::now());
        background.wants_survey |= memtable.frees_data() || has_new_garbage;
    };
    // Both before and after, so that a commit that waits for space never sees a pause in the work.
    note_flush();
    state.install(Some(&memtable), |runs| extents::push_newest(runs, extents))?;
    note_flush();

    // If this fails, the next start deletes the log.
    let _ = folder::remove(&state.context.folder.numbered(memtable.first_commit, LOG));
    Ok(())
}

/// Writes what must be kept of a memtable, and returns the new run's extents.
fn write_tables(
    state: &TreeState,
    memtable: &Arc<Memtable>,
    garbage: &dyn Garbage,
) -> Result<Vec<Extent>> {
    let log_bytes = memtable.committed() as u64;
    let limit = state.table_limit().at_least(log_bytes / TABLES_PER_FLUSH);
    let is_oldest = state.runs().is_empty();
    // Each part costs a file and a sync, which a short log is not worth.
    let is_long = log_bytes > state.options.write_buffer / 4;
    let parts = if is_long { state.options.threads } else { 1 };

    let written = in_parallel(memtable.divide(parts), |keys| {
        let mut entries = memtable.scan_whole(&keys);
        let mut writer = RunWriter::new(&state.context, limit, is_oldest);
        while entries.advance()? {
            state.check_open()?;
            writer.add_live(&*entries, garbage)?;
        }
        writer.finish(&keys)
    })?;
    Ok(written.into_iter().flatten().collect())
}
