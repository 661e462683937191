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

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PageEntry {
    /// The bound of its last block.
    pub bound: Box<[u8]>,
    /// Where its blocks are in the file.
    pub blocks: Range<u64>,
    /// Where it is in the index.
    pub place: Range<usize>,
    pub checksum: u64,
}

pub fn is_page_full(page_bytes: usize, bound: &[u8]) -> bool {
    page_bytes >= PAGE_BYTES.max(BOUND_SHARE * bound.len())
}

impl Directory {
    /// Adds the page that follows the last one.
    pub fn push(&mut self, bound: &[u8], block_bytes: u64, page_bytes: usize, checksum: u64) {
        let (blocks, place) = self.lengths();
        self.pages.push(PageEntry {
            bound: bound.into(),
            blocks: blocks..blocks + block_bytes,
            place: place..place + page_bytes,
            checksum,
        });
    }

    /// The bytes of the blocks and of the index that it covers.
    pub fn lengths(&self) -> (u64, usize) {
        let last = self.pages.last();
        last.map_or((0, 0), |page| (page.blocks.end, page.place.end))
    }

    /// The number of the page that covers `key`; past the last if none does.
    #[inline]
    pub fn page_of(&self, key: &[u8]) -> usize {
        self.pages.partition_point(|page| *page.bound < *key)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::from_iter(self.filter_checksums.iter().flat_map(|c| c.to_le_bytes()));
        for page in &self.pages {
            let block_bytes = (page.blocks.end - page.blocks.start) as usize;
            for length in [block_bytes, page.place.len(), page.bound.len()] {
                bytes.extend((length as u32).to_le_bytes());
            }
            bytes.extend(page.checksum.to_le_bytes());
            bytes.extend(&page.bound);
        }
        bytes
    }

    pub fn decode(mut bytes: &[u8], filter_pages: usize) -> Result<Self, Malformed> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Malformed> {
            let (taken, rest) = bytes.split_first_chunk().ok_or(Malformed)?;
            *bytes = rest;
            Ok(*taken)
        }
        let mut directory = Self::default();
        for _ in 0..filter_pages {
            let checksum = u64::from_le_bytes(take(&mut bytes)?);
            directory.filter_checksums.push(checksum);
        }
        while !bytes.is_empty() {
            let mut length = || take(&mut bytes).map(|bytes| u32::from_le_bytes(bytes) as usize);
            let (block_bytes, page_bytes, bound_bytes) = (length()?, length()?, length()?);
            let checksum = u64::from_le_bytes(take(&mut bytes)?);
            let bound = bytes.split_off(..bound_bytes).ok_or(Malformed)?;
            directory.push(bound, block_bytes as u64, page_bytes, checksum);
        }
        Ok(directory)
    }
}
