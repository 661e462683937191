//! Writes sealed memtables as runs.
//!
//! Like a merge, a flush syncs its tables, then replaces the manifest, and only then deletes what
//! they replace. A crash at any step leaves files that the next start finds unlisted and deletes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Result;
use crate::lsm::files::folder::{self, LOG};
use crate::lsm::memtable::Memtable;
use crate::lsm::run::extents;
use crate::lsm::run::writer::RunWriter;
use crate::lsm::state::State;
use crate::util::in_parallel;

const RETRY: Duration = Duration::from_secs(1);

/// Reads slow down with each run, so each one past this many delays a flush while merges catch up.
/// To wait for fewer runs would stop all commits for as long as a large merge takes.
const MANY_RUNS: usize = 20;
const DELAY_PER_RUN: Duration = Duration::from_millis(25);

pub fn flush_until_closed(state: &State) {
    while let Some(memtable) = next_sealed(state) {
        let bytes = memtable.committed() as u64;
        let failure = state.borrow_reserve(bytes, || flush(state, memtable)).err();
        let mut work = state.background.lock();
        work.flush_failure = failure;
        state.changed.notify_all();
        if work.flush_failure.is_some() {
            state.pause(&mut work, RETRY);
        }
    }
}

/// `None` once the store is closing.
fn next_sealed(state: &State) -> Option<Arc<Memtable>> {
    let (mut work, mut waiting_since) = (state.background.lock(), None);
    while state.check_open().is_ok() {
        let version = state.version();
        let (memtable, runs) = (version.sealed.last().cloned(), version.runs.len());
        drop(version);
        let Some(memtable) = memtable else {
            state.changed.wait(&mut work);
            continue;
        };
        let delay = DELAY_PER_RUN * runs.saturating_sub(MANY_RUNS) as u32;
        let due = *waiting_since.get_or_insert_with(Instant::now) + delay;
        if !work.is_merging || Instant::now() >= due {
            return Some(memtable);
        }
        state.changed.wait_until(&mut work, due);
    }
    None
}

fn flush(state: &State, memtable: Arc<Memtable>) -> Result<()> {
    let (garbage, limit, is_oldest) = (
        state.garbage(),
        state.table_limit(),
        state.runs().is_empty(),
    );
    // Each part costs a file and a sync, which a short log is not worth.
    let is_long = memtable.committed() as u64 > state.options.write_buffer / 4;
    let parts = if is_long { state.options.threads } else { 1 };
    let written = in_parallel(memtable.divide(parts), |keys| {
        let mut entries = memtable.scan_whole(&keys);
        let mut writer = RunWriter::new(&state.context, limit, is_oldest);
        while entries.advance()? {
            state.check_open()?;
            writer.add_live(&*entries, &*garbage)?;
        }
        writer.finish(&keys)
    });
    let extents = written?.into_iter().flatten().collect();
    // Both before and after, so that a commit that waits for space never sees a pause in the work.
    let ask_for_survey = || {
        let mut work = state.background.lock();
        work.last_flush = Some(Instant::now());
        work.wants_survey |= memtable.frees_data() || !Arc::ptr_eq(&work.garbage, &garbage);
    };
    ask_for_survey();
    state.install(Some(&memtable), |runs| extents::push_newest(runs, extents))?;
    ask_for_survey();
    // If this fails, the next start deletes the log.
    let _ = folder::remove(&state.context.folder.numbered(memtable.first_commit, LOG));
    Ok(())
}
