//! A table's index and filter, held in memory.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapMut;

use super::directory::Directory;
use super::{FILTER_PAGE_BYTES, SsTable, TableContext, filter};
use crate::lsm::block::Malformed;
use crate::lsm::index::Groups;
use crate::util::zeroed;

pub struct Summary {
    /// The index, then the filter.
    bytes: MmapMut,
    index_bytes: usize,
    /// For each page of the index.
    groups: Vec<Groups>,
    charged: u64,
    context: Arc<TableContext>,
}

impl SsTable {
    /// What its summary takes in memory.
    pub fn summary_bytes(&self) -> u64 {
        let (index, filter) = (self.meta.index_bytes, self.meta.filter_bytes);
        (index + filter).next_multiple_of(4096) + index / 8
    }

    /// `None` if a page is not sound. Reads then go page by page, and find out which.
    pub fn load_summary(&self) -> Option<Summary> {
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
        let groups = self.directory.pages.iter().map(|page| {
            Groups::read(sound(page.place.clone(), page.checksum)?, page.blocks.start).ok()
        });
        let Some(groups) = groups.collect::<Option<_>>().filter(|_| is_filter_sound) else {
            self.check_summary();
            return None;
        };
        let charged = self.summary_bytes();
        self.context.summary_bytes.fetch_add(charged, Relaxed);
        Some(Summary {
            bytes,
            index_bytes,
            groups,
            charged,
            context: self.context.clone(),
        })
    }
}

impl Summary {
    #[inline]
    pub fn may_hold(&self, hash: u64) -> bool {
        let words = &self.bytes[self.index_bytes..];
        filter::passes(&words[filter::word_at(words.len(), hash)..], hash)
    }

    #[inline]
    pub fn find(&self, directory: &Directory, key: &[u8]) -> Result<Option<Range<u64>>, Malformed> {
        let number = directory.page_of(key);
        match directory.pages.get(number) {
            Some(page) => self.groups[number].find(&self.bytes[page.place.clone()], key),
            None => Ok(None),
        }
    }
}

impl Drop for Summary {
    fn drop(&mut self) {
        self.context.summary_bytes.fetch_sub(self.charged, Relaxed);
    }
}
