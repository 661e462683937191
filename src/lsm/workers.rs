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
use super::merge::{Cursor, Merge};
use super::policy;
use super::shared::{Shared, Work};
use super::table::Table;
use super::table_writer::TableWriter;
use crate::Result;

const RETRY: Duration = Duration::from_secs(1);

/// Reads slow down with each table, so once this many wait for a merge, no more are written.
const MAX_TABLES: usize = 20;

pub fn flush_until_closed(shared: &Shared) {
    let next = |work: &mut Work| {
        let layers = shared.layers();
        let waiting = layers.tables.len().saturating_sub(work.merging.len());
        let crowded = waiting >= MAX_TABLES && !work.merging.is_empty();
        layers.sealed.last().filter(|_| !crowded).cloned()
    };
    while let Some(memtable) = wait_for(shared, next) {
        let failure = flush(shared, memtable).err();
        let mut work = shared.work.lock();
        work.flush_failure = failure;
        shared.changed.notify_all();
        if work.flush_failure.is_some() && shared.check_open().is_ok() {
            shared.changed.wait_for(&mut work, RETRY);
        }
    }
}

/// Two threads run this, so that small tables are still merged while large ones are.
pub fn merge_until_closed(shared: &Shared) {
    while let Some((inputs, oldest)) = wait_for(shared, |work| claim_tables(shared, work)) {
        let ids: Vec<u64> = inputs.iter().map(|table| table.entry.id).collect();
        let merged = merge(shared, inputs, oldest);
        let mut work = shared.work.lock();
        work.merging.retain(|id| !ids.contains(id));
        work.merge_failed = merged.is_err() || work.merge_failed && !oldest;
        if let Err(error) = merged.as_ref()
            && shared.check_open().is_ok()
        {
            tracing::warn!("merging tables failed and will be retried: {error}");
            shared.changed.wait_for(&mut work, 10 * RETRY);
        } else {
            shared.changed.notify_all();
        }
    }
}

/// `None` once the store is closing.
fn wait_for<T>(shared: &Shared, mut next: impl FnMut(&mut Work) -> Option<T>) -> Option<T> {
    let mut work = shared.work.lock();
    while shared.check_open().is_ok() {
        if shared.tables.damage.get().is_none()
            && let Some(task) = next(&mut work)
        {
            return Some(task);
        }
        // Free space can come back without a signal.
        shared.changed.wait_for(&mut work, 5 * RETRY);
    }
    None
}

/// Returns the tables to merge, and whether the oldest is among them.
fn claim_tables(shared: &Shared, work: &mut Work) -> Option<(Vec<Arc<Table>>, bool)> {
    let tables = &shared.layers().tables;
    let free = |table: &Arc<Table>| {
        (!work.merging.contains(&table.entry.id)).then(|| table.entry.file_bytes())
    };
    let sizes: Vec<_> = tables.iter().map(free).collect();
    // A merge that fills the disk would fail commits too.
    let room = shared.tables.folder.free_bytes().unwrap_or(u64::MAX) / 5 * 4;
    let (entries, deletions) = policy::entries_and_deletions(tables);
    let gives_space_back =
        work.merging.is_empty() && policy::is_wasteful((entries, deletions)) && {
            // Entries differ in size, so this is a guess, and it gets one try.
            let live_share = 1.0 - (2.0 * deletions as f64 / entries as f64).min(1.0);
            let kept = if work.merge_failed { 1.0 } else { live_share };
            sizes.iter().flatten().sum::<u64>() as f64 * kept <= room as f64
        };
    let range = match gives_space_back {
        true => 0..tables.len(),
        false => policy::choose_merge(&sizes, room)?,
    };
    work.merging
        .extend(tables[range.clone()].iter().map(|table| table.entry.id));
    Some((tables[range.clone()].to_vec(), range.end == tables.len()))
}

fn flush(shared: &Shared, memtable: Arc<Memtable>) -> Result<()> {
    let mut entries = memtable.clone().scan(&[], &[], usize::MAX);
    let oldest = shared.layers().tables.is_empty();
    let table = write_table(
        shared,
        &mut *entries,
        memtable.records_and_deletes().0,
        oldest,
        0,
    )?;
    install(shared, table, &[], Some(&memtable))?;
    // If it stays, the next start deletes it.
    let _ = folder::remove(&shared.tables.folder.numbered(memtable.first_commit, LOG));
    Ok(())
}

fn merge(shared: &Shared, inputs: Vec<Arc<Table>>, oldest: bool) -> Result<()> {
    let reserve = shared.tables.folder.free_bytes().unwrap_or(0) / 8;
    let mut entries = Merge::new(inputs.iter().map(|table| table.clone().scan(&[])).collect());
    let table = write_table(
        shared,
        &mut entries,
        policy::entries_and_deletions(&inputs).0,
        oldest,
        reserve,
    )?;
    drop(entries);
    install(shared, table, &inputs, None)?;
    // A table's last holder deletes it, which can take long. Let that be us, and not a request.
    for _ in 0..100 {
        if inputs.iter().any(|table| Arc::strong_count(table) > 1) && shared.check_open().is_ok() {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
    Ok(())
}

/// The oldest table has nothing under it for a deletion to hide. Nor does it need a filter: the
/// reads that get that far have passed the set's own, and nearly all find their key.
fn write_table(
    shared: &Shared,
    entries: &mut dyn Cursor,
    at_most: u64,
    oldest: bool,
    reserve: u64,
) -> Result<Option<Arc<Table>>> {
    let id = shared.next_table.fetch_add(1, Ordering::Relaxed);
    let mut writer = TableWriter::create(
        &shared.tables,
        id,
        if oldest { 0 } else { at_most },
        reserve,
    )?;
    while entries.advance()? {
        shared.check_open()?;
        let value = entries.value();
        if value.is_some() || !oldest {
            writer.add(entries.key(), value)?;
        }
    }
    Ok(writer.finish()?.map(Arc::new))
}

/// Puts `new` in the place of the merged tables, or of the flushed memtable.
fn install(
    shared: &Shared,
    new: Option<Arc<Table>>,
    merged: &[Arc<Table>],
    flushed: Option<&Memtable>,
) -> Result<()> {
    let mut manifest = shared.manifest.lock();
    let mut tables = shared.layers().tables.clone();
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
    next.stage(&shared.tables.folder)?;
    Manifest::switch(&shared.tables.folder)?;
    // Until the folder is synced, a restart may find either manifest.
    new.iter().for_each(|table| table.set_listed(true));
    shared.tables.folder.sync()?;
    merged.iter().for_each(|table| table.set_listed(false));
    *manifest = next;
    shared.change_layers(|layers| {
        layers.tables = tables;
        if flushed.is_some() {
            layers.sealed.pop();
        }
    });
    Ok(())
}
