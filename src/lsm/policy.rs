//! When tables are merged.

use std::ops::Range;
use std::sync::Arc;

use super::sstable::SsTable;

/// Fewer tables than this are not worth merging.
const COMPACTION_WIDTH: usize = 4;

/// How many entries the tables have, and how many of them are deletions.
pub fn entries_and_deletions(tables: &[Arc<SsTable>]) -> (u64, u64) {
    let add = |sum: (u64, u64), table: &Arc<SsTable>| {
        (sum.0 + table.entry.entries, sum.1 + table.entry.deletions)
    };
    tables.iter().fold((0, 0), add)
}

/// Whether about a quarter of the keys are gone, which makes it worth rewriting all of them.
pub fn is_wasteful((entries, deletions): (u64, u64)) -> bool {
    deletions > 0 && deletions * 5 >= entries
}

/// Picks neighbours to merge, from sizes listed newest first; `None` is a table in a compaction.
/// Together they are no larger than `room`.
///
/// A table joins the newer ones once they together are about its size. So a key is rewritten once
/// for each doubling of the store, at most, and the number of tables grows as slowly.
pub fn choose_compaction(sizes: &[Option<u64>], room: u64) -> Option<Range<usize>> {
    (0..sizes.len()).find_map(|start| {
        let mut total = sizes[start]?;
        let joins = |size: &&Option<u64>| {
            size.filter(|&size| size <= total + total / 4 && total + size <= room)
                .inspect(|size| total += size)
                .is_some()
        };
        let width = 1 + sizes[start + 1..].iter().take_while(joins).count();
        (width >= COMPACTION_WIDTH).then_some(start..start + width)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_stay_few_and_keys_are_rewritten_seldom() {
        let (mut sizes, mut flushed, mut rewritten) = (Vec::new(), 0, 0);
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let size = if rng.u8(..) < 20 {
                rng.u64(1..100)
            } else {
                rng.u64(95..105)
            };
            sizes.insert(0, Some(size));
            flushed += size;
            while let Some(range) = choose_compaction(&sizes, u64::MAX) {
                let merged: u64 = sizes[range.clone()].iter().flatten().sum();
                sizes.splice(range, [Some(merged)]);
                rewritten += merged;
            }
            assert!(sizes.len() <= 16, "{sizes:?}");
        }
        assert!(rewritten <= 7 * flushed, "{rewritten} for {flushed}");
    }

    #[test]
    fn a_merge_never_spans_a_busy_table() {
        assert_eq!(
            choose_compaction(&[Some(1), Some(1), None, Some(1), Some(1)], 9),
            None
        );
    }

    #[test]
    fn small_tables_are_still_merged_when_the_disk_has_no_room_for_all() {
        let sizes = [10, 10, 10, 10, 40, 80].map(Some);
        assert_eq!(choose_compaction(&sizes, 160), Some(0..6));
        assert_eq!(choose_compaction(&sizes, 100), Some(0..5));
        assert_eq!(choose_compaction(&sizes, 39), None);
    }
}
