//! One sorted, immutable file: blocks, an index and a filter in pages, and a directory of those.
//!
//! Every part is checked against its checksum whenever it is read. With the table's `CachedIndex` in
//! memory, finding a key takes one small read; without, up to three.

mod cached;
mod cached_index;
mod cursor;
pub mod directory;
mod filter;
mod flaws;
mod writer;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(super) use self::cached_index::CachedIndex;
pub(super) use self::cursor::TableCursor;
pub(super) use self::filter::PAGE_BYTES as FILTER_PAGE_BYTES;
pub(super) use self::writer::SsTableWriter;

use self::cached::Mapping;
use self::directory::Directory;
use self::flaws::Flaw;
use super::Slice;
use crate::Result;
use crate::lsm::encoding::block::{BlockReader, Malformed};
use crate::lsm::encoding::index::{self, Groups};
use crate::lsm::encoding::keys::END;
use crate::lsm::files::folder::{Folder, TABLE, cannot_read, damaged};

/// No sound block is this long, as the largest values have a few megabytes.
const MAX_BLOCK_BYTES: u64 = 32 << 20;

/// What all of a store's tables share.
pub(super) struct TableContext {
    pub folder: Arc<Folder>,
    pub salt: u64,
    pub next_id: AtomicU64,
    /// The memory of all summaries, including those that only an old snapshot still holds.
    pub summary_bytes: AtomicU64,
    /// How many more bytes of blocks may be mapped.
    pub mappable_bytes: AtomicU64,
    /// Whether any block has failed a read.
    pub has_met_damage: AtomicBool,
}

impl TableContext {
    pub fn new(folder: &Arc<Folder>, salt: u64, next_id: u64) -> Self {
        Self {
            folder: folder.clone(),
            salt,
            next_id: next_id.into(),
            summary_bytes: 0.into(),
            mappable_bytes: 0.into(),
            has_met_damage: false.into(),
        }
    }

    /// What every table's filter is probed with.
    #[inline]
    pub fn hash(&self, key: &[u8]) -> u64 {
        xxh3_64_with_seed(key, self.salt)
    }

    /// Also covers where the bytes belong, so that a misplaced block fails it too.
    #[inline]
    pub fn checksum(&self, table: u64, offset: u64, bytes: &[u8]) -> u64 {
        xxh3_64_with_seed(bytes, self.seed(table, offset))
    }

    #[inline]
    pub fn seed(&self, table: u64, offset: u64) -> u64 {
        self.salt ^ table.rotate_right(24) ^ offset
    }
}

/// What the manifest says of a table.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct TableMeta {
    pub id: u64,
    /// The lengths of the file's four parts, in order.
    pub block_bytes: u64,
    pub index_bytes: u64,
    pub filter_bytes: u64,
    pub directory_bytes: u64,
    /// Of the directory.
    pub checksum: u64,
}

impl TableMeta {
    pub fn filter_offset(&self) -> u64 {
        self.block_bytes + self.index_bytes
    }

    pub fn file_bytes(&self) -> u64 {
        self.filter_offset() + self.filter_bytes + self.directory_bytes
    }

    fn directory_place(&self) -> Range<u64> {
        self.file_bytes() - self.directory_bytes..self.file_bytes()
    }
}

/// A file that is deleted with its last reader, unless a manifest may list it.
struct TableFile {
    path: PathBuf,
    file: File,
    listed: AtomicBool,
}

