//! Writes entries in ascending order of key as tables of bounded size.

use std::sync::Arc;

use super::extents::Extent;
use crate::Result;
use crate::lsm::encoding::keys::{
    EDGE_BYTES, KeyRange, overlap, past_prefix, separator, successor,
};
use crate::lsm::encoding::merge::Cursor;
use crate::lsm::table::{SsTableWriter, TableContext};
use crate::lsm::{Garbage, LsmOptions};

/// Tables are about this small a part of the store, which bounds both their number and the disk
/// space that a merge needs.
const TABLES_PER_STORE: u64 = 128;
const MIN_TABLE_BYTES: u64 = 8 << 10;
const MIN_WRITER_MEMORY: u64 = 2 << 20;

/// The largest stores have more tables, up to this many, so that their reserve stays small.
const MOST_TABLES: u64 = 1024;
const LARGE_TABLE_BYTES: u64 = 64 << 20;

/// A lookup reads, checks and walks one block. While the tables are mapped, that is most of its
/// cost. In a store too large to map, a read costs far more, and longer blocks save disk and
/// memory.
const MAPPED_BLOCK_BYTES: usize = 640;
const BLOCK_BYTES: usize = 1536;

/// Where a table ends: at this size, or once writing it takes this much memory.
#[derive(Clone, Copy)]
pub struct TableLimit {
    pub bytes: u64,
    memory: u64,
    block_bytes: usize,
}

impl TableLimit {
    /// For a store of `used` bytes, on a disk with `free` bytes to spare.
    pub fn new(used: u64, free: u64, options: LsmOptions) -> Self {
        let largest = LARGE_TABLE_BYTES.max(used / MOST_TABLES);
        let for_store = (used / TABLES_PER_STORE).min(largest);
        // Each table costs a sync, so a small store has larger ones, as far as its disk allows.
        let for_whole_disk = used.saturating_add(free) / TABLES_PER_STORE;
        let for_few_syncs = for_whole_disk.min(options.write_buffer / 16);
        Self {
            bytes: for_store.max(for_few_syncs).max(MIN_TABLE_BYTES),
            block_bytes: if used <= options.mapped_bytes {
                MAPPED_BLOCK_BYTES
            } else {
                BLOCK_BYTES
            },
            memory: MIN_WRITER_MEMORY.max(options.write_buffer / 4 / options.threads as u64),
        }
    }

    pub fn at_least(self, bytes: u64) -> Self {
        Self {
            bytes: self.bytes.max(bytes),
            ..self
        }
    }

    pub fn at_most(self, bytes: u64) -> Self {
        Self {
            bytes: self.bytes.min(bytes).max(MIN_TABLE_BYTES),
            ..self
        }
    }
}

pub struct RunWriter {
    context: Arc<TableContext>,
    limit: TableLimit,
    is_oldest: bool,
    open: Option<OpenTable>,
    /// The tables that are finished.
    extents: Vec<Extent>,
}

/// The table that is being written. It has at least one entry.
struct OpenTable {
    writer: SsTableWriter,
    /// The start of its extent's range.
    start: Vec<u8>,
}

impl RunWriter {
    /// The oldest run has nothing under it for a deletion to hide. Nor does it need filters: the
    /// reads that get that far have passed the set's own, and nearly all find their key.
    pub fn new(context: &Arc<TableContext>, limit: TableLimit, is_oldest: bool) -> Self {
        Self {
            context: context.clone(),
            limit,
            is_oldest,
            open: None,
            extents: Vec::new(),
        }
    }

