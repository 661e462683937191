//! The order of keys: bounds between them, ranges of them, and digits to sort them by.

use std::cmp::{max, min};
use std::ops::Range;

use super::block::shared_len;

pub type KeyRange = Range<Vec<u8>>;

/// A bound above every key, since none starts with this byte.
pub const END: &[u8] = &[255];

/// A bound that need not be tight is cut to this length, as tables and manifests have many of them.
pub const EDGE_BYTES: usize = 64;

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

/// The shortest prefix of `next` that is above `last`.
pub fn separator<'a>(last: &[u8], next: &'a [u8]) -> &'a [u8] {
    &next[..next.len().min(shared_len(last, next) + 1)]
}

/// How many bytes of a key one [`digit`] holds.
pub const DIGIT_BYTES: usize = 7;

/// A number that sorts like the key: its first seven bytes, and then its length, up to eight.
/// Two keys with the same digit are equal, unless [`goes_on`] is true of it.
#[inline]
pub fn digit(key: &[u8]) -> u64 {
    if let Some(&bytes) = key.first_chunk() {
        return u64::from_be_bytes(bytes) & !0xff | 8;
    }
    let mut digit = key.len() as u64;
    for (nth, &byte) in key.iter().enumerate() {
        digit |= u64::from(byte) << (8 * (DIGIT_BYTES - nth));
    }
    digit
}

/// Whether the keys with this digit have more bytes than it holds.
#[inline]
pub fn goes_on(digit: u64) -> bool {
    usize::from(digit as u8) > DIGIT_BYTES
}

/// The keys that are in both ranges, unless there are none.
pub fn overlap(a: &KeyRange, b: &KeyRange) -> Option<KeyRange> {
    let start = max(&a.start, &b.start);
    let end = min(&a.end, &b.end);
    if start >= end {
        return None;
    }
    Some(start.clone()..end.clone())
}

/// Cuts `keys` into at most `parts` ranges with about as many of the `sample` in each.
pub fn divide(keys: &KeyRange, mut sample: Vec<&[u8]>, parts: usize) -> Vec<KeyRange> {
    sample.retain(|&key| *keys.start < *key && *key < *keys.end);
    sample.sort_unstable();

    let mut bounds = vec![&keys.start[..]];
    for nth in 1..parts {
        if let Some(cut) = sample.get(nth * sample.len() / parts) {
            bounds.push(cut);
        }
    }
    bounds.push(&keys.end);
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
