//! A page of a table's index, which gives the place of the one block that may hold a key.
//!
//! It has each block's *bound*, a short key from its last one up to just below the next block's
//! first. Bounds are kept in groups that are themselves blocks, with lengths for values.
//! A group's first entry also has its block's offset, so that a search can start there.

use std::ops::Range;

use super::block::{BlockReader, BlockWriter, Malformed};
use crate::util::prefetch;

const GROUP_BLOCKS: usize = 16;

/// The stored form is the groups in turn, each after its length (`u32`).
#[derive(Default)]
pub struct IndexWriter {
    bytes: Vec<u8>,
    group: BlockWriter,
    blocks: usize,
}

impl IndexWriter {
    pub fn add(&mut self, bound: &[u8], place: Range<u64>) {
        let len = (place.end - place.start).min(u32::MAX.into()) as u32;
        let mut value = [0; 12];
        value[..4].copy_from_slice(&len.to_le_bytes());
        value[4..].copy_from_slice(&place.start.to_le_bytes());
        let is_first = self.group.bytes.is_empty();
        let kept = if is_first {
            value.len()
        } else {
            4 - len.leading_zeros() as usize / 8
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
        self.bytes
            .extend_from_slice(&(self.group.bytes.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(&self.group.bytes);
        self.group.clear();
    }
}

/// Each block's bound and length.
pub fn bounds(index: &[u8]) -> Result<Vec<(Vec<u8>, u64)>, Malformed> {
    let (mut bounds, mut bound, mut at) = (Vec::new(), Vec::new(), 0);
    while at < index.len() {
        let (group, mut reader) = (group_at(index, at)?, BlockReader::default());
        while reader.step_key(group, &mut bound)?.is_some() {
            bounds.push((bound.clone(), block_len(reader.value(group))));
        }
        at += 4 + group.len();
    }
    Ok(bounds)
}

/// Where each group of a stored index starts, and where its first block starts in the file.
pub struct Groups(Vec<(usize, u64)>);

impl Groups {
    /// `offset` is where the first block starts.
    pub fn read(index: &[u8], mut offset: u64) -> Result<Self, Malformed> {
        let (mut groups, mut at) = (Vec::new(), 0);
        while at < index.len() {
            let (group, mut reader) = (group_at(index, at)?, BlockReader::default());
            let mut has_entry = reader.step(group)?.is_some();
            let stated = reader
                .value(group)
                .and_then(|it| it.get(4..)?.try_into().ok());
            groups.push((at, stated.map_or(offset, u64::from_le_bytes)));
            // Format 1 states no offsets.
            while has_entry && stated.is_none() {
                offset += block_len(reader.value(group));
                has_entry = reader.step(group)?.is_some();
            }
            at += 4 + group.len();
        }
        groups.shrink_to_fit();
        Ok(Self(groups))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The bound of a group's first block.
    #[inline]
    pub fn first_bound<'a>(&self, index: &'a [u8], group: usize) -> &'a [u8] {
        first_bound_at(index, self.0[group].0)
    }

    /// The blocks from the first whose bound is at least `key`, in order.
    pub fn seek(&self, index: &[u8], key: &[u8]) -> Result<Blocks, Malformed> {
        let begun = (self.0).partition_point(|&(at, _)| first_bound_at(index, at) <= key);
        self.seek_from(begun.saturating_sub(1), index, key)
    }

    /// The same, given the last group whose first bound is at most `key`, or else the first.
    #[inline]
    pub fn seek_from(&self, group: usize, index: &[u8], key: &[u8]) -> Result<Blocks, Malformed> {
        let (at, offset) = self.0.get(group).copied().unwrap_or_default();
        let mut blocks = Blocks {
            at,
            reader: BlockReader::default(),
            offset,
            found: false,
        };
        if at < index.len() {
            let passed =
                |len: Option<&[u8]>| blocks.offset = blocks.offset.saturating_add(block_len(len));
            blocks.found = (blocks.reader.seek(group_at(index, at)?, key, passed)?).is_some();
        }
        Ok(blocks)
    }

    #[inline]
    pub fn prefetch_start(&self, group: usize) {
        prefetch(&self.0, group);
    }

    #[inline]
    pub fn prefetch(&self, index: &[u8], group: usize) {
        if let Some(&(at, _)) = self.0.get(group) {
            (0..3).for_each(|line| prefetch(index, at + 64 * line));
        }
    }

    /// The place of the block that may hold `key`.
    pub fn find(&self, index: &[u8], key: &[u8]) -> Result<Option<Range<u64>>, Malformed> {
        self.seek(index, key)?.next(index)
    }
}

#[inline]
fn first_bound_at(index: &[u8], at: usize) -> &[u8] {
    let first = group_at(index, at).and_then(|group| BlockReader::default().step(group));
    first.ok().flatten().map_or(&[], |(_, bound)| bound)
}

/// A place in a stored index.
pub struct Blocks {
    at: usize,
    reader: BlockReader,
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
            (self.at, self.reader) = (self.at + 4 + group.len(), BlockReader::default());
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

#[inline]
fn block_len(value: Option<&[u8]>) -> u64 {
    match *value.unwrap_or_default() {
        [low, high] => u16::from_le_bytes([low, high]).into(),
        [a, b, c, d, ..] => u32::from_le_bytes([a, b, c, d]).into(),
        ref bytes => (bytes.iter()).rfold(0, |len, &byte| len << 8 | u64::from(byte)),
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
                assert_eq!(start, (key / 2 < blocks).then(|| u64::from(key / 2) * 10));
            }
        }
    }
}
