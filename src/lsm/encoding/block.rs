//! Blocks of entries: sorted ones in a table, and a commit's writes in the log. An entry stores
//! only what its key does not share with the key before it, and may refer to an earlier value. So
//! URLs of one site, claimed together, take few bytes.
//!
//! An entry is three varints (the shared length, the rest's length, and a code for the value), the
//! rest of the key, and what the code calls for.

use std::cmp::Ordering;
use std::hint::select_unpredictable;
use std::ops::Range;

/// The first byte of a block. Format 1 has no marker, and none of its blocks starts with this byte.
pub const MARKER: u8 = 255;

// The codes for an entry's value.
const DELETED: usize = 0;
/// The value equals the previous one.
const SAME_VALUE: usize = 1;
/// The value equals an earlier one, and is as long as the previous one. The high bits of its offset
/// are added to this code, and the low byte follows the key. In format 1, new values start here.
const EARLIER_VALUE: usize = 2;
/// The value follows the key, and its length is added to this code.
const NEW_VALUE: usize = 18;

const MAX_EARLIER_OFFSET: usize = (NEW_VALUE - EARLIER_VALUE) * 256 - 1;
/// A shorter value is written again, rather than referred to by its offset.
const MIN_EARLIER_LEN: usize = 8;

/// Set in each byte of a varint but the last.
const MORE_BYTES: u8 = 0x80;

/// Bytes that passed their checksum do not parse.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

