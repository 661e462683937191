//! How a walk through the keys steps around the ranges of damaged blocks.
//!
//! Both functions take those ranges in order of key and without overlaps, as `unreadable_ranges`
//! gives them.

use crate::lsm::encoding::keys::KeyRange;

/// The part at the start of a range that is all readable or all unreadable.
#[derive(Debug, PartialEq, Eq)]
pub enum Stretch {
    /// It ends with the range, or where damage begins.
    Readable { end: Vec<u8> },
    /// It ends where the damage does, which may be past the end of the range.
    Unreadable { end: Vec<u8> },
}

pub fn first_stretch(unreadable: &[KeyRange], keys: &KeyRange) -> Stretch {
    match next_range(unreadable, &keys.start) {
        Some(range) if range.start <= keys.start => Stretch::Unreadable {
            end: range.end.clone(),
        },
        Some(range) if range.start < keys.end => Stretch::Readable {
            end: range.start.clone(),
        },
        _ => Stretch::Readable {
            end: keys.end.clone(),
        },
    }
}

/// The unreadable range that holds `key`, or else the first one after it.
pub fn next_range<'a>(unreadable: &'a [KeyRange], key: &[u8]) -> Option<&'a KeyRange> {
    unreadable.iter().find(|range| *range.end > *key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stretch_ends_where_damage_begins_or_ends() {
        let unreadable = [vec![2]..vec![4], vec![6]..vec![8]];
        let readable = |end| Stretch::Readable { end: vec![end] };
        let damaged = |end| Stretch::Unreadable { end: vec![end] };
        for (start, end, expected) in [
            (0, 1, readable(1)),
            (0, 9, readable(2)),
            (2, 9, damaged(4)),
            (2, 3, damaged(4)),
            (4, 9, readable(6)),
            (7, 9, damaged(8)),
            (8, 9, readable(9)),
        ] {
            let keys = vec![start]..vec![end];
            assert_eq!(first_stretch(&unreadable, &keys), expected, "{keys:?}");
        }
    }
}
