//! The one way in which runs are rewritten: a merge of neighbours over a range of keys, in steps.
//!
//! Each step writes a few tables, puts them into the oldest of the runs, and cuts its range out of
//! all of them. So the store is whole after every step, and a merge may stop after any of them.

use std::ops::RangeInclusive;

use super::describe;
use super::planner::{self, StepBudget};
use super::situation::Merge;
use crate::Result;
use crate::lsm::Garbage;
use crate::lsm::encoding::keys::{KeyRange, separator};
use crate::lsm::encoding::merge::{Cursor, MergingCursor};
use crate::lsm::run::extents::{self, Extent, Run, RunCursor};
use crate::lsm::run::unreadable::{self, Stretch};
use crate::lsm::run::writer::RunWriter;
use crate::lsm::state::TreeState;

/// Takes all the steps of a merge.
pub fn finish(state: &TreeState, mut merge: Merge) -> Result<()> {
    while !merge.is_done() {
        step(state, &mut merge)?;
    }
    Ok(())
}

/// Merges the first part of `merge.keys`, and takes that part off the range.
pub fn step(state: &TreeState, merge: &mut Merge) -> Result<()> {
    let runs = state.runs();
    let inputs = Inputs::choose(&runs, merge);
    if !inputs.are_worth_merging() {
        merge.keys.start = inputs.keys.end;
        return Ok(());
    }
    let run_ids = inputs.run_ids();
    let is_oldest = inputs.reach_oldest_run;
    let entries = extents::merged(inputs.runs, &inputs.keys);
    let mut keys = inputs.keys;
    // From here on only the cursor holds the input tables, so that installing can delete them.
    drop(runs);

    let budget = planner::step_budget(&describe::disk(state));
    let garbage = state.garbage();
    state.borrow_reserve(budget.loan_bytes, || {
        let mut writer = RunWriter::new(&state.context, budget.table_limit, is_oldest);
        if let Some(stop) = copy_live_entries(state, entries, &*garbage, budget, &mut writer)? {
            keys.end = stop;
        }
        let written = writer.finish(&keys)?;
        state.install(None, |runs| replace_inputs(runs, &run_ids, &keys, written))
    })?;
    merge.keys.start = keys.end;
    Ok(())
}

/// What one step may read without meeting a block that is known to be damaged.
struct Inputs<'a> {
    /// Newest first.
    runs: &'a [Run],
    /// The first part of the merge's keys.
    keys: KeyRange,
    /// Whether damage keeps some of the merge's runs out of this step.
    are_above_damage: bool,
    /// Whether the store has no run under these.
    reach_oldest_run: bool,
}

impl<'a> Inputs<'a> {
    /// In a damaged block's range only the newer runs can be merged, since the block may hide any
    /// entry of the older ones.
    fn choose(all_runs: &'a [Run], merge: &Merge) -> Self {
        let first = all_runs.partition_point(|run| run.id > *merge.run_ids.end());
        let end = all_runs.partition_point(|run| run.id >= *merge.run_ids.start());

        let mut keys = merge.keys.clone();
        let mut readable_end = end;
        for (place, run) in (first..).zip(&all_runs[first..end]) {
            let extents = run.overlapping(&keys).iter();
            let ranges: Vec<_> = extents.flat_map(Extent::unreadable_ranges).collect();
            match unreadable::first_stretch(&ranges, &keys) {
                Stretch::Readable { end } => keys.end = end,
                Stretch::Unreadable { end } => {
                    keys.end = keys.end.min(end);
                    readable_end = place;
                    break;
                }
            }
        }
        Self {
            runs: &all_runs[first..readable_end],
            keys,
            are_above_damage: readable_end < end,
            reach_oldest_run: readable_end == all_runs.len(),
        }
    }

    /// Above a damaged block, rewriting one run alone would change nothing.
    fn are_worth_merging(&self) -> bool {
        let has_data = |run: &&Run| !run.overlapping(&self.keys).is_empty();
        let least = if self.are_above_damage { 2 } else { 1 };
        self.runs.iter().filter(has_data).count() >= least
    }

    fn run_ids(&self) -> RangeInclusive<u64> {
        self.runs[self.runs.len() - 1].id..=self.runs[0].id
    }
}

/// Writes what must be kept of `entries`. If the budget ends first, returns the bound at which it
/// stopped: every entry below that bound has been dealt with, and no other.
fn copy_live_entries(
    state: &TreeState,
    mut entries: MergingCursor<RunCursor>,
    garbage: &dyn Garbage,
    budget: StepBudget,
    writer: &mut RunWriter,
) -> Result<Option<Vec<u8>>> {
    let mut read_bytes = 0;
    // Set to the step's last key once the read budget is spent.
    let mut last_key: Option<Vec<u8>> = None;
    while entries.advance()? {
        state.check_open()?;
        let key = entries.key();
        if let Some(next_table) = writer.next_table_at(key)
            && writer.written_bytes() >= budget.write_bytes
        {
            return Ok(Some(next_table.into()));
        }
        // A key that is out of order gives no bound, and goes on to the writer, which refuses it.
        if let Some(last_key) = &last_key
            && key > last_key.as_slice()
        {
            return Ok(Some(separator(last_key, key).into()));
        }

        if read_bytes + entries.hidden_bytes() > budget.read_bytes {
            last_key = Some(key.into());
        }
        read_bytes += entries.entry_bytes();
        writer.add_live(&entries, garbage)?;
    }
    Ok(None)
}

/// Cuts `keys` out of the input runs, and puts the `written` extents into the oldest of them.
fn replace_inputs(
    runs: &mut [Run],
    run_ids: &RangeInclusive<u64>,
    keys: &KeyRange,
    mut written: Vec<Extent>,
) {
    let inputs = runs.iter().filter(|run| run_ids.contains(&run.id));
    let replaced = inputs.flat_map(|run| run.overlapping(keys));
    let last_commit = replaced.map(|extent| extent.last_commit).max();
    for extent in &mut written {
        extent.last_commit = last_commit.unwrap_or(u64::MAX);
    }

    // Oldest first: that run takes all of `written`, and the others get nothing.
    for run in runs.iter_mut().rev() {
        if run_ids.contains(&run.id) {
            run.replace(keys, std::mem::take(&mut written));
        }
    }
}
