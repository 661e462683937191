//! One sorted, immutable file: checksummed blocks, then the index and the filter, which are read
//! whole at start-up. So finding a key takes one small read, and no cache but the system's.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use memmap2::MmapMut;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Slice;
use super::block::{BlockReader, Malformed};
use super::folder::{Folder, TABLE, cannot_read, damaged};
use super::index::{self, Blocks, Groups};
use super::manifest::TableMeta;
use super::merge::Cursor;
use crate::util::zeroed;
use crate::{Error, Result};

/// A scan's reads double up to this size.
const MAX_READ_AHEAD: u64 = 256 << 10;

/// What all of a store's tables share.
pub struct TableContext {
    pub folder: Folder,
    pub salt: u64,
    /// The first damage that any read has found.
    pub damage: OnceLock<Error>,
}

impl TableContext {
    /// What every table's filter is probed with.
    #[inline]
    pub fn hash(&self, key: &[u8]) -> u64 {
        xxh3_64_with_seed(key, self.salt)
    }

    /// Also covers where the bytes belong, so that a misplaced block fails it too.
    #[inline]
    pub fn checksum(&self, table: u64, offset: u64, bytes: &[u8]) -> u64 {
        xxh3_64_with_seed(bytes, self.salt ^ table.rotate_right(24) ^ offset)
    }
}

/// A file that is deleted with its last reader, unless a manifest may list it.
pub struct TableFile {
    pub path: PathBuf,
    pub listed: AtomicBool,
}

