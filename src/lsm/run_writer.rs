//! Writes entries in ascending order of key as tables of bounded size.

use std::sync::Arc;

use super::keys::{separator, successor};
use super::merge::Cursor;
use super::run::Extent;
use super::table::{SsTableWriter, TableContext};
use super::{Garbage, LsmOptions};
use crate::Result;

/// Tables are about this small a part of the store, which bounds both their number and the room
/// that a merge needs.
const TABLES_PER_STORE: u64 = 128;
const MIN_TABLE_BYTES: u64 = 8 << 10;
const MIN_WRITER_MEMORY: u64 = 2 << 20;

/// Where a table ends: at this size, or once writing it takes this much memory.
#[derive(Clone, Copy)]
pub struct TableLimit {
    pub bytes: u64,
    memory: u64,
}

impl TableLimit {
    /// For a store of `used` bytes.
    pub fn new(used: u64, free: u64, options: LsmOptions) -> Self {
        let most = used.saturating_add(free) / TABLES_PER_STORE;
        let for_few_syncs = most.min(options.write_buffer / 16);
        Self {
            bytes: (used / TABLES_PER_STORE)
                .max(for_few_syncs)
                .max(MIN_TABLE_BYTES),
            memory: MIN_WRITER_MEMORY.max(options.write_buffer / 4),
        }
    }
}

pub struct RunWriter {
    context: Arc<TableContext>,
    limit: TableLimit,
    is_oldest: bool,
    /// The table that is being written, and the start of its range.
    table: Option<(SsTableWriter, Vec<u8>)>,
    extents: Vec<Extent>,
}

impl RunWriter {
    /// The oldest run has nothing under it for a deletion to hide. Nor does it need filters: the
    /// reads that get that far have passed the set's own, and nearly all find their key.
    pub fn new(context: &Arc<TableContext>, limit: TableLimit, is_oldest: bool) -> Self {
        Self {
            context: context.clone(),
            limit,
            is_oldest,
            table: None,
            extents: Vec::new(),
        }
    }

    /// The bytes of the tables that are finished or full, if `key` would start the next one.
    #[inline]
    pub fn bytes_before(&self, key: &[u8]) -> Option<u64> {
        let (table, _) = self.table.as_ref()?;
        let is_full =
            table.block_bytes() >= self.limit.bytes || table.memory_bytes() >= self.limit.memory;
        (is_full && table.ends_block_before(key))
            .then(|| table.block_bytes() + self.extents.iter().map(Extent::bytes).sum::<u64>())
    }

    #[inline]
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        if value.is_none() && self.is_oldest {
            return Ok(());
        }
        match &self.table {
            None => self.begin_table(key)?,
            Some(_) if self.bytes_before(key).is_none() => {}
            Some(_) => {
                let start = self.end_table(|last| separator(last, key).into())?;
                self.begin_table(&start)?;
            }
        }
        let (table, _) = self.table.as_mut().expect("a table has been begun");
        table.add(key, value)
    }

    /// Adds what must be kept of a cursor's present entry.
    #[inline]
    pub fn add_live(&mut self, entry: &dyn Cursor, garbage: &dyn Garbage) -> Result<()> {
        let key = entry.key();
        match entry.value() {
            Some(_) if garbage.covers(key, key) => Ok(()),
            value => self.add(key, value.filter(|value| !garbage.has_expired(key, value))),
        }
    }

    /// Adds all that a cursor has left.
    pub fn add_all(&mut self, entries: &mut dyn Cursor) -> Result<()> {
        while entries.advance()? {
            self.add(entries.key(), entries.value())?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<Extent>> {
        self.end_table(successor)?;
        Ok(self.extents)
    }

    fn begin_table(&mut self, start: &[u8]) -> Result<()> {
        let table = SsTableWriter::create(&self.context, !self.is_oldest)?;
        self.table = Some((table, start.into()));
        Ok(())
    }

    /// `end_after` gives the end of its range from its last key. Returns that end.
    fn end_table(&mut self, end_after: impl FnOnce(&[u8]) -> Vec<u8>) -> Result<Vec<u8>> {
        let Some((table, start)) = self.table.take() else {
            return Ok(Vec::new());
        };
        let end = end_after(table.last_key());
        let extent = Extent::new(Arc::new(table.finish()?), start..end.clone(), false);
        self.extents.push(extent);
        Ok(end)
    }
}
