//! A table's index and filter, held in memory.

use std::ops::Range;
use std::os::unix::fs::FileExt;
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

pub struct CachedIndex {
    /// The index, then the filter.
    bytes: MmapMut,
    index_bytes: usize,
    groups: Groups,
    /// Of the groups' first bounds.
    fences: Fences,
    charged: u64,
    context: Arc<TableContext>,
}

impl SsTable {
    /// What its summary takes in memory.
    pub fn summary_bytes(&self) -> u64 {
        let (index, filter) = (self.meta.index_bytes, self.meta.filter_bytes);
        (index + filter).next_multiple_of(4096) + index / 3
    }

    /// `None` if a page is not sound. Reads then go page by page, and find out which.
    pub fn load_summary(&self) -> Option<CachedIndex> {
        let (meta, index_bytes) = (self.meta, self.meta.index_bytes as usize);
        let mut bytes = zeroed(index_bytes + meta.filter_bytes as usize).ok()?;
        let read = self.file.file.read_exact_at(&mut bytes, meta.block_bytes);
        let sound = |place: Range<usize>, checksum| {
            let (offset, page) = (meta.block_bytes + place.start as u64, bytes.get(place)?);
            (read.is_ok() && self.context.checksum(meta.id, offset, page) == checksum)
                .then_some(page)
        };
        let mut checksums = self.directory.filter_checksums.iter();
        let is_filter_sound = (index_bytes..bytes.len())
            .step_by(FILTER_PAGE_BYTES)
            .all(|at| {
                let place = at..bytes.len().min(at + FILTER_PAGE_BYTES);
                checksums
                    .next()
                    .is_some_and(|&sum| sound(place, sum).is_some())
            });
        let mut pages = self.directory.pages.iter();
        let is_index_sound = pages.all(|page| sound(page.place.clone(), page.checksum).is_some());
        let groups =
            (is_filter_sound && is_index_sound).then(|| Groups::read(&bytes[..index_bytes], 0));
        let Some(Ok(groups)) = groups else {
            self.check_summary();
            return None;
        };
        let charged = self.summary_bytes();
        self.context.summary_bytes.fetch_add(charged, Relaxed);
        Some(CachedIndex {
            index_bytes,
            fences: Fences::new(groups.count(), |group| groups.first_bound(&bytes, group)),
            groups,
            bytes,
            charged,
            context: self.context.clone(),
        })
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

    /// The first of four steps to a key's block. Each prefetches what the next one reads.
    #[inline]
    pub fn begin(&self, key: &[u8]) -> Search {
        self.fences.begin(key)
    }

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
        groups.for_each(|group| self.groups.prefetch(&self.bytes, group));
    }

    /// The place of the block that may hold `key`.
    #[inline]
    pub fn find(&self, ties: &Ties, key: &[u8]) -> Result<Option<Range<u64>>, Malformed> {
        let index = &self.bytes[..self.index_bytes];
        let begun = ties.count_up_to(key, |group| self.groups.first_bound(index, group));
        (self.groups.seek_from(begun.saturating_sub(1), index, key)?).next(index)
    }
}

impl Drop for CachedIndex {
    fn drop(&mut self) {
        self.context.summary_bytes.fetch_sub(self.charged, Relaxed);
    }
}
