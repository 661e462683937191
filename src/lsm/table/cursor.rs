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
    /// Whether it has reached its range.
    has_begun: bool,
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

    /// Has it pass over damaged blocks, where it would fail.
    pub fn skipping_damage(self, skips_damage: bool) -> Self {
        Self {
            skips_damage,
            ..self
        }
    }

    /// How far into the file it has come.
    pub fn offset(&self) -> u64 {
        self.buffer_offset
    }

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
            let last_key = self.keys.end.strip_suffix(&[0]).unwrap_or(&self.keys.end);
            let last = table.parsed(page.groups.find(&page.bytes, last_key))?;
            self.last_block = last.map_or(u64::MAX, |last| last.start);
            let blocks = table.parsed(page.groups.seek(&page.bytes, &self.keys.start))?;
            self.page = Some((page, blocks));
        }
    }

    #[inline(never)]
    fn next_block(&mut self) -> Result<bool> {
        if self.in_last_block {
            return Ok(false);
        }
        let Some(place) = self.next_place()? else {
            return Ok(false);
        };
        let table = &self.table;
        self.in_last_block = place.start >= self.last_block;
        if place.end > self.buffer_offset + self.buffer.len() as u64 {
            let ahead = (2 * self.buffer.len() as u64).min(MAX_READ_AHEAD);
            let end = (place.start + ahead).min(table.meta.block_bytes);
            self.buffer_offset = place.start;
            // The disk's error may lie beyond this block.
            if (table.read(place.start..end.max(place.end), &mut self.buffer)).is_err() {
                table.block(place.clone(), &mut self.buffer)?;
            }
        }
        let [start, end] = [place.start, place.end].map(|at| (at - self.buffer_offset) as usize);
        let block = table.checked(place.start, &self.buffer[start..end]);
        self.block = start..start + block.ok_or_else(|| table.damaged_block(place, None))?.len();
        self.reader = BlockReader::default();
        Ok(true)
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
                    // A block's first entry has all of its key, whatever it shares.
                    self.shared = (self.has_begun && shared > 0).then_some(shared);
                    self.has_begun = true;
                    return Ok(!self.in_last_block || self.key < self.keys.end);
                }
                continue;
            }
            match self.next_block() {
                Ok(true) => {}
                Err(_) if self.skips_damage && self.table.has_lost_blocks() => {
                    self.buffer.clear();
                    self.block = 0..0;
                }
                ended => return ended,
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
