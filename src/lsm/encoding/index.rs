//! A page of a table's index, which gives the place of the one block that may hold a key.
//!
//! A page has each block's *bound*: a short key that is at least the block's last key, and below
//! the next block's first. Bounds are kept in groups that are themselves blocks, with the blocks'
//! lengths for values. A group's first entry also has its block's offset, so that a search can
//! start there.

use std::ops::Range;

use super::block::{BlockReader, BlockWriter, Malformed};
use crate::util::prefetch;

const GROUP_BLOCKS: usize = 16;
const CACHE_LINE: usize = 64;

/// The size of a group's length, and the most that a block's length takes.
const LEN_BYTES: usize = size_of::<u32>();

/// Writes a page: the groups in turn, each after its length.
#[derive(Default)]
pub struct IndexWriter {
    bytes: Vec<u8>,
    group: BlockWriter,
    blocks: usize,
}

impl IndexWriter {
    /// Adds the block that follows the last one.
    ///
    /// Bounds must ascend, and a block's length saturates at 32 bits. The table writer checks both.
    /// Neither is asserted here, because a rebuilt page is made of whatever a damaged table holds.
    pub fn add(&mut self, bound: &[u8], place: Range<u64>) {
        let len = (place.end - place.start).min(u32::MAX.into()) as u32;
        let mut value = [0; LEN_BYTES + size_of::<u64>()];
        value[..LEN_BYTES].copy_from_slice(&len.to_le_bytes());
        value[LEN_BYTES..].copy_from_slice(&place.start.to_le_bytes());

        // Past a group's first entry, the value is only the length, without its high zero bytes.
        let is_first = self.group.bytes.is_empty();
        let kept = if is_first {
            value.len()
        } else {
            LEN_BYTES - len.leading_zeros() as usize / 8
        };
        self.group.add(bound, Some(&value[..kept]));

        self.blocks += 1;
        if self.blocks.is_multiple_of(GROUP_BLOCKS) {
            self.end_group();
        }
    }

    /// The bytes of the groups that are complete.
    pub fn stored_len(&self) -> usize {
        self.bytes.len()
    }

    pub fn finish(mut self) -> Vec<u8> {
        if !self.group.bytes.is_empty() {
            self.end_group();
        }
        self.bytes
    }

    fn end_group(&mut self) {
        // No bound is longer than one read of a table, even of a damaged one.
        let len = u32::try_from(self.group.bytes.len()).expect("a group's length fits its field");
        self.bytes.extend_from_slice(&len.to_le_bytes());
        self.bytes.extend_from_slice(&self.group.bytes);
        self.group.clear();
    }
}

/// What the index says of one block.
pub struct IndexEntry {
    pub bound: Vec<u8>,
    pub block_len: u64,
}

/// The entries of a stored index, in order.
pub fn entries(index: &[u8]) -> Result<Vec<IndexEntry>, Malformed> {
    let mut entries = Vec::new();
    let mut bound = Vec::new();
    let mut at = 0;
    while at < index.len() {
        let group = group_at(index, at)?;
        let mut reader = BlockReader::default();
        while reader.step_key(group, &mut bound)?.is_some() {
            entries.push(IndexEntry {
                bound: bound.clone(),
                block_len: block_len(reader.value(group)),
            });
        }
        at += LEN_BYTES + group.len();
    }
    Ok(entries)
}

/// Where the groups of a stored index start. Each search is given the index's bytes again.
pub struct Groups {
    starts: Vec<GroupStart>,
}

#[derive(Clone, Copy, Default)]
struct GroupStart {
    /// Where the group is in the index.
    at: usize,
    /// Where its first block is in the file.
    offset: u64,
}

impl Groups {
    /// `offset` is where the first block starts.
    pub fn read(index: &[u8], mut offset: u64) -> Result<Self, Malformed> {
        let mut starts = Vec::new();
        let mut at = 0;
        while at < index.len() {
            let group = group_at(index, at)?;
            let mut reader = BlockReader::default();
            let mut has_entry = reader.step(group)?.is_some();
            if let Some(stated) = block_offset(reader.value(group)) {
                starts.push(GroupStart { at, offset: stated });
            } else {
                // Format 1 states no offsets, so they are added up from the lengths.
                starts.push(GroupStart { at, offset });
                while has_entry {
                    offset += block_len(reader.value(group));
                    has_entry = reader.step(group)?.is_some();
                }
            }
            at += LEN_BYTES + group.len();
        }
        starts.shrink_to_fit();
        Ok(Self { starts })
    }

    pub fn count(&self) -> usize {
        self.starts.len()
    }

