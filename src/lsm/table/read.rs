//! Reads a table's parts from its file, and checks each against its checksum.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::directory::Directory;
use super::file::CHECKSUM_BYTES;
use super::filter::{self, PAGE_BYTES as FILTER_PAGE_BYTES};
use super::sstable::{IndexPage, SsTable};
use crate::Result;
use crate::lsm::Slice;
use crate::lsm::encoding::block::{BlockReader, Malformed};
use crate::lsm::encoding::index::{self, Groups, IndexEntry};
use crate::lsm::files::damage::Loss;
use crate::lsm::files::folder::damaged;

/// No sound block is this long, as the largest values have a few megabytes.
pub const MAX_BLOCK_BYTES: u64 = 32 << 20;

/// A block as the index describes it. Its keys are above `previous_bound`, and at most `bound`.
pub(super) struct IndexedBlock {
    pub place: Range<u64>,
    /// `None` for the table's first block.
    pub previous_bound: Option<Vec<u8>>,
    pub bound: Vec<u8>,
}

impl SsTable {
    /// The filter's answer, read from the disk. `None` if the filter is damaged or there is none.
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

    /// The key and the value of the entry that this byte of the blocks belongs to.
    pub fn entry_at(&self, offset: u64) -> Result<(Vec<u8>, Option<Slice>)> {
        let place = self.parsed(self.block_at(offset))?.place;
        let mut buffer = Vec::new();
        let block = self.block(place.clone(), &mut buffer)?;

        let mut reader = BlockReader::default();
        let mut key = Vec::new();
        while self.parsed(reader.step_key(block, &mut key))?.is_some() {
            if reader.position() as u64 > offset - place.start {
                break;
            }
        }
        Ok((key, reader.value(block).map(Slice::from)))
    }

    /// The block that has this byte.
    pub(super) fn block_at(&self, offset: u64) -> Result<IndexedBlock, Malformed> {
        let pages = &self.directory.pages;
        let number = pages.partition_point(|page| page.blocks.end <= offset);
        let page = self.index_page(number).ok_or(Malformed)?;

        let mut previous_bound = pages[..number].last().map(|page| page.bound.to_vec());
        let mut start = pages[number].blocks.start;
        for IndexEntry { bound, block_len } in index::entries(&page.bytes)? {
            let end = start + block_len;
            if offset < end {
                return Ok(IndexedBlock {
                    place: start..end,
                    previous_bound,
                    bound,
                });
            }
            previous_bound = Some(bound);
            start = end;
        }
        Err(Malformed)
    }

    /// A page of the index, which is rebuilt if it is damaged. `None` past the last page.
    pub(super) fn index_page(&self, number: usize) -> Option<Arc<IndexPage>> {
        let entry = self.directory.pages.get(number)?;
        let start = self.meta.block_bytes + entry.place.start as u64;
        let end = self.meta.block_bytes + entry.place.end as u64;
        if let Some(bytes) = self.read_checked_part(start..end, entry.checksum, "index")
            && let Ok(groups) = Groups::read(&bytes, entry.blocks.start)
        {
            return Some(Arc::new(IndexPage { bytes, groups }));
        }
        Some(self.rebuilt_page(number))
    }

    /// A page of the filter. `None` if it is damaged, or past the last page.
    pub(super) fn filter_page(&self, number: usize) -> Option<Vec<u8>> {
        let &checksum = self.directory.filter_checksums.get(number)?;
        let start = self.meta.filter_offset() + (number * FILTER_PAGE_BYTES) as u64;
        let end = (start + FILTER_PAGE_BYTES as u64).min(self.meta.fingerprint_place().start);
        self.read_checked_part(start..end, checksum, "filter")
    }

    /// `None` if the table has no fingerprints, or they are damaged.
    pub(super) fn read_fingerprints(&self) -> Option<Vec<u8>> {
        let place = self.meta.fingerprint_place();
        if place.is_empty() {
            return None;
        }
        self.read_checked_part(
            place,
            self.meta.fingerprint_checksum,
            "list of fingerprints",
        )
    }

    /// `None` if the directory is damaged, or does not agree with the manifest.
    pub(super) fn read_directory(&self) -> Option<Directory> {
        let meta = self.meta;
        let bytes = self.read_checked_part(meta.directory_place(), meta.checksum, "directory")?;
        let filter_pages = (meta.filter_bytes as usize).div_ceil(FILTER_PAGE_BYTES);
        let directory = Directory::decode(&bytes, filter_pages).ok()?;
        if directory.block_bytes() != meta.block_bytes
            || directory.index_bytes() != meta.index_bytes as usize
        {
            return None;
        }
        Some(directory)
    }

    /// Reads any part but a block, and notes a flaw if it is not sound. Such a flaw loses no key.
    fn read_checked_part(&self, place: Range<u64>, checksum: u64, part: &str) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.read(place.clone(), &mut bytes);
        if read.is_ok() && self.context.checksum(self.meta.id, place.start, &bytes) == checksum {
            return Some(bytes);
        }
        self.note_flaw(place, part, read.err(), Loss::Nothing);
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

    /// The block that was `stored` at `offset`, without its checksum. `None` if it fails that.
    #[inline]
    pub(super) fn checked<'a>(&self, offset: u64, stored: &'a [u8]) -> Option<&'a [u8]> {
        let (block, &checksum) = stored.split_last_chunk::<CHECKSUM_BYTES>()?;
        if self.context.checksum(self.meta.id, offset, block) != u64::from_le_bytes(checksum) {
            return None;
        }
        Some(block)
    }

    /// Fills `buffer` with the file's bytes at `place`, unchecked.
    #[inline]
    pub(super) fn read(&self, place: Range<u64>, buffer: &mut Vec<u8>) -> io::Result<()> {
        if place.end - place.start > MAX_BLOCK_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        buffer.resize((place.end - place.start) as usize, 0);
        self.file.read_exact_at(buffer, place.start)
    }

    /// Turns a failure to parse a part of this table into an error that names the file.
    #[inline]
    pub fn parsed<T>(&self, outcome: Result<T, Malformed>) -> Result<T> {
        outcome.map_err(|_| damaged(self.path(), "a part with a good checksum is malformed"))
    }
}
