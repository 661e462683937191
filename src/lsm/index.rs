//! A page of a table's index, which gives the place of the one block that may hold a key.
//!
//! It has each block's *bound*, a short key from its last one up to just below the next block's
//! first. Bounds are kept in groups that are themselves blocks, with lengths for values.

use std::ops::Range;

use super::block::{BlockReader, BlockWriter, Malformed};
use crate::util::prefetch;

const GROUP_BLOCKS: usize = 16;
const PIVOTS: usize = 7;

/// The stored form is the groups in turn, each after its length (`u32`).
#[derive(Default)]
pub struct IndexWriter {
    bytes: Vec<u8>,
    group: BlockWriter,
    blocks: usize,
}

impl IndexWriter {
    pub fn add(&mut self, bound: &[u8], block_len: usize) {
        let len = (block_len as u32).to_le_bytes();
        self.group.add(
            bound,
            Some(&len[..4 - (block_len as u32).leading_zeros() as usize / 8]),
        );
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
        while reader.step_key(group, &mut bound)? {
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
            groups.push((at, offset));
            let (group, mut reader) = (group_at(index, at)?, BlockReader::default());
            while reader.step(group)?.is_some() {
                offset += block_len(reader.value(group));
            }
            at += 4 + group.len();
        }
        groups.shrink_to_fit();
        Ok(Self(groups))
    }

    /// The blocks from the first whose bound is at least `key`, in order.
    #[inline]
    pub fn seek(&self, index: &[u8], key: &[u8]) -> Result<Blocks, Malformed> {
        let group = self.count_below(index, key).saturating_sub(1);
        let (group_at_byte, offset) = self.0.get(group).copied().unwrap_or_default();
        let mut blocks = Blocks {
            at: group_at_byte,
            reader: BlockReader::default(),
            offset,
            found: false,
        };
        if blocks.at < index.len() {
            (1..5).for_each(|line| prefetch(index, blocks.at + 64 * line));
            let passed = |len: Option<&[u8]>| blocks.offset += block_len(len);
            let group = group_at(index, blocks.at)?;
            blocks.found = blocks.reader.seek(group, key, passed)?.is_some();
        }
        Ok(blocks)
    }

    /// The place of the block that may hold `key`.
    #[inline]
    pub fn find(&self, index: &[u8], key: &[u8]) -> Result<Option<Range<u64>>, Malformed> {
        self.seek(index, key)?.next(index)
    }

    /// How many groups start below `key`. In a large table each step of a binary search would wait
    /// for memory twice, so this fetches the pivots of several steps at once.
    #[inline]
    fn count_below(&self, index: &[u8], key: &[u8]) -> usize {
        let starts_below = |&at: &usize| {
            let first = BlockReader::default().step(&index[at + 4..]);
            first.is_ok_and(|first| first.is_some_and(|(_, bound)| bound < key))
        };
        let (mut low, mut high, mut pivots) = (0, self.0.len(), [0; PIVOTS]);
        while low < high {
            let step = (high - low) / (PIVOTS + 1) + 1;
            let pivots = &mut pivots[..(high - low) / step];
            for (nth, pivot) in pivots.iter_mut().enumerate() {
                *pivot = self.0[low + (nth + 1) * step - 1].0;
                prefetch(index, *pivot);
                prefetch(index, *pivot + 48);
            }
            low += pivots.partition_point(starts_below) * step;
            high = high.min(low + step - 1);
        }
        low
    }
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
                self.offset += block_len(self.reader.value(group));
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
    let bytes = value.unwrap_or_default().iter().take(4);
    bytes.rfold(0, |len, &byte| len << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seek_finds_the_first_bound_at_or_above_a_key() {
        for groups in (0..20).chain([63, 64, 65, 520]) {
            let blocks = (groups * GROUP_BLOCKS as u32).saturating_sub(groups % 3);
            let mut writer = IndexWriter::default();
            (0..blocks).for_each(|block| writer.add(&(2 * block + 1).to_be_bytes(), 10));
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
