//! Which runs to merge so that they stay few.

use std::ops::{Range, RangeInclusive};

/// Fewer runs than this are not worth merging.
pub const WIDTH: usize = 4;

/// The width while flushes follow each other closely, so that a bulk load rewrites its keys less.
pub const BULK_WIDTH: usize = 8;

/// A merge holds a block of each of its runs in memory.
pub const MOST_WIDTH: usize = 16;

/// Picks a number of neighbours within `widths` to merge, from sizes listed newest first. A run that has
/// nothing to give has the size 0, and does not count towards the width. The newest run of a group
/// counts as at least `least_size`.
///
/// A run joins the newer ones once they together are about its size. So a key is rewritten once
/// for each doubling of the store, at most, and the number of runs grows as slowly.
pub fn choose(
    sizes: &[u64],
    least_size: u64,
    widths: RangeInclusive<usize>,
) -> Option<Range<usize>> {
    for start in 0..sizes.len() {
        let mut total = sizes[start].max(least_size);
        let mut end = start + 1;
        let width = |end| sizes[start..end].iter().filter(|&&size| size > 0).count();
        while end < sizes.len() && sizes[end] <= total + total / 4 && width(end) < *widths.end() {
            total += sizes[end];
            end += 1;
        }
        if widths.contains(&width(end)) {
            return Some(start..end);
        }
    }
    None
}

/// The `WIDTH` neighbours that are smallest together, and all have something to give.
pub fn cheapest(sizes: &[u64]) -> Option<Range<usize>> {
    let groups = sizes.windows(WIDTH).enumerate();
    let movable = groups.filter(|(_, group)| !group.contains(&0));
    let (start, _) = movable.min_by_key(|(_, group)| group.iter().sum::<u64>())?;
    Some(start..start + WIDTH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_stay_few_and_keys_are_rewritten_seldom() {
        let mut sizes = Vec::new();
        let mut flushed = 0;
        let mut rewritten = 0;
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let size = if rng.u8(..) < 20 {
                rng.u64(1..100)
            } else {
                rng.u64(95..105)
            };
            sizes.insert(0, size);
            flushed += size;
            while let Some(range) = choose(&sizes, 0, WIDTH..=MOST_WIDTH) {
                let merged: u64 = sizes[range.clone()].iter().sum();
                sizes.splice(range, [merged]);
                rewritten += merged;
            }
            assert!(sizes.len() <= 16, "{sizes:?}");
        }
        assert!(rewritten <= 7 * flushed, "{rewritten} for {flushed}");
    }

    #[test]
    fn a_merge_has_a_bounded_width_and_one_is_found_among_any_sizes() {
        assert_eq!(
            choose(&[5; 700], 0, WIDTH..=MOST_WIDTH),
            Some(0..MOST_WIDTH)
        );
        let unlike = [900, 1, 3, 9, 27, 81];
        assert_eq!(choose(&unlike[1..], 0, WIDTH..=MOST_WIDTH), None);
        assert_eq!(cheapest(&unlike), Some(1..5));
    }

    #[test]
    fn runs_with_nothing_to_give_neither_cause_nor_stop_a_merge() {
        assert_eq!(choose(&[5, 0, 0, 0, 5, 5], 0, WIDTH..=MOST_WIDTH), None);
        assert_eq!(
            choose(&[5, 5, 0, 5, 5, 99], 0, WIDTH..=MOST_WIDTH),
            Some(0..5)
        );
    }
}
