//! The store's contents at one instant: memtables over runs, newest first.

use std::sync::Arc;

use super::encoding::keys::{KeyRange, divide, past_prefix};
use super::encoding::merge::{Cursor, MergingCursor};
use super::memtable::Memtable;
use super::run::extents::{self, Run, Runs};
use super::run::lookup::{Wanted, find_each};
use super::{Found, Reach, Scan, Slice, Snapshot};
use crate::Result;

#[derive(Clone)]
pub struct Version {
    /// The memtable that takes new commits.
    pub active: Arc<Memtable>,
    /// Full memtables that are being written to tables, newest first.
    pub sealed: Vec<Arc<Memtable>>,
    pub runs: Arc<Runs>,
}

impl Version {
    /// The size of the memtables, which neither their logs nor a flush of them exceeds by much.
    pub fn log_bytes(&self) -> u64 {
        let memtables = self.sealed.iter().chain([&self.active]);
        memtables.map(|memtable| memtable.committed() as u64).sum()
    }
}

#[derive(Clone)]
pub struct TreeSnapshot {
    version: Arc<Version>,
    /// How much of the active memtable the snapshot sees.
    instant: usize,
}

impl TreeSnapshot {
    pub fn new(version: Arc<Version>) -> Self {
        Self {
            instant: version.active.committed(),
            version,
        }
    }

    /// Scans the memtables and `runs`. All of `keys` must start with the same byte, since a
    /// memtable sorts each such space of keys by itself.
    fn merged(&self, keys: KeyRange, runs: &[Run], skips_damage: bool) -> Scan {
        let memtables = self
            .memtables()
            .flat_map(|(memtable, instant)| memtable.scan(&keys.start, instant));
        let runs = runs
            .iter()
            .filter_map(|run| Some(run.scan(&keys, skips_damage)? as Box<dyn Cursor>));
        let mut cursor = Some(MergingCursor::new(memtables.chain(runs).collect()));
        Box::new(std::iter::from_fn(move || {
            let next = next_live(cursor.as_mut()?, &keys.end).transpose();
            // An error ends the scan too, as reading on would skip keys.
            if !matches!(next, Some(Ok(_))) {
                cursor = None;
            }
            next
        }))
    }

    fn failed_reads(&self) -> u64 {
        // Any table can answer for the whole store.
        let any_extent = extents::extents(&self.version.runs).next();
        any_extent.map_or(0, |extent| extent.table.failed_reads_of_store())
    }

    /// The memtables, newest first, each with the instant at which to read it.
    fn memtables(&self) -> impl Iterator<Item = (&Arc<Memtable>, usize)> {
        let sealed = self.version.sealed.iter().map(|full| (full, usize::MAX));
        std::iter::once((&self.version.active, self.instant)).chain(sealed)
    }
}

impl Snapshot for TreeSnapshot {
    fn get_each(&self, keys: &[&[u8]], reach: Reach, found: Found<'_>) -> Result<Vec<usize>> {
        let Version { active, runs, .. } = &*self.version;
        // Memtables and tables hash alike, with the store's salt.
        let wanted = |(index, &key)| Wanted::new(index, key, active.hash(key));
        let mut wanted: Vec<_> = keys.iter().enumerate().map(wanted).collect();
        // A deletion ends the search for its key, but is not reported.
        let mut found_entry = |index, value: Option<&[u8]>| match value {
            Some(value) => found(index, value),
            None => Ok(()),
        };

        for (memtable, instant) in self.memtables() {
            for key in &wanted {
                memtable.prefetch(key.hash());
            }
            for key in &wanted {
                memtable.prefetch_record(key.hash());
            }
            // The keys that this memtable lacks move to the front, and stay wanted.
            let mut kept = 0;
            for nth in 0..wanted.len() {
                let key = wanted[nth];
                match memtable.get(key.key, key.hash(), instant) {
                    Some(value) => found_entry(key.index, value)?,
                    None => {
                        wanted[kept] = key;
                        kept += 1;
                    }
                }
            }
            wanted.truncate(kept);
        }
        find_each(runs, runs.len(), wanted, reach, found_entry)
    }

    fn scan_from(&self, prefix: &[u8], from: &[u8]) -> Scan {
        self.merged(from.into()..past_prefix(prefix), &self.version.runs, false)
    }

    fn scan_in_parts(&self, prefix: &[u8], after_commit: u64, parts: usize) -> Vec<Scan> {
        let mut runs = self.version.runs.to_vec();
        for run in &mut runs {
            run.extents.retain(|it| it.last_commit > after_commit);
        }
        let keys = prefix.into()..past_prefix(prefix);
        let starts = extents::extents(&runs).map(|extent| &extent.keys.start[..]);
        divide(&keys, starts.collect(), parts)
            .into_iter()
            .map(|part| self.merged(part, &runs, false))
            .collect()
    }

    fn scan_readable(&self, prefix: &[u8], from: &[u8]) -> Scan {
        let snapshot = self.clone();
        let failed_before = self.failed_reads();
        let pairs = self.merged(from.into()..past_prefix(prefix), &self.version.runs, true);
        Box::new(pairs.filter_map(move |pair| match pair {
            // A block that was skipped may hold a newer entry, and a point read does not skip it.
            Ok((key, _)) if snapshot.failed_reads() != failed_before => {
                let value = snapshot.get(&key).ok()??;
                Some(Ok((key, value)))
            }
            pair => Some(pair),
        }))
    }
}

/// The next key below `end` that is not deleted, with its value.
fn next_live(merge: &mut MergingCursor, end: &[u8]) -> Result<Option<(Slice, Slice)>> {
    while merge.advance()? && merge.key() < end {
        if let Some(value) = merge.value() {
            return Ok(Some((merge.key().into(), value.into())));
        }
    }
    Ok(None)
}
