//! A run: tables whose keys follow on from each other, and the rule for which runs to merge.

use std::ops::Range;
use std::sync::Arc;

use super::Slice;
use super::merge::Source;
use super::table::Table;
use crate::Result;

/// Fewer runs than this are not worth merging.
const MERGE_WIDTH: usize = 4;

/// Never empty.
pub struct Run(pub Vec<Arc<Table>>);

impl Run {
    pub fn get(&self, key: &[u8], filter_hash: u64) -> Result<Option<Option<Slice>>> {
        // The last table needs no comparison here, which spares most runs all of them.
        let at = self.0[..self.0.len() - 1].partition_point(|table| table.last_key() < key);
        self.0[at].get(key, filter_hash)
    }

    /// Its items from `from` on, through the last table that has keys with the prefix.
    pub fn scan(&self, prefix: &[u8], from: &[u8]) -> Source {
        let tables = self.0.iter().filter(|table| {
            let first = table.first_key();
            table.last_key() >= from && (first <= from || first.starts_with(prefix))
        });
        let (tables, from) = (tables.cloned().collect::<Vec<_>>(), Slice::from(from));
        Box::new(tables.into_iter().flat_map(move |table| table.scan(&from)))
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|table| table.entry.bytes).sum()
    }

    /// Names it among the runs of a store.
    pub fn id(&self) -> u64 {
        self.0[0].entry.id
    }
}

/// How many items the runs have, and how many of them are deletions.
pub fn items_and_deletes(runs: &[Arc<Run>]) -> (u64, u64) {
    let tables = runs
        .iter()
        .flat_map(|run| &run.0)
        .map(|table| table.items_and_deletes());
    tables.fold((0, 0), |sum, table| (sum.0 + table.0, sum.1 + table.1))
}

/// Whether about a quarter of the keys are gone, which makes it worth rewriting all of them.
pub fn is_wasteful((items, deletes): (u64, u64)) -> bool {
    deletes > 0 && deletes * 5 >= items
}

/// Picks neighbours to merge, from sizes listed newest first; `None` is a run that is not free.
///
/// A run joins the newer ones once they together are about its size. So a key is rewritten once for
/// each doubling of the store, at most, and the number of runs grows as slowly.
pub fn choose_merge(sizes: &[Option<u64>]) -> Option<Range<usize>> {
    (0..sizes.len()).find_map(|start| {
        let mut total = sizes[start]?;
        let joins = |size: &&Option<u64>| {
            size.filter(|&size| size <= total + total / 4)
                .inspect(|size| total += size)
                .is_some()
        };
        let width = 1 + sizes[start + 1..].iter().take_while(joins).count();
        (width >= MERGE_WIDTH).then_some(start..start + width)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_stay_few_and_keys_are_rewritten_seldom() {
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
            while let Some(range) = choose_merge(&sizes) {
                let merged: u64 = sizes[range.clone()].iter().flatten().sum();
                sizes.splice(range, [Some(merged)]);
                rewritten += merged;
            }
            assert!(sizes.len() <= 16, "{sizes:?}");
        }
        assert!(rewritten <= 7 * flushed, "{rewritten} for {flushed}");
    }

    #[test]
    fn a_merge_never_spans_a_busy_run() {
        assert_eq!(
            choose_merge(&[Some(1), Some(1), None, Some(1), Some(1)]),
            None
        );
    }
}
