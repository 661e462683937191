//! Reads a range of a table in order. It reads no block that lies wholly outside the range.

use std::ops::Range;
use std::sync::Arc;

use super::sstable::{IndexPage, SsTable};
use crate::Result;
use crate::lsm::encoding::block::BlockReader;
use crate::lsm::encoding::index::Blocks;
use crate::lsm::encoding::keys::KeyRange;
use crate::lsm::encoding::merge::Cursor;

/// A scan's reads double up to this size.
const MAX_READ_AHEAD: u64 = 64 << 10;

pub struct TableCursor {
    table: Arc<SsTable>,
    keys: KeyRange,
    skips_damage: bool,
    next_page: usize,
    /// The present page of the index, and the place in it.
    page: Option<(Arc<IndexPage>, Blocks)>,
    /// Where the range's last block starts, once its page has been read.
    last_block: u64,
    in_last_block: bool,
    /// The file's bytes from `buffer_offset`, with the present block at `block` within them.
    buffer: Vec<u8>,
    buffer_offset: u64,
    block: Range<usize>,
    reader: BlockReader,
    key: Vec<u8>,
    /// Whether the cursor has reached the start of `keys`.
    has_begun: bool,
    /// The answer for [`Cursor::shared`].
    shared: Option<usize>,
}

impl TableCursor {
    pub fn new(table: Arc<SsTable>, keys: KeyRange) -> Self {
        Self {
            next_page: table.directory.page_of(&keys.start),
            table,
            keys,
            skips_damage: false,
            page: None,
            last_block: u64::MAX,
            in_last_block: false,
            buffer: Vec::new(),
            buffer_offset: 0,
            block: 0..0,
            reader: BlockReader::default(),
            key: Vec::new(),
            has_begun: false,
            shared: None,
        }
    }

    /// Sets whether the cursor passes over a damaged block instead of failing.
    pub fn skipping_damage(self, skips_damage: bool) -> Self {
        Self {
            skips_damage,
            ..self
        }
    }

    /// How far into the file the cursor has come.
    pub fn offset(&self) -> u64 {
        self.buffer_offset
    }

    /// Where the next block is, by the index.
    fn next_place(&mut self) -> Result<Option<Range<u64>>> {
        let table = &self.table;
        loop {
            if let Some((page, blocks)) = &mut self.page
                && let Some(place) = table.parsed(blocks.next(&page.bytes))?
            {
                return Ok(Some(place));
            }
            let Some(page) = table.index_page(self.next_page) else {
                return Ok(None);
            };
            self.next_page += 1;

            // A range that ends at the successor of a key needs no block after that key.
            let last_key = self.keys.end.strip_suffix(&[0]).unwrap_or(&self.keys.end);
            let last = table.parsed(page.groups.find(&page.bytes, last_key))?;
            self.last_block = last.map_or(u64::MAX, |last| last.start);
            let blocks = table.parsed(page.groups.seek(&page.bytes, &self.keys.start))?;
            self.page = Some((page, blocks));
        }
    }

    /// Moves to the start of the next block, and returns false if the range has no more.
    #[inline(never)]
    fn next_block(&mut self) -> Result<bool> {
        if self.in_last_block {
            return Ok(false);
        }
        let Some(place) = self.next_place()? else {
            return Ok(false);
        };
        self.in_last_block = place.start >= self.last_block;
        if place.end > self.buffer_offset + self.buffer.len() as u64 {
            self.fill_buffer(place.clone())?;
        }

        let start = (place.start - self.buffer_offset) as usize;
        let end = (place.end - self.buffer_offset) as usize;
        let Some(block) = self.table.checked(place.start, &self.buffer[start..end]) else {
            return Err(self.table.damaged_block(place, None));
        };
        self.block = start..start + block.len();
        self.reader = BlockReader::default();
        Ok(true)
    }

    /// Reads the block at `place`, and ahead of it.
    fn fill_buffer(&mut self, place: Range<u64>) -> Result<()> {
        let ahead = (2 * self.buffer.len() as u64).min(MAX_READ_AHEAD);
        let end = (place.start + ahead)
            .min(self.table.meta.block_bytes)
            .max(place.end);
        self.buffer_offset = place.start;
        if self.table.read(place.start..end, &mut self.buffer).is_err() {
            // The disk's error may lie beyond this block, so try the block alone.
            self.table.block(place, &mut self.buffer)?;
        }
        Ok(())
    }
}

impl Cursor for TableCursor {
    #[inline(always)]
    fn advance(&mut self) -> Result<bool> {
        loop {
            let block = &self.buffer[self.block.clone()];
            let stepped = self.reader.step_key(block, &mut self.key);
            if let Some(shared) = self.table.parsed(stepped)? {
                if self.has_begun || self.key >= self.keys.start {
                    // A block's first entry states zero, whatever it shares with the key before.
                    let is_known = self.has_begun && shared > 0;
                    self.shared = if is_known { Some(shared) } else { None };
                    self.has_begun = true;
                    return Ok(!self.in_last_block || self.key < self.keys.end);
                }
                continue;
            }

            match self.next_block() {
                Ok(true) => {}
                Err(_) if self.skips_damage && self.table.has_damaged_blocks() => {
                    self.buffer.clear();
                    self.block = 0..0;
                }
                Ok(false) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
    }

    #[inline]
    fn key(&self) -> &[u8] {
        &self.key
    }

    #[inline]
    fn shared(&self) -> Option<usize> {
        self.shared
    }

    #[inline]
    fn value(&self) -> Option<&[u8]> {
        self.reader.value(&self.buffer[self.block.clone()])
    }
}
