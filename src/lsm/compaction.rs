//! Background work: writing sealed memtables to tables, and merging tables.
//!
//! Both write and sync a new table, then replace the manifest, and only then delete what the new
//! table replaces. A crash at any step leaves files that the next start finds unlisted and deletes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::folder::{self, LOG};
use super::manifest::Manifest;
use super::memtable::Memtable;
use super::merge::{Cursor, MergingCursor};
use super::policy;
use super::sstable::SsTable;
use super::sstable_writer::SsTableWriter;
use super::state::{Background, State};
use crate::Result;

const RETRY: Duration = Duration::from_secs(1);

/// Reads slow down with each table, so once this many wait for a merge, no more are written.
const MAX_TABLES: usize = 20;

pub fn flush_until_closed(state: &State) {
    let next = |background: &mut Background| {
        let runs = state.runs();
        let waiting = runs
            .tables
            .len()
            .saturating_sub(background.compacting.len());
        let crowded = waiting >= MAX_TABLES && !background.compacting.is_empty();
        runs.sealed.last().filter(|_| !crowded).cloned()
    };
    while let Some(memtable) = wait_for(state, next) {
        let failure = flush(state, memtable).err();
        let mut background = state.background.lock();
        background.flush_failure = failure;
        state.changed.notify_all();
        if background.flush_failure.is_some() && state.check_open().is_ok() {
            state.changed.wait_for(&mut background, RETRY);
        }
    }
}

/// Two threads run this, so that small tables are still merged while large ones are.
pub fn compact_until_closed(state: &State) {
    while let Some((inputs, oldest)) = wait_for(state, |background| claim_tables(state, background))
    {
        let ids: Vec<u64> = inputs.iter().map(|table| table.entry.id).collect();
        let merged = compact(state, inputs, oldest);
        let mut background = state.background.lock();
        background.compacting.retain(|id| !ids.contains(id));
        background.compaction_failed = merged.is_err() || background.compaction_failed && !oldest;
        if let Err(error) = merged.as_ref()
            && state.check_open().is_ok()
        {
            tracing::warn!("merging tables failed and will be retried: {error}");
            state.changed.wait_for(&mut background, 10 * RETRY);
        } else {
            state.changed.notify_all();
        }
    }
}

/// `None` once the store is closing.
fn wait_for<T>(state: &State, mut next: impl FnMut(&mut Background) -> Option<T>) -> Option<T> {
    let mut background = state.background.lock();
    while state.check_open().is_ok() {
        if state.tables.damage.get().is_none()
            && let Some(task) = next(&mut background)
        {
            return Some(task);
        }
        // Free space can come back without a signal.
        state.changed.wait_for(&mut background, 5 * RETRY);
    }
    None
}

/// Returns the tables to merge, and whether the oldest is among them.
fn claim_tables(state: &State, background: &mut Background) -> Option<(Vec<Arc<SsTable>>, bool)> {
    let tables = &state.runs().tables;
    let free = |table: &Arc<SsTable>| {
        (!background.compacting.contains(&table.entry.id)).then(|| table.entry.file_bytes())
    };
    let sizes: Vec<_> = tables.iter().map(free).collect();
    // A merge that fills the disk would fail commits too.
    let room = state.tables.folder.free_bytes().unwrap_or(u64::MAX) / 5 * 4;
    let (entries, deletions) = policy::entries_and_deletions(tables);
    let gives_space_back =
        background.compacting.is_empty() && policy::is_wasteful((entries, deletions)) && {
            // Entries differ in size, so this is a guess, and it gets one try.
            let live_share = 1.0 - (2.0 * deletions as f64 / entries as f64).min(1.0);
            let kept = if background.compaction_failed {
                1.0
            } else {
                live_share
            };
            sizes.iter().flatten().sum::<u64>() as f64 * kept <= room as f64
        };
    let range = match gives_space_back {
        true => 0..tables.len(),
        false => policy::choose_compaction(&sizes, room)?,
    };
    background
        .compacting
        .extend(tables[range.clone()].iter().map(|table| table.entry.id));
    Some((tables[range.clone()].to_vec(), range.end == tables.len()))
}

fn flush(state: &State, memtable: Arc<Memtable>) -> Result<()> {
    let mut entries = memtable.clone().scan(&[], &[], usize::MAX);
    let oldest = state.runs().tables.is_empty();
    let table = write_table(
        state,
        &mut *entries,
        memtable.records_and_deletes().0,
        oldest,
        0,
    )?;
    install(state, table, &[], Some(&memtable))?;
    // If it stays, the next start deletes it.
    let _ = folder::remove(&state.tables.folder.numbered(memtable.first_commit, LOG));
    Ok(())
}

fn compact(state: &State, inputs: Vec<Arc<SsTable>>, oldest: bool) -> Result<()> {
    let reserve = state.tables.folder.free_bytes().unwrap_or(0) / 8;
    let mut entries =
        MergingCursor::new(inputs.iter().map(|table| table.clone().scan(&[])).collect());
    let table = write_table(
        state,
        &mut entries,
        policy::entries_and_deletions(&inputs).0,
        oldest,
        reserve,
    )?;
    drop(entries);
    install(state, table, &inputs, None)?;
    // A table's last holder deletes it, which can take long. Let that be us, and not a request.
    for _ in 0..100 {
        if inputs.iter().any(|table| Arc::strong_count(table) > 1) && state.check_open().is_ok() {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
    Ok(())
}

/// The oldest table has nothing under it for a deletion to hide. Nor does it need a filter: the
/// reads that get that far have passed the set's own, and nearly all find their key.
fn write_table(
    state: &State,
    entries: &mut dyn Cursor,
    at_most: u64,
    oldest: bool,
    reserve: u64,
) -> Result<Option<Arc<SsTable>>> {
    let id = state.next_table.fetch_add(1, Ordering::Relaxed);
    let mut writer =
        SsTableWriter::create(&state.tables, id, if oldest { 0 } else { at_most }, reserve)?;
    while entries.advance()? {
        state.check_open()?;
        let value = entries.value();
        if value.is_some() || !oldest {
            writer.add(entries.key(), value)?;
        }
    }
    Ok(writer.finish()?.map(Arc::new))
}

/// Puts `new` in the place of the merged tables, or of the flushed memtable.
fn install(
    state: &State,
    new: Option<Arc<SsTable>>,
    merged: &[Arc<SsTable>],
    flushed: Option<&Memtable>,
) -> Result<()> {
    let mut manifest = state.manifest.lock();
    let mut tables = state.runs().tables.clone();
    let start = merged
        .first()
        .and_then(|first| tables.iter().position(|table| Arc::ptr_eq(table, first)));
    let start = start.unwrap_or(0);
    tables.splice(start..start + merged.len(), new.clone());
    let next = Manifest {
        salt: manifest.salt,
        flushed: flushed.map_or(manifest.flushed, |memtable| memtable.next_commit() - 1),
        tables: tables.iter().map(|table| table.entry).collect(),
    };
    next.stage(&state.tables.folder)?;
    Manifest::switch(&state.tables.folder)?;
    // Until the folder is synced, a restart may find either manifest.
    new.iter().for_each(|table| table.set_listed(true));
    state.tables.folder.sync()?;
    merged.iter().for_each(|table| table.set_listed(false));
    *manifest = next;
    state.change_runs(|runs| {
        runs.tables = tables;
        if flushed.is_some() {
            runs.sealed.pop();
        }
    });
    Ok(())
}
