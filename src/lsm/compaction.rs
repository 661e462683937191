//! Background work: flushing sealed memtables to tables, and compacting tables by merging them.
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
    let next = |work: &mut Background| {
        let runs = state.runs();
        let waiting = runs.tables.len().saturating_sub(work.compacting.len());
        let crowded = waiting >= MAX_TABLES && !work.compacting.is_empty();
        runs.sealed.last().filter(|_| !crowded).cloned()
    };
    while let Some(memtable) = wait_for(state, next) {
        let failure = flush(state, memtable).err();
        let mut work = state.background.lock();
        work.flush_failure = failure;
        state.changed.notify_all();
        if work.flush_failure.is_some() && state.check_open().is_ok() {
            state.changed.wait_for(&mut work, RETRY);
        }
    }
}

/// Two threads run this, so that small tables are still merged while large ones are.
pub fn compact_until_closed(state: &State) {
    while let Some((inputs, oldest)) = wait_for(state, |work| claim_tables(state, work)) {
        let ids: Vec<u64> = inputs.iter().map(|table| table.entry.id).collect();
        let merged = compact(state, inputs, oldest);
        let mut work = state.background.lock();
        work.compacting.retain(|id| !ids.contains(id));
        work.compaction_failed = merged.is_err() || work.compaction_failed && !oldest;
        if let Err(error) = merged.as_ref()
            && state.check_open().is_ok()
        {
            tracing::warn!("merging tables failed and will be retried: {error}");
            state.changed.wait_for(&mut work, 10 * RETRY);
        } else {
            state.changed.notify_all();
        }
    }
}

/// `None` once the store is closing.
fn wait_for<T>(state: &State, mut next: impl FnMut(&mut Background) -> Option<T>) -> Option<T> {
    let mut work = state.background.lock();
    while state.check_open().is_ok() {
        if state.tables.damage.get().is_none()
            && let Some(task) = next(&mut work)
        {
            return Some(task);
        }
        // Free space can come back without a signal.
        state.changed.wait_for(&mut work, 5 * RETRY);
    }
    None
}

/// Returns the tables to merge, and whether the oldest is among them.
fn claim_tables(state: &State, work: &mut Background) -> Option<(Vec<Arc<SsTable>>, bool)> {
    let tables = &state.runs().tables;
    let free = |table: &Arc<SsTable>| {
        (!work.compacting.contains(&table.entry.id)).then(|| table.entry.file_bytes())
    };
    let sizes: Vec<_> = tables.iter().map(free).collect();
    // A merge that fills the disk would fail commits too.
    let room = state.tables.folder.free_bytes().unwrap_or(u64::MAX) / 5 * 4;
    let (entries, deletions) = policy::entries_and_deletions(tables);
    // Entries differ in size, so what survives is a guess, which is not trusted after a failure.
    let dead_share = (2.0 * deletions as f64 / entries as f64).min(1.0);
    let kept = 1.0
        - if work.compaction_failed {
            0.0
        } else {
            dead_share
        };
    let all_fit = sizes.iter().flatten().sum::<u64>() as f64 * kept <= room as f64;
    let is_wasteful = policy::is_wasteful((entries, deletions));
    let range = if work.compacting.is_empty() && is_wasteful && all_fit {
        0..tables.len()
    } else {
        policy::choose_compaction(&sizes, room)?
    };
    let ids = tables[range.clone()].iter().map(|table| table.entry.id);
    work.compacting.extend(ids);
    Some((tables[range.clone()].to_vec(), range.end == tables.len()))
}

fn flush(state: &State, memtable: Arc<Memtable>) -> Result<()> {
    let mut entries = memtable.scan_all();
    let oldest = state.runs().tables.is_empty();
    let (records, _) = memtable.records_and_deletes();
    let table = write_table(state, &mut *entries, records, oldest, 0)?;
    install(state, table, &[], Some(&memtable))?;
    // If this fails, the next start deletes the log.
    let _ = folder::remove(&state.tables.folder.numbered(memtable.first_commit, LOG));
    Ok(())
}

fn compact(state: &State, inputs: Vec<Arc<SsTable>>, oldest: bool) -> Result<()> {
    let reserve = state.tables.folder.free_bytes().unwrap_or(0) / 8;
    let mut entries =
        MergingCursor::new(inputs.iter().map(|table| table.clone().scan(&[])).collect());
    let (records, _) = policy::entries_and_deletions(&inputs);
    let table = write_table(state, &mut entries, records, oldest, reserve)?;
    drop(entries);
    install(state, table, &inputs, None)?;
    // A table's last holder deletes its file, which can be slow. Waiting spares a request that.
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
    let is_merged = |table: &_| merged.iter().any(|input| Arc::ptr_eq(table, input));
    let start = tables.iter().position(is_merged).unwrap_or(0);
    tables.splice(start..start + merged.len(), new.clone());
    let next = Manifest {
        format: manifest.format,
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
