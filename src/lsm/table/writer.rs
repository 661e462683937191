//! Writes a table from entries in ascending order of key.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::context::TableContext;
use super::directory::{Directory, is_page_full};
use super::file::{CHECKSUM_BYTES, TableFile, TableMeta};
use super::filter::{self, PAGE_BYTES as FILTER_PAGE_BYTES};
use super::fingerprints;
use super::sstable::SsTable;
use crate::lsm::encoding::block::BlockWriter;
use crate::lsm::encoding::index::IndexWriter;
use crate::lsm::encoding::keys::{EDGE_BYTES, past_prefix, separator};
use crate::lsm::files::folder::{TABLE, cannot};
use crate::lsm::files::sync_pacer::SyncPacer;
use crate::{Error, Result};

/// A block goes on until it is this many times as long as its bound, so that the index stays small
/// where long keys differ only at their end.
const BOUND_SHARE: usize = 8;

/// The most keys that one damaged block can cost.
const BLOCK_ENTRIES: usize = 256;

/// Finished blocks are written to the file once they add up to this.
const WRITE_BYTES: usize = 256 << 10;

pub struct SsTableWriter {
    context: Arc<TableContext>,
    file: TableFile,
    handle: File,
    meta: TableMeta,
    /// Finished blocks that are not in the file yet.
    unwritten: Vec<u8>,
    pacer: SyncPacer,
    block: BlockWriter,
    block_entries: usize,
    /// A block may end once it is this long.
    full_block_bytes: usize,
    /// The hashes of all keys, if the table gets a filter and fingerprints.
    hashes: Option<Vec<u64>>,
    fingerprints: Vec<u8>,
    /// The page of the index that is being filled.
    page: IndexWriter,
    /// The finished pages of the index.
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
        let handle = File::create_new(&path).map_err(cannot("create", &path))?;
        Ok(Self {
            context: context.clone(),
            file: TableFile::new(path, false),
            handle,
            meta: TableMeta {
                id,
                ..TableMeta::default()
            },
            unwritten: Vec::new(),
            pacer: SyncPacer::default(),
            block: BlockWriter::default(),
            block_entries: 0,
            full_block_bytes: block_bytes,
            hashes: if with_filter { Some(Vec::new()) } else { None },
            fingerprints: Vec::new(),
            page: IndexWriter::default(),
            index: Vec::new(),
            directory: Directory::default(),
        })
    }

    /// The length of the blocks so far, including the unfinished one.
    pub fn block_bytes(&self) -> u64 {
        self.meta.block_bytes + self.block.bytes.len() as u64
    }

    /// The size of what the writer must keep in memory until it finishes.
    pub fn memory_bytes(&self) -> u64 {
        let hashes = self.hashes.as_ref().map_or(0, Vec::len);
        (self.index.len() + self.fingerprints.len() + hashes * size_of::<u64>()) as u64
    }

    pub fn last_key(&self) -> &[u8] {
        &self.block.last_key
    }

    /// Whether `key` would start a new block.
    #[inline]
    pub fn ends_block_before(&self, key: &[u8]) -> bool {
        let len = self.block.bytes.len();
        let is_long_enough = len >= self.full_block_bytes
            && len >= BOUND_SHARE * separator(self.last_key(), key).len();
        is_long_enough || self.block_entries >= BLOCK_ENTRIES
    }

    /// Adds an entry, whose key must not be empty and must be above the last one.
    ///
    /// Any other key is an error and not a panic, because merges, repairs and upgrades pass on
    /// what they read from files.
    #[inline]
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        let Some(shared) = self.block.shared_if_ascending(key) else {
            return Err(self.out_of_order());
        };
        if self.ends_block_before(key) {
            let ended = self.end_block(Some(key));
            ended.map_err(cannot("write", &self.file.path))?;
        }
        self.block.add_sharing(shared, key, value);
        self.block_entries += 1;
        if let Some(hashes) = &mut self.hashes {
            hashes.push(self.context.hash(key));
        }
        Ok(())
    }

    #[cold]
    fn out_of_order(&self) -> Error {
        Error::Unavailable(format!(
            "cannot write {}: a key for it is empty or out of order; check the folder's disk",
            self.file.path.display()
        ))
    }

    /// Writes the rest of the table, and syncs the file.
    ///
    /// # Panics
    /// If no entry was added.
    pub fn finish(mut self) -> Result<SsTable> {
        assert!(self.block_entries > 0, "a table has an entry");
        let written = self.write_rest();
        written.map_err(cannot("write", &self.file.path))?;
        self.file.keep_open(self.handle);
        Ok(SsTable::new(
            &self.context,
            self.meta,
            self.file,
            self.directory,
        ))
    }

    /// `next_key` is `None` for the table's last block.
    #[inline(never)]
    fn end_block(&mut self, next_key: Option<&[u8]>) -> io::Result<()> {
        let block = &self.block.bytes;
        let start = self.meta.block_bytes;
        let checksum = self.context.checksum(self.meta.id, start, block);
        self.unwritten.extend_from_slice(block);
        self.unwritten.extend(checksum.to_le_bytes());
        // Entries come from commits or from blocks that were read, and both have lower limits.
        let len =
            u32::try_from(block.len() + CHECKSUM_BYTES).expect("a block's length fits the index");
        self.meta.block_bytes += u64::from(len);
        self.meta.longest_block = self.meta.longest_block.max(len.into());
        if let Some(hashes) = &self.hashes {
            let of_block = &hashes[hashes.len() - self.block_entries..];
            fingerprints::push_block(&mut self.fingerprints, len, of_block);
        }

        self.index_block(start, next_key);
        self.block.clear();
        self.block_entries = 0;

        if self.unwritten.len() >= WRITE_BYTES {
            self.pacer.write(&self.handle, &self.unwritten)?;
            self.unwritten.clear();
        }
        Ok(())
    }

    /// Enters the block that has just ended into the index, and ends the page if it is full.
    fn index_block(&mut self, start: u64, next_key: Option<&[u8]>) {
        let last_key = &self.block.last_key[..];
        let bound = &*bound_between(last_key, next_key);
        // So the bounds strictly ascend, as the keys do.
        assert!(
            last_key <= bound && next_key.is_none_or(|next| bound < next),
            "a block's bound is at least its last key, and below the next block's first"
        );
        self.page.add(bound, start..self.meta.block_bytes);

        if next_key.is_none() || is_page_full(self.page.stored_len(), bound) {
            let page = std::mem::take(&mut self.page).finish();
            let block_bytes = self.meta.block_bytes - self.directory.block_bytes();
            // The checksum covers the page's offset, which is unknown until the last block ends.
            self.directory.push(bound, block_bytes, page.len(), 0);
            self.index.extend(page);
        }
    }

    /// Writes the last blocks and the other four parts, and completes `meta`.
    fn write_rest(&mut self) -> io::Result<()> {
        self.end_block(None)?;
        let filter = filter::build(&self.hashes.take().unwrap_or_default());
        self.meta.index_bytes = self.index.len() as u64;
        self.meta.filter_bytes = filter.len() as u64;

        let id = self.meta.id;
        for page in &mut self.directory.pages {
            let offset = self.meta.block_bytes + page.place.start as u64;
            page.checksum = self
                .context
                .checksum(id, offset, &self.index[page.place.clone()]);
        }
        let offsets = (self.meta.filter_offset()..).step_by(FILTER_PAGE_BYTES);
        self.directory.filter_checksums = offsets
            .zip(filter.chunks(FILTER_PAGE_BYTES))
            .map(|(offset, page)| self.context.checksum(id, offset, page))
            .collect();

        self.meta.fingerprint_bytes = self.fingerprints.len() as u64;
        let place = self.meta.fingerprint_place();
        self.meta.fingerprint_checksum = self.context.checksum(id, place.start, &self.fingerprints);

        let directory = self.directory.encode();
        let directory_offset = place.end;
        self.meta.checksum = self.context.checksum(id, directory_offset, &directory);
        self.meta.directory_bytes = directory.len() as u64;

        let parts = [
            &self.unwritten[..],
            &self.index,
            &filter,
            &self.fingerprints,
            &directory,
        ];
        self.handle.write_all(&parts.concat())?;
        self.handle.sync_all()
    }
}