impl Drop for TableFile {
    fn drop(&mut self) {
        if !*self.listed.get_mut() {
            // If this fails, the next start deletes the file.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

pub struct SsTable {
    pub entry: TableMeta,
    tables: Arc<TableContext>,
    file: File,
    name: TableFile,
    /// The index, then the filter.
    summary: MmapMut,
    groups: Groups,
}

impl SsTable {
    pub fn open(tables: &Arc<TableContext>, entry: TableMeta) -> Result<Self> {
        let path = tables.folder.numbered(entry.id, TABLE);
        let listed = true.into();
        Self::load(tables, entry, TableFile { path, listed })
    }

    pub fn load(tables: &Arc<TableContext>, entry: TableMeta, name: TableFile) -> Result<Self> {
        let path = &name.path;
        let file = File::open(path).map_err(cannot_read(path))?;
        if file.metadata().map_err(cannot_read(path))?.len() != entry.file_bytes() {
            return Err(damaged(path, "its length is not what was written"));
        }
        let mut summary = zeroed(entry.index_bytes + entry.filter_bytes)?;
        file.read_exact_at(&mut summary, entry.block_bytes)
            .map_err(cannot_read(path))?;
        let (index, filter) = summary.split_at(entry.index_bytes);
        let sound =
            entry.checksums == [index, filter].map(|part| tables.checksum(entry.id, 0, part));
        let groups = sound.then(|| Groups::read(index).ok()).flatten();
        let groups = groups.ok_or_else(|| damaged(path, "its index fails its checksum"))?;
        Ok(Self {
            entry,
            tables: tables.clone(),
            file,
            name,
            summary,
            groups,
        })
    }

    pub fn set_listed(&self, listed: bool) {
        self.name.listed.store(listed, Ordering::Relaxed);
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        index::filter_prefetch(self.filter(), hash);
    }

    /// `Some(None)` if the key was deleted here. `buffer` is scratch space.
    pub fn get(
        &self,
        key: &[u8],
        hash: u64,
        buffer: &mut Vec<u8>,
    ) -> Result<Option<Option<Slice>>> {
        if !index::filter_passes(self.filter(), hash) {
            return Ok(None);
        }
        let mut blocks = self.parsed(self.groups.seek(self.index(), key))?;
        let Some(place) = self.parsed(blocks.next(self.index()))? else {
            return Ok(None);
        };
        self.read(place.clone(), buffer)?;
        let (block, mut reader) = (self.checked(place.start, buffer)?, BlockReader::default());
        let found = self.parsed(reader.seek(block, key, |_| {}))? == Some(true);
        Ok(found.then(|| reader.value(block).map(Slice::from)))
    }

    /// Its entries from `from` on.
    pub fn scan(self: Arc<Self>, from: &[u8]) -> Box<dyn Cursor> {
        Box::new(TableCursor {
            table: self,
            from: from.into(),
            blocks: None,
            buffer: Vec::new(),
            buffer_offset: 0,
            block: 0..0,
            reader: BlockReader::default(),
            key: Vec::new(),
        })
    }

    fn index(&self) -> &[u8] {
        &self.summary[..self.entry.index_bytes]
    }

    fn filter(&self) -> &[u8] {
        &self.summary[self.entry.index_bytes..]
    }

    fn read(&self, place: Range<u64>, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.resize((place.end - place.start) as usize, 0);
        let read = self.file.read_exact_at(buffer, place.start);
        read.map_err(|error| self.failed(cannot_read(&self.name.path)(error)))
    }

    /// A stored block without its checksum.
    fn checked<'a>(&self, offset: u64, stored: &'a [u8]) -> Result<&'a [u8]> {
        let sound = |(block, checksum): &(&[u8], &[u8; 8])| {
            self.tables.checksum(self.entry.id, offset, block) == u64::from_le_bytes(**checksum)
        };
        let split = stored.split_last_chunk().filter(sound);
        self.parsed(split.map(|(block, _)| block).ok_or(Malformed))
    }

    #[inline]
    fn parsed<T>(&self, outcome: Result<T, Malformed>) -> Result<T> {
        outcome.map_err(|_| self.failed(damaged(&self.name.path, "a block fails its checksum")))
    }

    #[cold]
    fn failed(&self, error: Error) -> Error {
        if matches!(error, Error::Damaged { .. }) && self.tables.damage.set(error.clone()).is_ok() {
            tracing::error!("{error}");
        }
        error
    }
}

struct TableCursor {
    table: Arc<SsTable>,
    /// Emptied once it is reached.
    from: Vec<u8>,
    blocks: Option<Blocks>,
    /// The file's bytes from `buffer_offset`, with the present block at `block` within them.
    buffer: Vec<u8>,
    buffer_offset: u64,
    block: Range<usize>,
    reader: BlockReader,
    key: Vec<u8>,
}

impl TableCursor {
    fn next_block(&mut self) -> Result<bool> {
        let table = &self.table;
        let blocks = match &mut self.blocks {
            Some(blocks) => blocks,
            None => self
                .blocks
                .insert(table.parsed(table.groups.seek(table.index(), &self.from))?),
        };
        let Some(place) = table.parsed(blocks.next(table.index()))? else {
            return Ok(false);
        };
        if place.end > self.buffer_offset + self.buffer.len() as u64 {
            let ahead = (2 * self.buffer.len() as u64).min(MAX_READ_AHEAD);
            let end = (place.start + ahead)
                .min(table.entry.block_bytes)
                .max(place.end);
            table.read(place.start..end, &mut self.buffer)?;
            self.buffer_offset = place.start;
        }
        let [start, end] = [place.start, place.end].map(|at| (at - self.buffer_offset) as usize);
        self.block = start..start + table.checked(place.start, &self.buffer[start..end])?.len();
        self.reader = BlockReader::default();
        Ok(true)
    }
}

impl Cursor for TableCursor {
    fn advance(&mut self) -> Result<bool> {
        loop {
            let entry = self.reader.step(&self.buffer[self.block.clone()]);
            if let Some((shared, suffix)) = self.table.parsed(entry)? {
                self.key.truncate(shared);
                self.key.extend_from_slice(suffix);
                if self.from.is_empty() || self.key >= self.from {
                    self.from.clear();
                    return Ok(true);
                }
            } else if !self.next_block()? {
                return Ok(false);
            }
        }
    }

    fn key(&self) -> &[u8] {
        &self.key
    }

    fn value(&self) -> Option<&[u8]> {
        self.reader.value(&self.buffer[self.block.clone()])
    }
}
