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
    /// The only one that still grows.
    pub active: Arc<Memtable>,
    /// Full memtables that are being written to tables.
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
    instant: usize,
}

impl TreeSnapshot {
    pub fn new(version: Arc<Version>) -> Self {
        Self {
            instant: version.active.committed(),
            version,
        }
    }

    /// `keys` lie within one space.
    fn merged(&self, keys: KeyRange, runs: &[Run], skips_damage: bool) -> Scan {
        let memtables = self
            .memtables()
            .flat_map(|(memtable, at)| memtable.scan(&keys.start, at));
        let runs = runs
            .iter()
            .filter_map(|run| Some(run.scan(&keys, skips_damage)? as _));
        let mut merge = Some(MergingCursor::new(memtables.chain(runs).collect()));
        Box::new(std::iter::from_fn(move || {
            let next = next_live(merge.as_mut()?, &keys.end).transpose();
            // An error ends the scan, as reading on would skip keys.
            merge.take_if(|_| !matches!(next, Some(Ok(_))));
            next
        }))
    }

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
        let mut wanted = Vec::from_iter(keys.iter().enumerate().map(wanted));
        let mut found = |index, value: Option<&[u8]>| value.map_or(Ok(()), |it| found(index, it));
        for (memtable, instant) in self.memtables() {
            wanted.iter().for_each(|key| memtable.prefetch(key.hash()));
            wanted
                .iter()
                .for_each(|key| memtable.prefetch_record(key.hash()));
            let mut kept = 0;
            for nth in 0..wanted.len() {
                let key = wanted[nth];
                match memtable.get(key.key, key.hash(), instant) {
                    Some(value) => found(key.index, value)?,
                    None => (wanted[kept], kept) = (key, kept + 1),
                }
            }
            wanted.truncate(kept);
        }
        find_each((runs, runs.len()), wanted, reach, found)
    }

    fn scan_from(&self, prefix: &[u8], from: &[u8]) -> Scan {
        self.merged(from.into()..past_prefix(prefix), &self.version.runs, false)
    }

    fn scan_in_parts(&self, prefix: &[u8], after_commit: u64, parts: usize) -> Vec<Scan> {
        let mut runs = self.version.runs.to_vec();
        (runs.iter_mut()).for_each(|run| run.extents.retain(|it| it.last_commit > after_commit));
        let starts = extents::extents(&runs).map(|extent| &extent.keys.start[..]);
        let parts = divide(
            &(prefix.into()..past_prefix(prefix)),
            starts.collect(),
            parts,
        );
        parts
            .into_iter()
            .map(|keys| self.merged(keys, &runs, false))
            .collect()
    }

    fn scan_readable(&self, prefix: &[u8], from: &[u8]) -> Scan {
        let snapshot = self.clone();
        // A point read fails if a damaged block may hide the entry.
        let is_certain = move |key: &[u8]| {
            let table = extents::extents(&snapshot.version.runs)
                .next()
                .map(|extent| &extent.table);
            !table.is_some_and(|table| table.has_store_met_damage()) || snapshot.get(key).is_ok()
        };
        let pairs = self.merged(from.into()..past_prefix(prefix), &self.version.runs, true);
        Box::new(pairs.filter(move |pair| pair.as_ref().map_or(true, |(key, _)| is_certain(key))))
    }
}

fn next_live(merge: &mut MergingCursor, end: &[u8]) -> Result<Option<(Slice, Slice)>> {
    while merge.advance()? && merge.key() < end {
        if let Some(value) = merge.value() {
            return Ok(Some((merge.key().into(), value.into())));
        }
    }
    Ok(None)
}
