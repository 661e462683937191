//! A table's index and filter, held in memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapMut;

use super::context::TableContext;
use super::filter::{self, PAGE_BYTES as FILTER_PAGE_BYTES};
use super::sstable::SsTable;
use crate::lsm::encoding::block::Malformed;
use crate::lsm::encoding::fences::{Fences, Search, Ties};
use crate::lsm::encoding::index::Groups;
use crate::util::{prefetch, zeroed};

/// Memory is mapped in pages of this size.
const MEMORY_PAGE_BYTES: u64 = 4096;

pub struct CachedIndex {
    /// The index, then the filter.
    bytes: MmapMut,
    index_bytes: usize,
    groups: Groups,
    /// The fences are the groups' first bounds.
    fences: Fences,
    /// What this adds to the context's count of the memory in cached indexes.
    charged: u64,
    context: Arc<TableContext>,
}

impl SsTable {
    /// The memory that the table's `CachedIndex` takes.
    pub fn cached_index_bytes(&self) -> u64 {
        let stored = self.meta.index_bytes + self.meta.filter_bytes;
        let groups_and_fences = self.meta.index_bytes / 3;
        stored.next_multiple_of(MEMORY_PAGE_BYTES) + groups_and_fences
    }

    /// Reads the index and the filter into memory. `None` if that fails or a page is not sound, and
    /// lookups then read them from the disk, page by page.
    pub fn load_cached_index(&self) -> Option<CachedIndex> {
        let index_bytes = self.meta.index_bytes as usize;
        let mut bytes = zeroed(index_bytes + self.meta.filter_bytes as usize).ok()?;
        let Some(groups) = self.read_index_and_filter(&mut bytes) else {
            // Find out which pages are damaged, and note them.
            self.check_index_and_filter();
            return None;
        };

        let charged = self.cached_index_bytes();
        self.context.cached_index_bytes.fetch_add(charged, Relaxed);
        Some(CachedIndex {
            index_bytes,
            fences: Fences::new(groups.count(), |group| groups.first_bound(&bytes, group)),
            groups,
            bytes,
            charged,
            context: self.context.clone(),
        })
    }

    /// Fills `bytes`, and returns the index's groups if every page is sound.
    fn read_index_and_filter(&self, bytes: &mut [u8]) -> Option<Groups> {
        let start = self.meta.block_bytes;
        self.file.read_exact_at(bytes, start).ok()?;
        let checksum_of = |place: Range<usize>| {
            let offset = start + place.start as u64;
            Some(
                self.context
                    .checksum(self.meta.id, offset, bytes.get(place)?),
            )
        };

        let index_bytes = self.meta.index_bytes as usize;
        for (number, at) in (index_bytes..bytes.len())
            .step_by(FILTER_PAGE_BYTES)
            .enumerate()
        {
            let &expected = self.directory.filter_checksums.get(number)?;
            let end = bytes.len().min(at + FILTER_PAGE_BYTES);
            if checksum_of(at..end) != Some(expected) {
                return None;
            }
        }
        for page in &self.directory.pages {
            if checksum_of(page.place.clone()) != Some(page.checksum) {
                return None;
            }
        }
        Groups::read(&bytes[..index_bytes], 0).ok()
    }
}

impl CachedIndex {
    #[inline]
    pub fn may_hold(&self, hash: u64) -> bool {
        let words = &self.bytes[self.index_bytes..];
        filter::passes(&words[filter::word_at(words.len(), hash)..], hash)
    }

    #[inline]
    pub fn prefetch_filter(&self, hash: u64) {
        let words = &self.bytes[self.index_bytes..];
        prefetch(words, filter::word_at(words.len(), hash));
    }

    /// The first of four steps to a key's block, before `narrow`, `prefetch_groups` and `find`.
    /// Each step prefetches what the next one reads.
    #[inline]
    pub fn begin(&self, key: &[u8]) -> Search {
        self.fences.begin(key)
    }

    /// Narrows the search to a few groups: those that are tied with the key, and the one before.
    #[inline]
    pub fn narrow(&self, search: Search, key: &[u8]) -> Ties {
        let ties = self.fences.ties(search, key);
        self.groups
            .prefetch_start(ties.range().start.saturating_sub(1));
        ties
    }

    #[inline]
    pub fn prefetch_groups(&self, ties: &Ties) {
        let groups = ties.range().start.saturating_sub(1)..ties.range().end;
        for group in groups {
            self.groups.prefetch(&self.bytes, group);
        }
    }

    /// The place of the block that may hold `key`.
    #[inline]
    pub fn find(&self, ties: &Ties, key: &[u8]) -> Result<Option<Range<u64>>, Malformed> {
        let index = &self.bytes[..self.index_bytes];
        let begun = ties.count_up_to(key, |group| self.groups.first_bound(index, group));
        let mut blocks = self.groups.seek_from(begun.saturating_sub(1), index, key)?;
        blocks.next(index)
    }
}

impl Drop for CachedIndex {
    fn drop(&mut self) {
        let in_use = self
            .context
            .cached_index_bytes
            .fetch_sub(self.charged, Relaxed);
        debug_assert!(
            in_use >= self.charged,
            "a cached index is counted until it is dropped"
        );
    }
}
