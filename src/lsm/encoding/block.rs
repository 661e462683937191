//! Blocks of entries: sorted ones in a table, and a commit's writes in the log. An entry stores only
//! what its key does not share with the key before it, and may refer to an earlier value. So URLs of
//! one site, claimed together, take little room.
//!
//! An entry is three varints (the shared length, the rest's length, and a code for the value), the
//! rest of the key, and what the code calls for.

use std::cmp::Ordering;
use std::hint::select_unpredictable;
use std::ops::Range;

/// Starts a block. Format 1 has none, and nothing of it starts with this byte.
pub const MARKER: u8 = 255;

const DELETED: usize = 0;
const SAME_VALUE: usize = 1;
/// Plus the high bits of the offset of an earlier value that is as long as the last. The low byte
/// follows the key. In format 1, new values have these codes.
const EARLIER_VALUE: usize = 2;
/// Plus the value's length.
const NEW_VALUE: usize = 18;
const MAX_EARLIER_OFFSET: usize = (NEW_VALUE - EARLIER_VALUE) * 256 - 1;

/// A block that its checksum passed does not parse.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

pub struct BlockWriter {
    pub bytes: Vec<u8>,
    /// The last key added; it outlives `clear`.
    pub last_key: Vec<u8>,
    last_value: Option<Range<usize>>,
    /// The offsets of values by a byte of their hash. Each is only a guess.
    earlier: [u32; 256],
}

impl Default for BlockWriter {
    fn default() -> Self {
        Self {
            bytes: Vec::new(),
            last_key: Vec::new(),
            last_value: None,
            earlier: [0; 256],
        }
    }
}

impl BlockWriter {
    /// Keys must ascend if the block is to be searched. A value of `None` marks a deletion.
    #[inline]
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) {
        let shared = if self.bytes.is_empty() {
            self.bytes.push(MARKER);
            0
        } else {
            shared_len(&self.last_key, key)
        };
        let suffix = &key[shared..];
        self.last_key.truncate(shared);
        self.last_key.extend_from_slice(suffix);
        push_varint(&mut self.bytes, shared);
        push_varint(&mut self.bytes, suffix.len());
        let Some(value) = value else {
            return self.push_rest(DELETED, suffix);
        };
        let last = self.last_value.clone().filter(|it| it.len() == value.len());
        let slot = slot_of(value);
        let guess = self.earlier[slot] as usize;
        let is_at = |at: usize| self.bytes[at.min(self.bytes.len())..].starts_with(value);
        let start = match last {
            Some(last) if guess == last.start && is_at(guess) => {
                return self.push_rest(SAME_VALUE, suffix);
            }
            Some(_) if value.len() >= 8 && guess <= MAX_EARLIER_OFFSET && is_at(guess) => {
                self.push_rest(EARLIER_VALUE + (guess >> 8), suffix);
                self.bytes.push(guess as u8);
                guess
            }
            _ => {
                self.push_rest(NEW_VALUE + value.len(), suffix);
                self.earlier[slot] = self.bytes.len() as u32;
                self.bytes.extend_from_slice(value);
                self.bytes.len() - value.len()
            }
        };
        self.last_value = Some(start..start + value.len());
    }

    #[inline]
    fn push_rest(&mut self, code: usize, suffix: &[u8]) {
        push_varint(&mut self.bytes, code);
        self.bytes.extend_from_slice(suffix);
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.last_value = None;
    }
}

