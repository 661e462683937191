//! Reads a table's parts from its file, and checks each against its checksum.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::directory::Directory;
use super::filter::{self, PAGE_BYTES as FILTER_PAGE_BYTES};
use super::sstable::{IndexPage, SsTable};
use crate::Result;
use crate::lsm::Slice;
use crate::lsm::encoding::block::{BlockReader, Malformed};
use crate::lsm::encoding::index::{self, Groups};
use crate::lsm::files::folder::damaged;

/// No sound block is this long, as the largest values have a few megabytes.
pub const MAX_BLOCK_BYTES: u64 = 32 << 20;

impl SsTable {
    /// The filter's answer, read from the disk, unless the filter is damaged or there is none.
    pub fn may_hold(&self, hash: u64) -> Option<bool> {
        let at = filter::word_at(self.meta.filter_bytes as usize, hash);
        let page = self.filter_page(at / FILTER_PAGE_BYTES)?;
        Some(filter::passes(&page[at % FILTER_PAGE_BYTES..], hash))
    }

    /// The place of the block that may hold `key`, by the index on the disk.
    pub fn find(&self, key: &[u8]) -> Result<Option<Range<u64>>> {
        match self.index_page(self.directory.page_of(key)) {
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
    pub(super) fn block_at(&self, offset: u64) -> Result<(Range<u64>, Bounds), Malformed> {
        let pages = &self.directory.pages;
        let number = pages.partition_point(|page| page.blocks.end <= offset);
        let page = self.index_page(number).ok_or(Malformed)?;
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
    pub(super) fn index_page(&self, number: usize) -> Option<Arc<IndexPage>> {
        let entry = self.directory.pages.get(number)?;
        let [start, end] = [entry.place.start, entry.place.end].map(|at| at as u64);
        let place = self.meta.block_bytes + start..self.meta.block_bytes + end;
        let read = self.read_checked_part(place, entry.checksum, "index");
        let page = read.and_then(|bytes| {
            let groups = Groups::read(&bytes, entry.blocks.start).ok()?;
            Some(Arc::new(IndexPage { bytes, groups }))
        });
        Some(page.unwrap_or_else(|| self.rebuilt_page(number)))
    }

    pub(super) fn filter_page(&self, number: usize) -> Option<Vec<u8>> {
        let &checksum = self.directory.filter_checksums.get(number)?;
        let start = self.meta.filter_offset() + (number * FILTER_PAGE_BYTES) as u64;
        let end = (start + FILTER_PAGE_BYTES as u64).min(self.meta.directory_place().start);
        self.read_checked_part(start..end, checksum, "filter")
    }

    pub(super) fn read_directory(&self) -> Option<Directory> {
        let meta = self.meta;
        let bytes = self.read_checked_part(meta.directory_place(), meta.checksum, "directory")?;
        let filter_pages = (meta.filter_bytes as usize).div_ceil(FILTER_PAGE_BYTES);
        let directory = Directory::decode(&bytes, filter_pages).ok();
        directory.filter(|read| read.lengths() == (meta.block_bytes, meta.index_bytes as usize))
    }

    /// Reads a part that the blocks can stand in for, and notes a flaw if it is not sound.
    fn read_checked_part(&self, place: Range<u64>, checksum: u64, part: &str) -> Option<Vec<u8>> {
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
    pub(super) fn checked<'a>(&self, offset: u64, stored: &'a [u8]) -> Option<&'a [u8]> {
        let (block, &checksum) = stored.split_last_chunk()?;
        let is_sound = self
            .context
            .checksum(self.meta.id, offset, block)
            .to_le_bytes()
            == checksum;
        is_sound.then_some(block)
    }

    #[inline]
    pub(super) fn read(&self, place: Range<u64>, buffer: &mut Vec<u8>) -> io::Result<()> {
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
