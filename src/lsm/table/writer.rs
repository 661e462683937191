//! Writes a table from entries in ascending order of key.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::context::TableContext;
use super::directory::{Directory, is_page_full};
use super::file::{TableFile, TableMeta};
use super::filter::{self, PAGE_BYTES as FILTER_PAGE_BYTES};
use super::sstable::SsTable;
use crate::Result;
use crate::lsm::encoding::block::BlockWriter;
use crate::lsm::encoding::index::IndexWriter;
use crate::lsm::encoding::keys::separator;
use crate::lsm::files::folder::{TABLE, cannot};
use crate::lsm::files::sync_pacer::SyncPacer;

/// A block goes on until it is this many times as long as its bound, so that the index stays small
/// where long keys differ only at their end.
const BOUND_SHARE: usize = 8;

/// The most keys that one damaged block can cost.
const BLOCK_ENTRIES: usize = 256;

const WRITE_BYTES: usize = 256 << 10;

pub struct SsTableWriter {
    context: Arc<TableContext>,
    file: TableFile,
    meta: TableMeta,
    unwritten: Vec<u8>,
    pacer: SyncPacer,
    block: BlockWriter,
    block_entries: usize,
    /// A block may end once it is this long.
    full_block_bytes: usize,
    /// Of all keys, if the table gets a filter.
    hashes: Option<Vec<u64>>,
    page: IndexWriter,
    /// The pages before that one.
    index: Vec<u8>,
    directory: Directory,
}

impl SsTableWriter {
    pub fn create(
        context: &Arc<TableContext>,
        block_bytes: usize,
        with_filter: bool,
    ) -> Result<Self> {
        let id = context.next_id.fetch_add(1, Relaxed);
        let path = context.folder.numbered(id, TABLE);
        Ok(Self {
            context: context.clone(),
            file: TableFile {
                file: File::create_new(&path).map_err(cannot("create", &path))?,
                path,
                listed: false.into(),
            },
            meta: TableMeta {
                id,
                ..TableMeta::default()
            },
            unwritten: Vec::new(),
            pacer: SyncPacer::default(),
            block: BlockWriter::default(),
            block_entries: 0,
            full_block_bytes: block_bytes,
            hashes: with_filter.then(Vec::new),
            page: IndexWriter::default(),
            index: Vec::new(),
            directory: Directory::default(),
        })
    }

    pub fn block_bytes(&self) -> u64 {
        self.meta.block_bytes + self.block.bytes.len() as u64
    }

    /// What it holds in memory until it finishes.
    pub fn memory_bytes(&self) -> u64 {
        (self.index.len() + self.hashes.as_ref().map_or(0, |all| 8 * all.len())) as u64
    }

    pub fn last_key(&self) -> &[u8] {
        &self.block.last_key
    }

    #[inline]
    pub fn ends_block_before(&self, key: &[u8]) -> bool {
        let len = self.block.bytes.len();
        len >= self.full_block_bytes && len >= BOUND_SHARE * separator(self.last_key(), key).len()
            || self.block_entries >= BLOCK_ENTRIES
    }

    #[inline]
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        if self.ends_block_before(key) {
            let ended = self.end_block(Some(key));
            ended.map_err(cannot("write", &self.file.path))?;
        }
        self.block.add(key, value);
        self.block_entries += 1;
        if let Some(hashes) = &mut self.hashes {
            hashes.push(self.context.hash(key));
        }
        Ok(())
    }

    /// Syncs the file, which must have an entry.
    pub fn finish(mut self) -> Result<SsTable> {
        let written = self.write_rest();
        written.map_err(cannot("write", &self.file.path))?;
        Ok(SsTable::new(
            &self.context,
            self.meta,
            self.file,
            self.directory,
        ))
    }

    #[inline(never)]
    fn end_block(&mut self, next_key: Option<&[u8]>) -> io::Result<()> {
        let (block, last_key) = (&self.block.bytes, &self.block.last_key);
        let checksum = (self.context).checksum(self.meta.id, self.meta.block_bytes, block);
        self.unwritten.extend_from_slice(block);
        self.unwritten.extend(checksum.to_le_bytes());
        let start = self.meta.block_bytes;
        self.meta.block_bytes += block.len() as u64 + 8;

        // The separator lies between the two keys, unless it is all of the next one.
        let between = next_key.map(|next| separator(last_key, next));
        let bound = between.filter(|_| between != next_key).unwrap_or(last_key);
        self.page.add(bound, start..self.meta.block_bytes);
        if next_key.is_none() || is_page_full(self.page.stored_len(), bound) {
            let page = std::mem::take(&mut self.page).finish();
            let block_bytes = self.meta.block_bytes - self.directory.lengths().0;
            // A checksum covers the page's offset, which only the last block settles.
            self.directory.push(bound, block_bytes, page.len(), 0);
            self.index.extend(page);
        }
        self.block.clear();
        self.block_entries = 0;

        if self.unwritten.len() >= WRITE_BYTES {
            self.pacer.write(&self.file.file, &self.unwritten)?;
            self.unwritten.clear();
        }
        Ok(())
    }

    fn write_rest(&mut self) -> io::Result<()> {
        self.end_block(None)?;
        let filter = filter::build(&self.hashes.take().unwrap_or_default());
        let (id, meta) = (self.meta.id, &mut self.meta);
        (meta.index_bytes, meta.filter_bytes) = (self.index.len() as u64, filter.len() as u64);
        let checksum = |offset, bytes: &[u8]| self.context.checksum(id, offset, bytes);
        for page in &mut self.directory.pages {
            let offset = meta.block_bytes + page.place.start as u64;
            page.checksum = checksum(offset, &self.index[page.place.clone()]);
        }
        let offsets = (meta.filter_offset()..).step_by(FILTER_PAGE_BYTES);
        let pages = offsets.zip(filter.chunks(FILTER_PAGE_BYTES));
        self.directory.filter_checksums = pages.map(|(at, page)| checksum(at, page)).collect();
        let directory = self.directory.encode();
        meta.checksum = checksum(meta.file_bytes(), &directory);
        meta.directory_bytes = directory.len() as u64;
        let parts = [&self.unwritten[..], &self.index, &filter, &directory];
        self.file.file.write_all(&parts.concat())?;
        self.file.file.sync_all()
    }
}