/// A short bound for the block that ends with `last_key`.
fn bound_between<'a>(last_key: &'a [u8], next_key: Option<&'a [u8]>) -> Cow<'a, [u8]> {
    let Some(next_key) = next_key else {
        // The index and the directory both have this bound, and a small table has few keys.
        return match last_key.get(..EDGE_BYTES) {
            Some(start) => past_prefix(start).into(),
            None => last_key.into(),
        };
    };
    // The separator lies between the two keys, unless it is all of the next one.
    let between = separator(last_key, next_key);
    if between == next_key {
        last_key.into()
    } else {
        between.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lsm::files::folder::Folder;

    #[test]
    fn a_key_that_is_empty_or_out_of_order_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let folder = Arc::new(Folder::lock(dir.path()).unwrap());
        let context = Arc::new(TableContext::new(&folder, 7, 1));
        // With the smaller blocks, a refused key would be the first of its block.
        for block_bytes in [1, 1000] {
            let mut writer = SsTableWriter::create(&context, block_bytes, true).unwrap();
            assert!(writer.add(b"", None).is_err());
            writer.add(b"bb", Some(&[0; 100])).unwrap();
            for key in ["", "a", "b", "ba", "bb"] {
                assert!(writer.add(key.as_bytes(), None).is_err(), "{key}");
            }
            for key in ["bb\0", "bc", "c"] {
                writer.add(key.as_bytes(), None).unwrap();
            }
            writer.finish().unwrap();
        }
    }
}
