//! The store's contents at one instant: memtables over runs, newest first.

use std::sync::Arc;

use super::keys::past_prefix;
use super::lookup::{Wanted, find_each};
use super::memtable::Memtable;
use super::merge::{Cursor, MergingCursor};
use super::run::{self, Runs};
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
    /// About the length of the logs, which no flush of them exceeds by much.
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

    fn merged(&self, prefix: &[u8], from: &[u8], skips_damage: bool) -> Scan {
        let keys = from.into()..past_prefix(prefix);
        let memtables = self
            .memtables()
            .flat_map(|(memtable, at)| memtable.scan(from, at));
        let runs = self
            .version
            .runs
            .iter()
            .filter_map(|run| Some(run.scan(&keys, skips_damage)? as _));
        let mut merge = Some(MergingCursor::new(memtables.chain(runs).collect()));
        let prefix = prefix.to_vec();
        Box::new(std::iter::from_fn(move || {
            let next = next_live(merge.as_mut()?, &prefix).transpose();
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
        self.merged(prefix, from, false)
    }

    fn scan_readable(&self, prefix: &[u8], from: &[u8]) -> Scan {
        let snapshot = self.clone();
        // A point read fails if a damaged block may hide the entry.
        let is_certain = move |key: &[u8]| {
            let table = run::extents(&snapshot.version.runs)
                .next()
                .map(|extent| &extent.table);
            !table.is_some_and(|table| table.has_store_met_damage()) || snapshot.get(key).is_ok()
        };
        let pairs = self.merged(prefix, from, true);
        Box::new(pairs.filter(move |pair| pair.as_ref().map_or(true, |(key, _)| is_certain(key))))
    }
}

fn next_live(merge: &mut MergingCursor, prefix: &[u8]) -> Result<Option<(Slice, Slice)>> {
    while merge.advance()? && merge.key().starts_with(prefix) {
        if let Some(value) = merge.value() {
            return Ok(Some((merge.key().into(), value.into())));
        }
    }
    Ok(None)
}
