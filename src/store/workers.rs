//! Background work: writing sealed memtables to runs, and merging runs.
//!
//! Both write and sync new tables, then replace the manifest, and only then delete what the new
//! tables replace. A crash at any step leaves files that the next start finds unlisted and deletes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::folder::{self, LOG};
use super::manifest::Manifest;
use super::memtable::Memtable;
use super::merge::{Item, Merge};
use super::run::{self, Run};
use super::shared::{Shared, Work};
use super::table::Table;
use crate::Result;

const RETRY: Duration = Duration::from_secs(1);

/// Reads slow down with each run, so past this many, new ones wait for the merges under way.
const MAX_RUNS: usize = 20;

pub fn flush_until_closed(shared: &Shared) {
    let next = |work: &mut Work| {
        let layers = shared.layers();
        let crowded = layers.runs.len() >= MAX_RUNS && !work.merging.is_empty();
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

/// Two threads run this, so that small runs are still merged while large ones are.
pub fn merge_until_closed(shared: &Shared) {
    while let Some((inputs, oldest)) = wait_for(shared, |work| claim_runs(shared, work)) {
        let ids: Vec<u64> = inputs.iter().map(|run| run.id()).collect();
        let merged = merge(shared, inputs, oldest);
        let mut work = shared.work.lock();
        work.merging.retain(|id| !ids.contains(id));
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

/// Returns the runs to merge, and whether the oldest run is among them.
fn claim_runs(shared: &Shared, work: &mut Work) -> Option<(Vec<Arc<Run>>, bool)> {
    let runs = &shared.layers().runs;
    let free = |run: &Arc<Run>| (!work.merging.contains(&run.id())).then(|| run.bytes());
    let sizes: Vec<_> = runs.iter().map(free).collect();
    let (items, deletes) = run::items_and_deletes(runs);
    let all = (work.merging.is_empty() && run::is_wasteful((items, deletes))).then(|| {
        let live_share = 1.0 - (2.0 * deletes as f64 / items as f64).min(1.0);
        (0..runs.len(), live_share)
    });
    // A merge that fills the disk would fail commits too.
    let free_bytes = shared.tables.folder.free_bytes().unwrap_or(u64::MAX) as f64;
    let mut choices = all
        .into_iter()
        .chain(run::choose_merge(&sizes).map(|range| (range, 1.0)));
    let (range, _) = choices.find(|(range, kept)| {
        sizes[range.clone()].iter().flatten().sum::<u64>() as f64 * kept * 1.25 <= free_bytes
    })?;
    work.merging
        .extend(runs[range.clone()].iter().map(|run| run.id()));
    Some((runs[range.clone()].to_vec(), range.end == runs.len()))
}

fn flush(shared: &Shared, memtable: Arc<Memtable>) -> Result<()> {
    let items = memtable.clone().scan(&[], &[], usize::MAX).map(Ok);
    let run = write_run(shared, items, shared.layers().runs.is_empty())?;
    install(shared, run, &[], Some(&memtable))?;
    // If it stays, the next start deletes it.
    let _ = folder::remove(&shared.tables.folder.numbered(memtable.first_commit, LOG));
    Ok(())
}

fn merge(shared: &Shared, inputs: Vec<Arc<Run>>, oldest: bool) -> Result<()> {
    let items = Merge::new(inputs.iter().map(|run| run.scan(&[], &[])).collect());
    install(shared, write_run(shared, items, oldest)?, &inputs, None)
}

/// The oldest run has nothing under it for a deletion to hide. Nor does it need a filter: the
/// reads that get that far have passed the set's own, and nearly all find their key.
fn write_run(
    shared: &Shared,
    items: impl Iterator<Item = Result<Item>>,
    oldest: bool,
) -> Result<Option<Arc<Run>>> {
    let items = items.map(|item| shared.check_open().and(item));
    let mut items = items.filter(|item| !(oldest && matches!(item, Ok((_, None)))));
    let next_table = || {
        let id = shared.next_table.fetch_add(1, Ordering::Relaxed);
        Table::write(&shared.tables, id, &mut items, !oldest).transpose()
    };
    let tables = std::iter::from_fn(next_table).map(|table| table.map(Arc::new));
    let tables = tables.collect::<Result<Vec<_>>>()?;
    Ok((!tables.is_empty()).then(|| Arc::new(Run(tables))))
}

/// Puts `new` in the place of the merged runs, or of the flushed memtable.
fn install(
    shared: &Shared,
    new: Option<Arc<Run>>,
    merged: &[Arc<Run>],
    flushed: Option<&Memtable>,
) -> Result<()> {
    let mut manifest = shared.manifest.lock();
    let mut runs = shared.layers().runs.clone();
    let start = merged
        .first()
        .and_then(|first| runs.iter().position(|run| run.id() == first.id()));
    let start = start.unwrap_or(0);
    runs.splice(start..start + merged.len(), new.clone());
    let next = Manifest {
        salt: manifest.salt,
        flushed: flushed.map_or(manifest.flushed, |memtable| memtable.next_commit() - 1),
        runs: runs
            .iter()
            .map(|run| run.0.iter().map(|table| table.entry).collect())
            .collect(),
    };
    let set_listed = |runs: &[Arc<Run>], listed| {
        runs.iter()
            .flat_map(|run| &run.0)
            .for_each(|table| table.set_listed(listed));
    };
    next.stage(&shared.tables.folder)?;
    set_listed(new.as_slice(), true);
    Manifest::switch(&shared.tables.folder)?;
    set_listed(merged, false);
    *manifest = next;
    shared.change_layers(|layers| {
        layers.runs = runs;
        if flushed.is_some() {
            layers.sealed.pop();
        }
    });
    Ok(())
}
