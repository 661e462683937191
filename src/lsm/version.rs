//! The store's contents at one instant: memtables over runs, newest first.

use std::cell::RefCell;
use std::sync::Arc;

use super::keys::past_prefix;
use super::memtable::Memtable;
use super::merge::{Cursor, MergingCursor};
use super::run::{self, Run};
use super::{Scan, Slice, Snapshot};
use crate::Result;

thread_local! {
    static BLOCK: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// A thread keeps no larger buffer between reads.
const KEPT_BLOCK_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct Version {
    /// The only one that still grows.
    pub active: Arc<Memtable>,
    /// Full memtables that are being written to tables.
    pub sealed: Vec<Arc<Memtable>>,
    pub runs: Arc<[Run]>,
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
            .filter_map(|run| run.scan(&keys, skips_damage));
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

/// The newest entry that `runs` have for a key; `Some(None)` if that is a deletion.
#[inline]
pub fn find(runs: &[Run], key: &[u8], hash: u64) -> Result<Option<Option<Slice>>> {
    BLOCK.with_borrow_mut(|block| {
        let found = (runs.iter()).find_map(|run| run.get((key, hash), block).transpose());
        if block.capacity() > KEPT_BLOCK_BYTES {
            *block = Vec::new();
        }
        found.transpose()
    })
}

impl Snapshot for TreeSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Slice>> {
        // Memtables and tables hash alike, with the store's salt.
        let hash = self.version.active.hash(key);
        let mut memtables = self.memtables();
        match memtables.find_map(|(memtable, instant)| memtable.get(key, hash, instant)) {
            Some(value) => Ok(value.map(Slice::from)),
            None => Ok(find(&self.version.runs, key, hash)?.flatten()),
        }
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
