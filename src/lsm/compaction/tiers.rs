//! Which runs to merge so that they stay few.

use std::ops::Range;

/// Fewer runs than this are not worth merging.
pub const WIDTH: usize = 4;

/// The width while flushes follow each other closely, so that a bulk load rewrites its keys less.
pub const BULK_WIDTH: usize = 8;

/// Picks at least `least_width` neighbours to merge, from sizes listed newest first. A run that has
/// nothing to give has the size 0, and does not count towards the width. The newest run of a group
/// counts as at least `least_size`.
///
/// A run joins the newer ones once they together are about its size. So a key is rewritten once
/// for each doubling of the store, at most, and the number of runs grows as slowly.
pub fn choose(sizes: &[u64], least_size: u64, least_width: usize) -> Option<Range<usize>> {
    for start in 0..sizes.len() {
        let mut total = sizes[start].max(least_size);
        let mut end = start + 1;
        while end < sizes.len() && sizes[end] <= total + total / 4 {
            total += sizes[end];
            end += 1;
        }
        let width = sizes[start..end].iter().filter(|&&size| size > 0).count();
        if width >= least_width {
            return Some(start..end);
        }
    }
    None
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
            while let Some(range) = choose(&sizes, 0, WIDTH) {
                let merged: u64 = sizes[range.clone()].iter().sum();
                sizes.splice(range, [merged]);
                rewritten += merged;
            }
            assert!(sizes.len() <= 16, "{sizes:?}");
        }
        assert!(rewritten <= 7 * flushed, "{rewritten} for {flushed}");
    }

    #[test]
    fn runs_with_nothing_to_give_neither_cause_nor_stop_a_merge() {
        assert_eq!(choose(&[5, 0, 0, 0, 5, 5], 0, WIDTH), None);
        assert_eq!(choose(&[5, 5, 0, 5, 5, 99], 0, WIDTH), Some(0..5));
    }
}
