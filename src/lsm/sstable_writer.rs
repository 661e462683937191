//! Writes a table from entries in ascending order of key.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use memmap2::MmapMut;

use super::block::{BlockWriter, shared_len};
use super::folder::{TABLE, cannot};
use super::index::{self, IndexWriter};
use super::manifest::TableMeta;
use super::sstable::{SsTable, TableContext, TableFile};
use crate::Result;
use crate::util::zeroed;

/// A lookup reads and walks one block. Halving this would double the index in memory.
const BLOCK_BYTES: usize = 1536;

/// A table is synced in steps, so that a commit's sync never queues behind gigabytes of it.
const SYNC_BYTES: u64 = 8 << 20;

pub struct SsTableWriter {
    tables: Arc<TableContext>,
    file: BufWriter<File>,
    name: TableFile,
    entry: TableMeta,
    synced_bytes: u64,
    reserve: u64,
    block: BlockWriter,
    /// Of the keys in `block`.
    hashes: Vec<u64>,
    index: IndexWriter,
    filter: MmapMut,
}

impl SsTableWriter {
    /// The filter is sized for `filter_keys`; with zero there is none. Writing fails rather than
    /// take the disk's free space below `reserve`.
    pub fn create(
        tables: &Arc<TableContext>,
        id: u64,
        filter_keys: u64,
        reserve: u64,
    ) -> Result<Self> {
        let path = tables.folder.numbered(id, TABLE);
        let file = File::create_new(&path).map_err(cannot("create", &path))?;
        let name = TableFile {
            path,
            listed: false.into(),
        };
        let filter_bytes = index::filter_bytes(filter_keys);
        Ok(Self {
            tables: tables.clone(),
            file: BufWriter::with_capacity(256 << 10, file),
            name,
            entry: TableMeta {
                id,
                filter_bytes,
                ..TableMeta::default()
            },
            synced_bytes: 0,
            reserve,
            block: BlockWriter::default(),
            hashes: Vec::new(),
            index: IndexWriter::default(),
            filter: zeroed(filter_bytes)?,
        })
    }

    #[inline]
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        if self.block.bytes.len() >= BLOCK_BYTES {
            self.end_block(key)
                .map_err(cannot("write", &self.name.path))?;
        }
        self.block.add(key, value);
        if !self.filter.is_empty() {
            self.hashes.push(self.tables.hash(key));
        }
        self.entry.entries += 1;
        self.entry.deletions += u64::from(value.is_none());
        Ok(())
    }

    /// Syncs the file. `None` if nothing was added.
    pub fn finish(mut self) -> Result<Option<SsTable>> {
        if self.entry.entries == 0 {
            return Ok(None);
        }
        self.write_summary()
            .map_err(cannot("write", &self.name.path))?;
        drop(self.filter);
        SsTable::load(&self.tables, self.entry, self.name).map(Some)
    }

    /// `next_key` is empty after the last block.
    fn end_block(&mut self, next_key: &[u8]) -> io::Result<()> {
        let (block, last_key) = (&self.block.bytes, &self.block.last_key);
        let (id, offset) = (self.entry.id, self.entry.block_bytes);
        let checksum = self.tables.checksum(id, offset, block);
        self.file.write_all(block)?;
        self.file.write_all(&checksum.to_le_bytes())?;
        // The next key up to its first difference lies between the two, unless that is all of it.
        let short = shared_len(last_key, next_key) + 1;
        let bound = if short < next_key.len() {
            &next_key[..short]
        } else {
            last_key
        };
        self.index.add(bound, block.len() + 8);
        self.entry.block_bytes += block.len() as u64 + 8;
        index::filter_insert(&mut self.filter, &self.hashes);
        self.hashes.clear();
        self.block.clear();
        if self.entry.block_bytes - self.synced_bytes >= SYNC_BYTES {
            self.synced_bytes = self.entry.block_bytes;
            self.file.get_ref().sync_data()?;
            let free = self.tables.folder.free_bytes();
            if free.is_some_and(|free| free < self.reserve) {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        Ok(())
    }

    fn write_summary(&mut self) -> io::Result<()> {
        self.end_block(&[])?;
        let index = std::mem::take(&mut self.index).finish();
        let parts = [&index[..], &self.filter];
        self.entry.index_bytes = index.len();
        self.entry.checksums = parts.map(|part| self.tables.checksum(self.entry.id, 0, part));
        parts
            .iter()
            .try_for_each(|part| self.file.write_all(part))?;
        self.file.flush()?;
        self.file.get_ref().sync_all()
    }
}
