//! Ranges of keys.

use std::ops::Range;

use super::block::shared_len;

pub type KeyRange = Range<Vec<u8>>;

/// Above every key.
pub const END: &[u8] = &[255];

pub fn everything() -> KeyRange {
    Vec::new()..END.into()
}

/// The least key above `key`.
pub fn successor(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// The least key above all that start with `prefix`.
pub fn past_prefix(prefix: &[u8]) -> Vec<u8> {
    match prefix.iter().rposition(|&byte| byte < 255) {
        Some(last) => [&prefix[..last], &[prefix[last] + 1]].concat(),
        None => END.into(),
    }
}

/// The shortest start of `next` that is above `last`.
pub fn separator<'a>(last: &[u8], next: &'a [u8]) -> &'a [u8] {
    &next[..next.len().min(shared_len(last, next) + 1)]
}

pub const DIGIT_BYTES: usize = 7;

/// A key's first seven bytes and its length, up to eight, as a number that sorts like the key.
/// Two keys with one digit are equal, unless its last byte is 8.
#[inline]
pub fn digit(key: &[u8]) -> u64 {
    match key.first_chunk() {
        Some(&bytes) => u64::from_be_bytes(bytes) & !0xff | 8,
        None => {
            let bytes =
                (key.iter().zip((0..64).step_by(8).rev())).map(|(&b, up)| u64::from(b) << up);
            bytes.sum::<u64>() | key.len() as u64
        }
    }
}

pub fn overlap(a: &KeyRange, b: &KeyRange) -> Option<KeyRange> {
    let (start, end) = ((&a.start).max(&b.start), (&a.end).min(&b.end));
    (start < end).then(|| start.clone()..end.clone())
}

/// Cuts `keys` into at most `parts` ranges with about as many of the `sample` in each.
pub fn divide(keys: &KeyRange, mut sample: Vec<&[u8]>, parts: usize) -> Vec<KeyRange> {
    sample.retain(|&key| *keys.start < *key && *key < *keys.end);
    sample.sort_unstable();
    let cuts = (1..parts).filter_map(|nth| sample.get(nth * sample.len() / parts).copied());
    let mut bounds = Vec::from_iter(
        [&keys.start[..]]
            .into_iter()
            .chain(cuts)
            .chain([&keys.end[..]]),
    );
    bounds.dedup();
    bounds
        .windows(2)
        .map(|pair| pair[0].into()..pair[1].into())
        .collect()
}

pub fn is_within(inner: &KeyRange, outer: &KeyRange) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// Sorts ranges, and joins those that touch.
pub fn coalesce(mut ranges: Vec<KeyRange>) -> Vec<KeyRange> {
    ranges.sort_by(|a, b| a.start.cmp(&b.start));
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches && next.end > last.end {
            last.end = std::mem::take(&mut next.end);
        }
        touches
    });
    ranges
}
