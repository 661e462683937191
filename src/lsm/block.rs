//! Blocks of sorted entries. An entry stores only what its key does not share with the key before
//! it, and no value if that is the same too: URLs of one site, claimed together, take little room.
//!
//! An entry is three varints (the shared length, the rest's length, and a code for the value), the
//! rest of the key, and the value.

use std::cmp::Ordering;
use std::ops::Range;

const DELETED: usize = 0;
const SAME_VALUE: usize = 1;
/// Plus the value's length.
const NEW_VALUE: usize = 2;

/// A block that its checksum passed does not parse.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

#[derive(Default)]
pub struct BlockWriter {
    pub bytes: Vec<u8>,
    /// The last key added; it outlives `clear`.
    pub last_key: Vec<u8>,
    last_value: Option<Range<usize>>,
}

impl BlockWriter {
    /// Keys must ascend. A value of `None` marks a deletion.
    #[inline]
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) {
        let shared = if self.bytes.is_empty() {
            0
        } else {
            shared_len(&self.last_key, key)
        };
        let code = match value {
            None => DELETED,
            Some(_) if value == self.last_value.clone().map(|last| &self.bytes[last]) => SAME_VALUE,
            Some(value) => NEW_VALUE + value.len(),
        };
        for number in [shared, key.len() - shared, code] {
            push_varint(&mut self.bytes, number);
        }
        self.bytes.extend_from_slice(&key[shared..]);
        if let Some(value) = value.filter(|_| code >= NEW_VALUE) {
            self.last_value = Some(self.bytes.len()..self.bytes.len() + value.len());
            self.bytes.extend_from_slice(value);
        }
        self.last_key.truncate(shared);
        self.last_key.extend_from_slice(&key[shared..]);
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.last_value = None;
    }
}

/// A place in a block. It holds no borrow, so that it can live beside the block's buffer.
#[derive(Default)]
pub struct BlockReader {
    next: usize,
    value: Range<usize>,
    deleted: bool,
}

impl BlockReader {
    /// Moves to the next entry, and returns how much of the last key it shares, and its rest.
    #[inline]
    pub fn step<'a>(&mut self, block: &'a [u8]) -> Result<Option<(usize, &'a [u8])>, Malformed> {
        if self.next >= block.len() {
            return Ok(None);
        }
        let mut rest = &block[self.next..];
        let (shared, len, code) = (varint(&mut rest)?, varint(&mut rest)?, varint(&mut rest)?);
        let suffix = rest.split_off(..len).ok_or(Malformed)?;
        self.deleted = code == DELETED;
        if code >= NEW_VALUE {
            let start = block.len() - rest.len();
            self.value = start..start + rest.split_off(..code - NEW_VALUE).ok_or(Malformed)?.len();
        }
        self.next = block.len() - rest.len();
        Ok(Some((shared, suffix)))
    }

    /// Like `step`, and turns `key` from the last entry's key into the next one's.
    #[inline]
    pub fn step_key(&mut self, block: &[u8], key: &mut Vec<u8>) -> Result<bool, Malformed> {
        let Some((shared, suffix)) = self.step(block)? else {
            return Ok(false);
        };
        key.truncate(shared);
        key.extend_from_slice(suffix);
        Ok(true)
    }

    /// Where the present entry ends.
    pub fn position(&self) -> usize {
        self.next
    }

    /// The present entry's value, or `None` for a deletion.
    #[inline]
    pub fn value<'a>(&self, block: &'a [u8]) -> Option<&'a [u8]> {
        (!self.deleted).then(|| &block[self.value.clone()])
    }

    /// From the block's start, moves to the first entry whose key is at least `key`, and returns
    /// whether it is equal. `passed` gets the value of each entry before it.
    ///
    /// No key is put together: an entry that shares more with its predecessor than `key` does is
    /// still too small, and one that shares less is too large.
    #[inline]
    pub fn seek(
        &mut self,
        block: &[u8],
        key: &[u8],
        mut passed: impl FnMut(Option<&[u8]>),
    ) -> Result<Option<bool>, Malformed> {
        let mut matched = 0;
        while let Some((shared, suffix)) = self.step(block)? {
            match shared.cmp(&matched) {
                Ordering::Less => return Ok(Some(false)),
                Ordering::Greater => {}
                Ordering::Equal => {
                    let more = shared_len(suffix, &key[matched..]);
                    matched += more;
                    match suffix.get(more).cmp(&key.get(matched)) {
                        Ordering::Less => {}
                        order => return Ok(Some(order.is_eq())),
                    }
                }
            }
            passed(self.value(block));
        }
        Ok(None)
    }
}

#[inline]
pub fn shared_len(a: &[u8], b: &[u8]) -> usize {
    let words = a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0);
    let len = 8 * words.take_while(|(a, b)| a == b).count();
    let bytes = a[len..].iter().zip(&b[len..]);
    len + bytes.take_while(|(a, b)| a == b).count()
}

/// Seven bits a byte, lowest first; the top bit says that more follow.
#[inline]
fn push_varint(out: &mut Vec<u8>, mut number: usize) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline]
fn varint(bytes: &mut &[u8]) -> Result<usize, Malformed> {
    let mut number = 0;
    for shift in [0, 7, 14, 21, 28] {
        let &byte = bytes.split_off_first().ok_or(Malformed)?;
        number |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(number);
        }
    }
    Err(Malformed)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn text(rng: &mut fastrand::Rng, max_len: usize) -> Vec<u8> {
        (0..rng.usize(..=max_len))
            .map(|_| if rng.u8(..8) == 0 { 255 } else { 0 })
            .collect()
    }

    #[test]
    fn a_seek_agrees_with_an_ordered_map() {
        let mut rng = fastrand::Rng::with_seed(5);
        for max_len in (1..300).step_by(3) {
            let entry = |_| {
                (
                    text(&mut rng, max_len),
                    rng.bool().then(|| text(&mut rng, 2)),
                )
            };
            let map: BTreeMap<_, _> = (0..30).map(entry).collect();
            let mut writer = BlockWriter::default();
            map.iter()
                .for_each(|(key, value)| writer.add(key, value.as_deref()));
            for key in map
                .keys()
                .cloned()
                .chain((0..30).map(|_| text(&mut rng, max_len)))
            {
                let (mut reader, mut passed) = (BlockReader::default(), 0);
                let found = reader.seek(&writer.bytes, &key, |_| passed += 1).unwrap();
                let expected = map.range(key.clone()..).next();
                assert_eq!(
                    found.map(|equal| (equal, reader.value(&writer.bytes))),
                    expected.map(|(next, value)| (*next == key, value.as_deref()))
                );
                assert_eq!(passed, map.range(..key).count());
            }
        }
    }

    #[test]
    fn a_cut_entry_is_malformed() {
        let mut writer = BlockWriter::default();
        writer.add(&[1; 200], Some(b"value"));
        for len in 1..writer.bytes.len() {
            assert_eq!(
                BlockReader::default().step(&writer.bytes[..len]),
                Err(Malformed)
            );
        }
    }
}
