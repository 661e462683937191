//! The one part of a table that is always in memory: where each page of its index is and which
//! keys it covers, and the checksums of the index's and the filter's pages.

use std::ops::Range;

use crate::lsm::encoding::block::Malformed;

/// A page of the index ends once it has this many bytes, and `BOUND_SHARE` times its last bound.
/// So the directory stays a small part of the index, however long the keys are.
const PAGE_BYTES: usize = 4096;
const BOUND_SHARE: usize = 16;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Directory {
    pub pages: Vec<PageEntry>,
    pub filter_checksums: Vec<u64>,
}

/// What the directory says of one page of the index.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PageEntry {
    /// The bound of the page's last block.
    pub bound: Box<[u8]>,
    /// Where the page's blocks are in the file.
    pub blocks: Range<u64>,
    /// Where the page is in the index.
    pub place: Range<usize>,
    pub checksum: u64,
}

pub fn is_page_full(page_bytes: usize, bound: &[u8]) -> bool {
    page_bytes >= PAGE_BYTES.max(BOUND_SHARE * bound.len())
}

impl Directory {
    /// Adds the page that follows the last one.
    pub fn push(&mut self, bound: &[u8], block_bytes: u64, page_bytes: usize, checksum: u64) {
        let first_block = self.block_bytes();
        let start = self.index_bytes();
        self.pages.push(PageEntry {
            bound: bound.into(),
            blocks: first_block..first_block + block_bytes,
            place: start..start + page_bytes,
            checksum,
        });
    }

    /// The length of the blocks that the pages cover.
    pub fn block_bytes(&self) -> u64 {
        self.pages.last().map_or(0, |page| page.blocks.end)
    }

    /// The length of all pages of the index.
    pub fn index_bytes(&self) -> usize {
        self.pages.last().map_or(0, |page| page.place.end)
    }

    /// The number of the page that covers `key`; past the last if none does.
    #[inline]
    pub fn page_of(&self, key: &[u8]) -> usize {
        self.pages.partition_point(|page| *page.bound < *key)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for checksum in &self.filter_checksums {
            bytes.extend(checksum.to_le_bytes());
        }
        for page in &self.pages {
            // Large values could overflow this field, so it is not asserted. The directory would
            // then disagree with the manifest, and the table would be read without it.
            let block_bytes = (page.blocks.end - page.blocks.start) as u32;
            bytes.extend(block_bytes.to_le_bytes());
            for length in [page.place.len(), page.bound.len()] {
                let length = u32::try_from(length).expect("a page and a bound fit their fields");
                bytes.extend(length.to_le_bytes());
            }
            bytes.extend(page.checksum.to_le_bytes());
            bytes.extend(&page.bound);
        }
        bytes
    }

    pub fn decode(mut bytes: &[u8], filter_pages: usize) -> Result<Self, Malformed> {
        let mut directory = Self::default();
        for _ in 0..filter_pages {
            let checksum = u64::from_le_bytes(take(&mut bytes)?);
            directory.filter_checksums.push(checksum);
        }
        while !bytes.is_empty() {
            let block_bytes = u32::from_le_bytes(take(&mut bytes)?);
            let page_bytes = u32::from_le_bytes(take(&mut bytes)?) as usize;
            let bound_bytes = u32::from_le_bytes(take(&mut bytes)?) as usize;
            let checksum = u64::from_le_bytes(take(&mut bytes)?);
            let bound = bytes.split_off(..bound_bytes).ok_or(Malformed)?;
            directory.push(bound, block_bytes.into(), page_bytes, checksum);
        }
        Ok(directory)
    }
}

/// Takes `N` bytes off the front of `bytes`.
fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let (taken, rest) = bytes.split_first_chunk().ok_or(Malformed)?;
    *bytes = rest;
    Ok(*taken)
}