pub struct BlockWriter {
    pub bytes: Vec<u8>,
    /// The last key added, which `clear` keeps.
    pub last_key: Vec<u8>,
    /// Where the previous value is in `bytes`.
    last_value: Option<Range<usize>>,
    /// The offsets of values, by `slot_of`. Each is only a guess, and may be from a past block.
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
    /// Adds an entry in any order, though only a block whose keys ascend can be searched. A value
    /// of `None` marks a deletion.
    #[inline]
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) {
        self.add_sharing(shared_len(&self.last_key, key), key, value);
    }

    /// How many bytes `key` shares with the last key, or `None` unless it is above that key.
    /// Before the first entry, the last key is the empty one.
    #[inline]
    pub fn shared_if_ascending(&self, key: &[u8]) -> Option<usize> {
        let shared = shared_len(&self.last_key, key);
        if key.get(shared) > self.last_key.get(shared) {
            Some(shared)
        } else {
            None
        }
    }

    /// Like `add`, for a caller that knows how many bytes `key` shares with the last key.
    #[inline]
    pub fn add_sharing(&mut self, mut shared: usize, key: &[u8], value: Option<&[u8]>) {
        if self.bytes.is_empty() {
            self.bytes.push(MARKER);
            // A block is read by itself, so its first entry has the whole key.
            shared = 0;
        }
        let suffix = &key[shared..];
        self.last_key.truncate(shared);
        self.last_key.extend_from_slice(suffix);
        push_varint(&mut self.bytes, shared);
        push_varint(&mut self.bytes, suffix.len());
        let Some(value) = value else {
            self.push_rest(DELETED, suffix);
            return;
        };

        // Only a new value states its length. The others take that of the previous value.
        let as_long = self
            .last_value
            .as_ref()
            .filter(|last| last.len() == value.len());
        let slot = slot_of(value);
        let guess = self.earlier[slot] as usize;
        let is_at_guess = || self.bytes[guess.min(self.bytes.len())..].starts_with(value);
        let may_refer = value.len() >= MIN_EARLIER_LEN && guess <= MAX_EARLIER_OFFSET;
        let start = match as_long {
            Some(last) if guess == last.start && is_at_guess() => {
                self.push_rest(SAME_VALUE, suffix);
                return;
            }
            Some(_) if may_refer && is_at_guess() => {
                self.push_rest(EARLIER_VALUE + (guess >> 8), suffix);
                self.bytes.push(guess as u8);
                guess
            }
            _ => {
                self.push_rest(NEW_VALUE + value.len(), suffix);
                let start = self.bytes.len();
                self.earlier[slot] = start as u32;
                self.bytes.extend_from_slice(value);
                start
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

/// A one-byte hash of a value's first and last eight bytes.
#[inline]
fn slot_of(value: &[u8]) -> usize {
    const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
    let ends = match (value.first_chunk(), value.last_chunk()) {
        (Some(&first), Some(&last)) => {
            u64::from_le_bytes(first) ^ u64::from_le_bytes(last).rotate_left(29)
        }
        _ => value
            .iter()
            .fold(0, |ends, &byte| ends << 8 | u64::from(byte)),
    };
    (ends.wrapping_mul(GOLDEN_RATIO) >> 56) as usize
}

/// An entry's key as it is stored.
#[derive(Debug, PartialEq, Eq)]
pub struct StoredKey<'a> {
    /// How many bytes of the previous key come before `suffix`.
    pub shared: usize,
    pub suffix: &'a [u8],
}

/// The three numbers that start an entry.
struct EntryHeader {
    shared: usize,
    suffix_len: usize,
    code: usize,
    /// The bytes that the three numbers take.
    len: usize,
}

/// A place in a block. The reader holds no borrow, so that it can live beside the block's buffer.
#[derive(Default, Clone)]
pub struct BlockReader {
    /// Where the next entry starts.
    next: usize,
    /// The block's lowest code for a new value, which depends on its format.
    new_value: usize,
    value_start: usize,
    value_len: usize,
    deleted: bool,
}

impl BlockReader {
    /// Moves to the next entry, and returns its key as stored.
    #[inline(always)]
    pub fn step<'a>(&mut self, block: &'a [u8]) -> Result<Option<StoredKey<'a>>, Malformed> {
        self.begin(block);
        self.step_on(block)
    }

    /// At the start of a block, finds out its format and passes over the marker.
    #[inline(always)]
    fn begin(&mut self, block: &[u8]) {
        if self.next == 0 {
            let is_marked = block.first() == Some(&MARKER);
            self.next = if is_marked { 1 } else { 0 };
            self.new_value = if is_marked { NEW_VALUE } else { EARLIER_VALUE };
        }
    }

    /// Like `step`, after `begin`.
    #[inline(always)]
    fn step_on<'a>(&mut self, block: &'a [u8]) -> Result<Option<StoredKey<'a>>, Malformed> {
        let header = match *block.get(self.next..).unwrap_or_default() {
            [] => return Ok(None),
            [shared, suffix_len, code, ..] if shared | suffix_len | code < MORE_BYTES => {
                EntryHeader {
                    shared: shared.into(),
                    suffix_len: suffix_len.into(),
                    code: code.into(),
                    len: 3,
                }
            }
            ref entry => long_header(entry)?,
        };
        let EntryHeader { shared, code, .. } = header;
        let key_start = self.next + header.len;
        let key_end = key_start + header.suffix_len;
        let suffix = block.get(key_start..key_end).ok_or(Malformed)?;

        // The kinds of value follow no pattern, so branches on them would be mispredicted. Instead
        // each kind's numbers are worked out, and those of the wrong kinds are ignored.
        let is_new = code >= self.new_value;
        let is_earlier = (code >= EARLIER_VALUE) & !is_new;
        let low_byte = usize::from(block[key_end.min(block.len() - 1)]);
        let earlier_start = code.wrapping_sub(EARLIER_VALUE) << 8 | low_byte;
        let new_len = code.wrapping_sub(self.new_value);
        let offset_bytes = usize::from(is_earlier);
        self.next = key_end + select_unpredictable(is_new, new_len, offset_bytes);
        self.value_len = select_unpredictable(is_new, new_len, self.value_len);
        let old_start = select_unpredictable(is_earlier, earlier_start, self.value_start);
        self.value_start = select_unpredictable(is_new, key_end, old_start);
        self.deleted = code == DELETED;

        if self.next.max(self.value_start + self.value_len) > block.len() {
            return Err(Malformed);
        }
        Ok(Some(StoredKey { shared, suffix }))
    }

    /// Moves to the next entry, and turns `key` from the last entry's key into this one's. Returns
    /// how many bytes of `key` were kept.
    #[inline(always)]
    pub fn step_key(
        &mut self,
        block: &[u8],
        key: &mut Vec<u8>,
    ) -> Result<Option<usize>, Malformed> {
        let Some(stored) = self.step(block)? else {
            return Ok(None);
        };
        key.truncate(stored.shared);
        let kept = key.len();
        key.extend_from_slice(stored.suffix);
        Ok(Some(kept))
    }

    /// Where the present entry ends.
    pub fn position(&self) -> usize {
        self.next
    }

    /// The present entry's value, or `None` for a deletion.
    #[inline(always)]
    pub fn value<'a>(&self, block: &'a [u8]) -> Option<&'a [u8]> {
        let value = block.get(self.value_start..self.value_start + self.value_len);
        if self.deleted { None } else { value }
    }

    /// From the block's start, moves to the first entry whose key is at least `key`, and returns
    /// whether the two are equal. `passed` gets the value of each entry before that one.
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
        // How many bytes `key` shares with the last entry that was passed.
        let mut matched = 0;
        let mut wanted = rank(0, key);
        // Unlike `self`, a copy stays in registers.
        let mut reader = self.clone();
        reader.begin(block);
        while let Some(StoredKey { shared, suffix }) = reader.step_on(block)? {
            // This one comparison passes over nearly all entries, so its branch is well predicted.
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

/// Orders keys that follow one key: first by sharing more with it, and then by their next byte.
#[inline(always)]
fn rank(shared: usize, suffix: &[u8]) -> i64 {
    /// Above any `next_byte`, so that one shared byte outweighs it.
    const SHARED_WEIGHT: i64 = 512;
    let next_byte = suffix.first().map_or(0, |&byte| i64::from(byte) + 1);
    next_byte - SHARED_WEIGHT * shared as i64
}

/// The length of the longest prefix that `a` and `b` have in common.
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

/// A varint has seven bits in each byte, lowest first.
#[inline]
fn push_varint(out: &mut Vec<u8>, mut number: usize) {
    while number >= usize::from(MORE_BYTES) {
        out.push(number as u8 | MORE_BYTES);
        number >>= 7;
    }
    out.push(number as u8);
}

/// The slow path, for a header in which some number takes several bytes.
#[inline(never)]
fn long_header(entry: &[u8]) -> Result<EntryHeader, Malformed> {
    let mut rest = entry;
    let shared = take_varint(&mut rest)?;
    let suffix_len = take_varint(&mut rest)?;
    let code = take_varint(&mut rest)?;
    Ok(EntryHeader {
        shared,
        suffix_len,
        code,
        len: entry.len() - rest.len(),
    })
}

#[inline]
fn take_varint(bytes: &mut &[u8]) -> Result<usize, Malformed> {
    let mut number = 0;
    for shift in [0, 7, 14, 21, 28] {
        let &byte = bytes.split_off_first().ok_or(Malformed)?;
        number |= usize::from(byte & !MORE_BYTES) << shift;
        if byte < MORE_BYTES {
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

    /// One in five is a deletion, and the others repeat often.
    fn some_value(rng: &mut fastrand::Rng) -> Option<Vec<u8>> {
        if rng.u8(..5) == 0 {
            return None;
        }
        Some(vec![rng.u8(..3); [0, 2, 9, 9, 9][rng.usize(..5)]])
    }

    #[test]
    fn a_seek_agrees_with_an_ordered_map() {
        let mut rng = fastrand::Rng::with_seed(5);
        for max_len in (1..300).step_by(3) {
            let mut map = BTreeMap::new();
            for _ in 0..30 {
                map.insert(text(&mut rng, max_len), some_value(&mut rng));
            }
            let mut writer = BlockWriter::default();
            for (key, value) in &map {
                writer.add(key, value.as_deref());
            }
            let other_keys = (0..30).map(|_| text(&mut rng, max_len));
            for key in map.keys().cloned().chain(other_keys) {
                let mut reader = BlockReader::default();
                let mut passed = 0;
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
        for key in 0..30 {
            writer.add(&[key], Some(&[key % 3; 15]));
        }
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