    /// If `key` would start the next table: where that one's range would start.
    #[inline]
    pub fn next_table_at<'a>(&self, key: &'a [u8]) -> Option<&'a [u8]> {
        let table = &self.open.as_ref()?.writer;
        let is_full =
            table.block_bytes() >= self.limit.bytes || table.memory_bytes() >= self.limit.memory;
        // A key that is out of order starts no table, so that the open one refuses it.
        if is_full && key > table.last_key() && table.ends_block_before(key) {
            Some(separator(table.last_key(), key))
        } else {
            None
        }
    }

    pub fn written_bytes(&self) -> u64 {
        let finished: u64 = self.extents.iter().map(Extent::bytes).sum();
        let open = self.open.as_ref();
        finished + open.map_or(0, |open| open.writer.block_bytes())
    }

    /// Adds an entry; a `value` of `None` is a deletion.
    ///
    /// Fails unless the key is above the last one. That is not asserted, because merges and repairs
    /// pass on keys that they read from a disk that may be failing.
    #[inline]
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        if value.is_none() && self.is_oldest {
            return Ok(());
        }
        if self.open.is_none() {
            self.begin_table(&key[..key.len().min(EDGE_BYTES)])?;
        } else if let Some(start) = self.next_table_at(key) {
            self.end_table(|_| start.into())?;
            self.begin_table(start)?;
        }
        let open = self.open.as_mut().expect("a table has been begun");
        open.writer.add(key, value)
    }

    /// Adds what must be kept of a cursor's present entry, for a flush or a merge.
    #[inline]
    pub fn add_live(
        &mut self,
        entry: &(impl Cursor + ?Sized),
        garbage: &dyn Garbage,
    ) -> Result<()> {
        let key = entry.key();
        match entry.value() {
            Some(_) if garbage.covers(key, key) => Ok(()),
            // An expired value becomes a deletion, which still hides the key in older runs.
            Some(value) if garbage.has_expired(key, value) => self.add(key, None),
            value => self.add(key, value),
        }
    }

    /// Adds all that a cursor has left.
    pub fn add_all(&mut self, entries: &mut dyn Cursor) -> Result<()> {
        while entries.advance()? {
            self.add(entries.key(), entries.value())?;
        }
        Ok(())
    }

    /// Ends the last table, and returns the extents. Every key that was added must lie `within`
    /// this range, and so will the extents.
    pub fn finish(mut self, within: &KeyRange) -> Result<Vec<Extent>> {
        self.end_table(|last| match last.get(..EDGE_BYTES) {
            Some(start) => past_prefix(start),
            None => successor(last),
        })?;
        for extent in &mut self.extents {
            extent.keys =
                overlap(&extent.keys, within).expect("a table's keys lie within the range");
        }
        Ok(self.extents)
    }

    fn begin_table(&mut self, start: &[u8]) -> Result<()> {
        let writer = SsTableWriter::create(&self.context, self.limit.block_bytes, !self.is_oldest)?;
        let start = start.into();
        self.open = Some(OpenTable { writer, start });
        Ok(())
    }

    /// `end_after` gives the end of the table's range from its last key.
    fn end_table(&mut self, end_after: impl FnOnce(&[u8]) -> Vec<u8>) -> Result<()> {
        if let Some(OpenTable { writer, start }) = self.open.take() {
            let keys = start..end_after(writer.last_key());
            let table = Arc::new(writer.finish()?);
            self.extents.push(Extent::new(table, keys, false));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lsm::encoding::keys;
    use crate::lsm::files::folder::Folder;

    #[test]
    fn a_key_that_is_out_of_order_does_not_start_the_next_table() {
        let dir = tempfile::tempdir().unwrap();
        let folder = Arc::new(Folder::lock(dir.path()).unwrap());
        let context = Arc::new(TableContext::new(&folder, 7, 1));
        let one_entry_each = TableLimit {
            bytes: 1,
            memory: u64::MAX,
            block_bytes: 1,
        };
        let mut writer = RunWriter::new(&context, one_entry_each, false);
        writer.add(b"b", Some(&[0; 100])).unwrap();
        assert!(writer.add(b"a", None).is_err());
        assert!(writer.add(b"b", None).is_err());
        writer.add(b"c", None).unwrap();
        assert_eq!(writer.finish(&keys::everything()).unwrap().len(), 2);
    }
}