#[inline]
fn slot_of(value: &[u8]) -> usize {
    let ends = match (value.first_chunk(), value.last_chunk()) {
        (Some(&first), Some(&last)) => {
            u64::from_le_bytes(first) ^ u64::from_le_bytes(last).rotate_left(29)
        }
        _ => value
            .iter()
            .fold(0, |ends, &byte| ends << 8 | u64::from(byte)),
    };
    (ends.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as usize
}

/// A place in a block. It holds no borrow, so that it can live beside the block's buffer.
#[derive(Default, Clone)]
pub struct BlockReader {
    next: usize,
    /// The block's lowest code for a new value.
    new_value: usize,
    value_start: usize,
    value_len: usize,
    deleted: bool,
}

impl BlockReader {
    /// Moves to the next entry, and returns how much of the last key it shares, and its rest.
    #[inline(always)]
    pub fn step<'a>(&mut self, block: &'a [u8]) -> Result<Option<(usize, &'a [u8])>, Malformed> {
        self.begin(block);
        self.step_on(block)
    }

    #[inline(always)]
    fn begin(&mut self, block: &[u8]) {
        if self.next == 0 {
            let is_marked = block.first() == Some(&MARKER);
            self.next = is_marked.into();
            self.new_value = if is_marked { NEW_VALUE } else { EARLIER_VALUE };
        }
    }

    #[inline(always)]
    fn step_on<'a>(&mut self, block: &'a [u8]) -> Result<Option<(usize, &'a [u8])>, Malformed> {
        let (shared, len, code, at) = match *block.get(self.next..).unwrap_or_default() {
            [] => return Ok(None),
            [shared, len, code, ..] if shared | len | code < 0x80 => {
                (shared.into(), len.into(), code.into(), self.next + 3)
            }
            ref rest => long_header(rest).map(|(s, l, c, len)| (s, l, c, self.next + len))?,
        };
        let end = at + len;
        let suffix = block.get(at..end).ok_or(Malformed)?;
        // The kinds of value follow no pattern, so this takes no branch on them.
        let is_new = code >= self.new_value;
        let is_earlier = (code >= EARLIER_VALUE) & !is_new;
        let low_byte = usize::from(block[end.min(block.len() - 1)]);
        let earlier = code.wrapping_sub(EARLIER_VALUE) << 8 | low_byte;
        let new_len = code.wrapping_sub(self.new_value);
        self.next = end + select_unpredictable(is_new, new_len, is_earlier.into());
        self.value_len = select_unpredictable(is_new, new_len, self.value_len);
        let old_start = select_unpredictable(is_earlier, earlier, self.value_start);
        self.value_start = select_unpredictable(is_new, end, old_start);
        self.deleted = code == DELETED;
        if self.next.max(self.value_start + self.value_len) > block.len() {
            return Err(Malformed);
        }
        Ok(Some((shared, suffix)))
    }

    /// Like `step`, and turns `key` from the last entry's key into the next one's. Returns how much
    /// of it was kept.
    #[inline(always)]
    pub fn step_key(
        &mut self,
        block: &[u8],
        key: &mut Vec<u8>,
    ) -> Result<Option<usize>, Malformed> {
        let Some((stated, suffix)) = self.step(block)? else {
            return Ok(None);
        };
        key.truncate(stated);
        let shared = key.len();
        key.extend_from_slice(suffix);
        Ok(Some(shared))
    }

    /// Where the present entry ends.
    pub fn position(&self) -> usize {
        self.next
    }

    /// The present entry's value, or `None` for a deletion.
    #[inline(always)]
    pub fn value<'a>(&self, block: &'a [u8]) -> Option<&'a [u8]> {
        let value = block.get(self.value_start..self.value_start + self.value_len);
        value.filter(|_| !self.deleted)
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
        // One comparison of these passes over nearly all entries, so its branch is well predicted.
        let rank = |shared: usize, rest: &[u8]| {
            let next_byte = rest.first().map_or(0, |&byte| i64::from(byte) + 1);
            next_byte - 512 * shared as i64
        };
        let (mut matched, mut wanted) = (0, rank(0, key));
        // A copy stays in registers.
        let mut reader = self.clone();
        reader.begin(block);
        while let Some((shared, suffix)) = reader.step_on(block)? {
            if rank(shared, suffix) >= wanted {
                let mut order = Ordering::Greater;
                if shared == matched {
                    let more = shared_len(suffix, &key[matched..]);
                    matched += more;
                    wanted = rank(matched, &key[matched..]);
                    order = suffix.get(more).cmp(&key.get(matched));
                }
                if order.is_ge() {
                    *self = reader;
                    return Ok(Some(order.is_eq()));
                }
            }
            passed(reader.value(block));
        }
        *self = reader;
        Ok(None)
    }
}

#[inline]
pub fn shared_len(a: &[u8], b: &[u8]) -> usize {
    let mut len = 0;
    for (&a, &b) in a.as_chunks().0.iter().zip(b.as_chunks().0) {
        let difference = u64::from_le_bytes(a) ^ u64::from_le_bytes(b);
        if difference != 0 {
            return len + difference.trailing_zeros() as usize / 8;
        }
        len += 8;
    }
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

/// An entry's three numbers, and the bytes that they take.
#[inline(never)]
fn long_header(entry: &[u8]) -> Result<(usize, usize, usize, usize), Malformed> {
    let mut rest = entry;
    let (shared, len, code) = (varint(&mut rest)?, varint(&mut rest)?, varint(&mut rest)?);
    Ok((shared, len, code, entry.len() - rest.len()))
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
                    (rng.u8(..5) > 0).then(|| vec![rng.u8(..3); [0, 2, 9, 9, 9][rng.usize(..5)]]),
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
    fn a_value_is_stored_once() {
        let mut writer = BlockWriter::default();
        (0..30).for_each(|key| writer.add(&[key], Some(&[key % 3; 15])));
        assert_eq!(writer.bytes.len(), 1 + 30 * 4 + 3 * 15 + 27);
    }

    #[test]
    fn a_cut_entry_is_malformed() {
        let mut writer = BlockWriter::default();
        writer.add(&[1; 200], Some(b"value"));
        for len in 2..writer.bytes.len() {
            assert_eq!(
                BlockReader::default().step(&writer.bytes[..len]),
                Err(Malformed)
            );
        }
    }
}