    /// The bound of a group's first block.
    #[inline]
    pub fn first_bound<'a>(&self, index: &'a [u8], group: usize) -> &'a [u8] {
        first_bound_at(index, self.starts[group].at)
    }

    /// The blocks from the first whose bound is at least `key`, in order.
    pub fn seek(&self, index: &[u8], key: &[u8]) -> Result<Blocks, Malformed> {
        let is_begun = |start: &GroupStart| first_bound_at(index, start.at) <= key;
        let begun = self.starts.partition_point(is_begun);
        self.seek_from(begun.saturating_sub(1), index, key)
    }

    /// Like `seek`, given the last group whose first bound is at most `key`, or else the first.
    #[inline]
    pub fn seek_from(&self, group: usize, index: &[u8], key: &[u8]) -> Result<Blocks, Malformed> {
        let GroupStart { at, mut offset } = self.starts.get(group).copied().unwrap_or_default();
        let mut reader = BlockReader::default();
        let mut found = false;
        if at < index.len() {
            let passed = |value: Option<&[u8]>| offset = offset.saturating_add(block_len(value));
            found = reader.seek(group_at(index, at)?, key, passed)?.is_some();
        }
        Ok(Blocks {
            at,
            reader,
            offset,
            found,
        })
    }

    /// Prefetches what `prefetch` reads to find a group.
    #[inline]
    pub fn prefetch_start(&self, group: usize) {
        prefetch(&self.starts, group);
    }

    /// Prefetches the first three cache lines of a group.
    #[inline]
    pub fn prefetch(&self, index: &[u8], group: usize) {
        if let Some(start) = self.starts.get(group) {
            for line in 0..3 {
                prefetch(index, start.at + line * CACHE_LINE);
            }
        }
    }

    /// The place of the block that may hold `key`.
    pub fn find(&self, index: &[u8], key: &[u8]) -> Result<Option<Range<u64>>, Malformed> {
        self.seek(index, key)?.next(index)
    }
}

/// The first bound of the group at `at`, or the empty key if that group has none.
#[inline]
fn first_bound_at(index: &[u8], at: usize) -> &[u8] {
    if let Ok(group) = group_at(index, at)
        && let Ok(Some(first)) = BlockReader::default().step(group)
    {
        return first.suffix;
    }
    &[]
}

/// Walks the blocks that a stored index lists.
pub struct Blocks {
    /// Where the present group is in the index.
    at: usize,
    reader: BlockReader,
    /// Where the next block is in the file.
    offset: u64,
    /// Whether the reader already stands on the next block's entry.
    found: bool,
}

impl Blocks {
    /// The next block's place in the file.
    #[inline]
    pub fn next(&mut self, index: &[u8]) -> Result<Option<Range<u64>>, Malformed> {
        while self.at < index.len() {
            let group = group_at(index, self.at)?;
            if std::mem::take(&mut self.found) || self.reader.step(group)?.is_some() {
                let start = self.offset;
                self.offset = start.saturating_add(block_len(self.reader.value(group)));
                return Ok(Some(start..self.offset));
            }
            self.at += LEN_BYTES + group.len();
            self.reader = BlockReader::default();
        }
        Ok(None)
    }
}

#[inline]
fn group_at(index: &[u8], at: usize) -> Result<&[u8], Malformed> {
    let (len, rest) = index[at..].split_first_chunk().ok_or(Malformed)?;
    rest.get(..u32::from_le_bytes(*len) as usize)
        .ok_or(Malformed)
}

/// The block's offset, if an entry's value has one after the length.
fn block_offset(value: Option<&[u8]>) -> Option<u64> {
    let bytes = value?.get(LEN_BYTES..)?.try_into().ok()?;
    Some(u64::from_le_bytes(bytes))
}

/// The block's length, from an entry's value. The two usual sizes have quick paths.
#[inline]
fn block_len(value: Option<&[u8]>) -> u64 {
    match *value.unwrap_or_default() {
        [low, high] => u16::from_le_bytes([low, high]).into(),
        [a, b, c, d, ..] => u32::from_le_bytes([a, b, c, d]).into(),
        ref bytes => bytes
            .iter()
            .rfold(0, |len, &byte| len << 8 | u64::from(byte)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seek_finds_the_first_bound_at_or_above_a_key() {
        for groups in (0..20).chain([63, 64, 65, 520]) {
            let blocks = (groups * GROUP_BLOCKS as u32).saturating_sub(groups % 3);
            let mut writer = IndexWriter::default();
            for (block, start) in (0..blocks).zip((0..).step_by(10)) {
                writer.add(&(2 * block + 1).to_be_bytes(), start..start + 10);
            }
            let index = writer.finish();
            let groups = Groups::read(&index, 0).unwrap();
            for key in 0..2 * blocks + 2 {
                let mut found = groups.seek(&index, &key.to_be_bytes()).unwrap();
                let start = found.next(&index).unwrap().map(|place| place.start);
                let block = key / 2;
                if block < blocks {
                    assert_eq!(start, Some(u64::from(block) * 10));
                } else {
                    assert_eq!(start, None);
                }
            }
        }
    }
}
