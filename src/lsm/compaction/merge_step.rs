//! The one way in which runs are rewritten: a merge of neighbours over a range of keys, in steps.
//!
//! Each step writes a few tables, puts them into the oldest of the runs, and cuts its range out of
//! all of them. So the store is whole after every step, and a merge may stop at any.

use std::ops::RangeInclusive;

use crate::Result;
use crate::lsm::encoding::keys::{KeyRange, separator};
use crate::lsm::encoding::merge::Cursor;
use crate::lsm::run::extents::{self, Run};
use crate::lsm::run::writer::RunWriter;
use crate::lsm::state::State;

pub struct Merge {
    /// The ids of its runs.
    pub runs: RangeInclusive<u64>,
    /// What is left to do.
    pub keys: KeyRange,
}

impl Merge {
    /// Of all runs, which leaves nothing dead in the range.
    pub fn purge(keys: KeyRange) -> Self {
        let runs = 0..=u64::MAX;
        Self { runs, keys }
    }

    pub fn is_done(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn finish(mut self, state: &State) -> Result<()> {
        while !self.is_done() {
            self.step(state)?;
        }
        Ok(())
    }

    pub fn step(&mut self, state: &State) -> Result<()> {
        let runs = state.runs();
        let first = runs.partition_point(|run| run.id > *self.runs.end());
        let last = runs.partition_point(|run| run.id >= *self.runs.start());
        let (inputs, keys) = readable(&runs[first..last], &self.keys);
        let with_data = inputs
            .iter()
            .filter(|run| !run.overlapping(&keys).is_empty());
        // Above a damaged block, rewriting one run alone would change nothing.
        if with_data.count() <= usize::from(inputs.len() < last - first) {
            self.keys.start = keys.end;
            return Ok(());
        }
        let ids = inputs[inputs.len() - 1].id..=inputs[0].id;
        let is_oldest = first + inputs.len() == runs.len();
        let mut entries = extents::merged(inputs, &keys);
        drop(runs);

        // Each step costs several syncs, so steps are larger while the disk has room.
        let (limit, garbage) = (state.table_limit(), state.garbage());
        let budget = (state.free_disk() / 8).min(state.options.write_buffer);
        let most_read = 16 * budget.max(limit.bytes);
        let mut writer = RunWriter::new(&state.context, limit, is_oldest);
        self.keys.start = state.borrow_reserve(budget + 2 * limit.bytes, || {
            let (mut keys, mut read, mut last_read) = (keys, 0, None::<Vec<u8>>);
            while entries.advance()? {
                state.check_open()?;
                let key = entries.key();
                let end = match writer.next_table_at(key) {
                    Some(end) if writer.written_bytes() >= budget => Some(end),
                    _ => last_read.as_deref().map(|last| separator(last, key)),
                };
                if let Some(end) = end {
                    keys.end = end.into();
                    break;
                }
                // So that a step ends even where little is written.
                if read + entries.hidden_bytes() > most_read {
                    last_read = Some(key.into());
                }
                read += entries.entry_bytes();
                writer.add_live(&entries, &*garbage)?;
            }
            drop(entries);
            let mut written = writer.finish(&keys)?;
            state.install(None, |runs| {
                let inputs = runs.iter().filter(|run| ids.contains(&run.id));
                let merged = inputs.flat_map(|run| run.overlapping(&keys));
                let last_commit = merged.map(|extent| extent.last_commit).max();
                for extent in &mut written {
                    extent.last_commit = last_commit.unwrap_or(u64::MAX);
                }
                for run in runs.iter_mut().rev().filter(|run| ids.contains(&run.id)) {
                    run.replace(&keys, written.drain(..));
                }
            })?;
            Ok::<_, crate::Error>(keys.end)
        })?;
        Ok(())
    }
}

/// The runs and the first part of `keys` that can be merged without a damaged block. In such a
/// block's range only newer runs can, since it may hide any entry of the older ones.
fn readable<'a>(runs: &'a [Run], keys: &KeyRange) -> (&'a [Run], KeyRange) {
    let mut keys = keys.clone();
    for (place, run) in runs.iter().enumerate() {
        for lost in run
            .overlapping(&keys)
            .iter()
            .flat_map(extents::Extent::unreadable_ranges)
        {
            if lost.contains(&keys.start) {
                keys.end = keys.end.min(lost.end);
                return (&runs[..place], keys);
            }
            if lost.start > keys.start {
                keys.end = keys.end.min(lost.start);
            }
        }
    }
    (runs, keys)
}
