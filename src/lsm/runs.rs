//! The store's contents at one instant: memtables over tables, newest first.

use std::cell::RefCell;
use std::sync::Arc;

use super::memtable::Memtable;
use super::merge::{Cursor, MergingCursor};
use super::sstable::SsTable;
use super::{Scan, Slice, Snapshot};
use crate::Result;

thread_local! {
    static BLOCK: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// A thread keeps no larger buffer between reads.
const KEPT_BLOCK_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct Runs {
    /// The only one that still grows.
    pub active: Arc<Memtable>,
    /// Full memtables that are being written to tables.
    pub sealed: Vec<Arc<Memtable>>,
    pub tables: Vec<Arc<SsTable>>,
}

pub struct TreeSnapshot {
    runs: Arc<Runs>,
    instant: usize,
}

impl TreeSnapshot {
    pub fn new(runs: Arc<Runs>) -> Self {
        Self {
            instant: runs.active.committed(),
            runs,
        }
    }

    fn memtables(&self) -> impl Iterator<Item = (&Arc<Memtable>, usize)> {
        let sealed = self.runs.sealed.iter().map(|full| (full, usize::MAX));
        std::iter::once((&self.runs.active, self.instant)).chain(sealed)
    }
}

impl Snapshot for TreeSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Slice>> {
        // Memtables and tables hash alike, with the store's salt.
        let (hash, tables) = (self.runs.active.hash(key), &self.runs.tables);
        tables.iter().for_each(|table| table.prefetch(hash));
        let mut memtables = self.memtables();
        if let Some(value) = memtables.find_map(|(run, instant)| run.get(key, hash, instant)) {
            return Ok(value.map(Slice::from));
        }
        BLOCK.with_borrow_mut(|block| {
            let found = tables
                .iter()
                .find_map(|table| table.get(key, hash, block).transpose());
            if block.capacity() > KEPT_BLOCK_BYTES {
                *block = Vec::new();
            }
            found.unwrap_or(Ok(None))
        })
    }

    fn scan_from(&self, prefix: &[u8], from: &[u8]) -> Scan {
        let memtables = self.memtables().flat_map(|(run, at)| run.scan(from, at));
        let tables = self.runs.tables.iter().map(|run| run.clone().scan(from));
        let mut merge = Some(MergingCursor::new(memtables.chain(tables).collect()));
        let prefix = prefix.to_vec();
        Box::new(std::iter::from_fn(move || {
            let next = next_live(merge.as_mut()?, &prefix).transpose();
            // An error ends the scan, as reading on would skip keys.
            merge.take_if(|_| !matches!(next, Some(Ok(_))));
            next
        }))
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