impl Drop for TableFile {
    fn drop(&mut self) {
        if !*self.listed.get_mut() {
            // If this fails, the next start deletes the file.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

struct IndexPage {
    bytes: Vec<u8>,
    groups: Groups,
}

pub(super) struct SsTable {
    pub meta: TableMeta,
    context: Arc<TableContext>,
    file: TableFile,
    directory: Directory,
    mapping: OnceLock<Option<Mapping>>,
    flaws: Mutex<Vec<Flaw>>,
    /// Damaged pages of the index, as worked out again from their blocks.
    rebuilt_pages: Mutex<HashMap<usize, Arc<IndexPage>>>,
}

impl SsTable {
    /// Reads the directory. If that is damaged, the table is still whole, but slow to search.
    pub fn open(context: &Arc<TableContext>, meta: TableMeta) -> Result<Self> {
        let mut table = Self::with_directory(context, meta, None)?;
        if let Some(directory) = table.read_directory() {
            table.directory = directory;
        }
        Ok(table)
    }

    /// Without a directory, all blocks count as covered by one damaged page.
    pub fn with_directory(
        context: &Arc<TableContext>,
        meta: TableMeta,
        directory: Option<Directory>,
    ) -> Result<Self> {
        let path = context.folder.numbered(meta.id, TABLE);
        let file = TableFile {
            file: File::open(&path).map_err(cannot_read(&path))?,
            path,
            listed: true.into(),
        };
        let directory = directory.unwrap_or_else(|| {
            let mut directory = Directory::default();
            directory.push(END, meta.block_bytes, 0, 0);
            directory
        });
        Ok(Self::new(context, meta, file, directory))
    }

    fn new(
        context: &Arc<TableContext>,
        meta: TableMeta,
        file: TableFile,
        directory: Directory,
    ) -> Self {
        Self {
            meta,
            context: context.clone(),
            file,
            directory,
            mapping: OnceLock::new(),
            flaws: Mutex::default(),
            rebuilt_pages: Mutex::default(),
        }
    }

    /// Whether a block of any of the store's tables has failed a read.
    pub fn has_store_met_damage(&self) -> bool {
        self.context.has_met_damage.load(Ordering::Relaxed)
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn check_length(&self) -> Result<()> {
        let about = self.file.file.metadata();
        if about.map_err(cannot_read(self.path()))?.len() != self.meta.file_bytes() {
            return Err(damaged(self.path(), "its length is not what was written"));
        }
        Ok(())
    }

    pub fn is_listed(&self) -> bool {
        self.file.listed.load(Ordering::Relaxed)
    }

    pub fn set_listed(&self, listed: bool) {
        self.file.listed.store(listed, Ordering::Relaxed);
    }

    /// The filter's answer, read from the disk, unless the filter is damaged or there is none.
    pub fn may_hold(&self, hash: u64) -> Option<bool> {
        let at = filter::word_at(self.meta.filter_bytes as usize, hash);
        let page = self.filter_page(at / FILTER_PAGE_BYTES)?;
        Some(filter::passes(&page[at % FILTER_PAGE_BYTES..], hash))
    }

    /// The place of the block that may hold `key`, by the index on the disk.
    pub fn find(&self, key: &[u8]) -> Result<Option<Range<u64>>> {
        match self.page(self.directory.page_of(key)) {
            Some(page) => self.parsed(page.groups.find(&page.bytes, key)),
            None => Ok(None),
        }
    }

    /// The entry that this byte of the blocks belongs to.
    pub fn entry_at(&self, offset: u64) -> Result<(Vec<u8>, Option<Slice>)> {
        let (place, _) = self.parsed(self.block_at(offset))?;
        let (mut buffer, mut key) = (Vec::new(), Vec::new());
        let (block, mut reader) = (
            self.block(place.clone(), &mut buffer)?,
            BlockReader::default(),
        );
        while self.parsed(reader.step_key(block, &mut key))?.is_some()
            && (reader.position() as u64) <= offset - place.start
        {}
        Ok((key, reader.value(block).map(Slice::from)))
    }

    /// The place of the block that has this byte, with its bound and the one before, if any.
    fn block_at(&self, offset: u64) -> Result<(Range<u64>, Bounds), Malformed> {
        let pages = &self.directory.pages;
        let number = pages.partition_point(|page| page.blocks.end <= offset);
        let page = self.page(number).ok_or(Malformed)?;
        let mut before = number.checked_sub(1).map(|last| pages[last].bound.to_vec());
        let mut start = pages[number].blocks.start;
        for (bound, len) in index::bounds(&page.bytes)? {
            if offset < start + len {
                return Ok((start..start + len, (before, bound)));
            }
            (before, start) = (Some(bound), start + len);
        }
        Err(Malformed)
    }

    /// A page of the index, unless there are fewer.
    fn page(&self, number: usize) -> Option<Arc<IndexPage>> {
        let entry = self.directory.pages.get(number)?;
        let [start, end] = [entry.place.start, entry.place.end].map(|at| at as u64);
        let place = self.meta.block_bytes + start..self.meta.block_bytes + end;
        let read = self.checked_part(place, entry.checksum, "index");
        let page = read.and_then(|bytes| {
            let groups = Groups::read(&bytes, entry.blocks.start).ok()?;
            Some(Arc::new(IndexPage { bytes, groups }))
        });
        Some(page.unwrap_or_else(|| self.rebuilt_page(number)))
    }

    fn filter_page(&self, number: usize) -> Option<Vec<u8>> {
        let &checksum = self.directory.filter_checksums.get(number)?;
        let start = self.meta.filter_offset() + (number * FILTER_PAGE_BYTES) as u64;
        let end = (start + FILTER_PAGE_BYTES as u64).min(self.meta.directory_place().start);
        self.checked_part(start..end, checksum, "filter")
    }

    fn read_directory(&self) -> Option<Directory> {
        let meta = self.meta;
        let bytes = self.checked_part(meta.directory_place(), meta.checksum, "directory")?;
        let filter_pages = (meta.filter_bytes as usize).div_ceil(FILTER_PAGE_BYTES);
        let directory = Directory::decode(&bytes, filter_pages).ok();
        directory.filter(|read| read.lengths() == (meta.block_bytes, meta.index_bytes as usize))
    }

    /// Reads a part that the blocks can stand in for, and notes a flaw if it is not sound.
    fn checked_part(&self, place: Range<u64>, checksum: u64, part: &str) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.read(place.clone(), &mut bytes);
        if read.is_ok() && self.context.checksum(self.meta.id, place.start, &bytes) == checksum {
            return Some(bytes);
        }
        self.note_flaw(place, part, read.err(), None);
        None
    }

    /// Reads a block into `buffer`, and returns it without its checksum.
    #[inline]
    pub fn block<'a>(&self, place: Range<u64>, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        if let Err(error) = self.read(place.clone(), buffer) {
            return Err(self.damaged_block(place, Some(error)));
        }
        self.checked(place.start, buffer)
            .ok_or_else(|| self.damaged_block(place, None))
    }

    #[inline]
    fn checked<'a>(&self, offset: u64, stored: &'a [u8]) -> Option<&'a [u8]> {
        let (block, &checksum) = stored.split_last_chunk()?;
        let is_sound = self
            .context
            .checksum(self.meta.id, offset, block)
            .to_le_bytes()
            == checksum;
        is_sound.then_some(block)
    }

    #[inline]
    fn read(&self, place: Range<u64>, buffer: &mut Vec<u8>) -> io::Result<()> {
        if place.end - place.start > MAX_BLOCK_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        buffer.resize((place.end - place.start) as usize, 0);
        self.file.file.read_exact_at(buffer, place.start)
    }

    #[inline]
    pub fn parsed<T>(&self, outcome: Result<T, Malformed>) -> Result<T> {
        outcome.map_err(|_| damaged(self.path(), "a part with a good checksum is malformed"))
    }
}

/// A block holds keys above the first of these, and up to the second.
type Bounds = (Option<Vec<u8>>, Vec<u8>);
