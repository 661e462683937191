//! Finds the ranges of keys in which much of the data is dead, by looking at random bytes of it.
//!
//! An entry is dead if it is a deletion, is garbage, or is hidden by a newer run. Sampling weighs
//! all of these alike, at a cost that does not grow with the store, and needs nothing stored.

use crate::lsm::encoding::keys::{self, END, KeyRange};
use crate::lsm::run::extents::{self, Extent, Run, Runs};
use crate::lsm::run::lookup::{Wanted, find_each};
use crate::lsm::state::State;
use crate::lsm::{Garbage, Reach};

const SAMPLES: u64 = 4096;
const MIN_SAMPLE_GAP: u64 = 256;

/// The ranges in which dead data is judged and purged: about one table of the oldest run each.
pub fn zones(state: &State, runs: &[Run]) -> Vec<KeyRange> {
    let (mut zones, mut start, mut bytes) = (Vec::new(), Vec::new(), 0);
    let least = state.table_limit().bytes / 2;
    for extent in runs.last().into_iter().flat_map(|run| &run.extents) {
        if bytes >= least {
            let end = extent.keys.start.clone();
            zones.push(std::mem::replace(&mut start, end.clone())..end);
            bytes = 0;
        }
        bytes += extent.bytes();
    }
    zones.push(start..END.into());
    zones
}

/// The ranges that are worth purging. The less room the disk has, the less dead data it takes.
pub fn survey(state: &State) -> Vec<KeyRange> {
    let (runs, garbage, used) = (state.runs(), state.garbage(), state.footprint().table_bytes);
    let one_in = match state.free_disk() {
        0 => 64,
        room if room < used / 2 => 8,
        _ => 3,
    };
    let (zones, lost) = (zones(state, &runs), extents::unreadable_ranges(&runs));
    let mut tallies = vec![(0, 0); zones.len()];
    let gap = (used / SAMPLES).max(MIN_SAMPLE_GAP);
    for (place, run) in runs.iter().enumerate() {
        for extent in run
            .extents
            .iter()
            .take_while(|_| state.check_open().is_ok())
        {
            let first = extent.blocks.start + fastrand::u64(..gap);
            for offset in (first..extent.blocks.end).step_by(gap as usize) {
                if let Some((key, is_dead)) =
                    sample(state, extent, offset, (&runs, place), &*garbage)
                    && !lost.iter().any(|lost| lost.contains(&key))
                    && let Some((all, dead)) =
                        tallies.get_mut(zones.partition_point(|it| it.end <= key))
                {
                    (*all, *dead) = (*all + 1, *dead + u64::from(is_dead));
                }
            }
        }
    }
    let is_wasteful = |&(all, dead): &(u64, u64)| dead > 0 && dead * one_in >= all;
    let wasteful = Vec::from_iter(tallies.iter().map(is_wasteful));
    // Each gap leaves every run with tables to rewrite, so one pass is cheaper than many pieces.
    if 2 * wasteful.iter().filter(|&&is| is).count() > zones.len() {
        return vec![keys::everything()];
    }
    let (mut ranges, mut start) = (Vec::new(), 0);
    for stretch in wasteful.chunk_by(|a, b| a == b) {
        let end = start + stretch.len();
        // A long stretch of dead data ends somewhere inside the zones beside it.
        let margin = usize::from(stretch.len() >= 4);
        let (first, last) = (
            start.saturating_sub(margin),
            (end + margin).min(zones.len()) - 1,
        );
        ranges.extend(stretch[0].then(|| zones[first].start.clone()..zones[last].end.clone()));
        start = end;
    }
    keys::coalesce(ranges)
}

/// The key of the entry at `offset`, and whether that entry is dead. Damage yields no sample.
fn sample(
    state: &State,
    extent: &Extent,
    offset: u64,
    newer: (&Runs, usize),
    garbage: &dyn Garbage,
) -> Option<(Vec<u8>, bool)> {
    let entry = extent.table.entry_at(offset).ok();
    let (key, value) = entry.filter(|(key, _)| extent.keys.contains(key))?;
    let mut is_dead = is_dead(garbage, &key, value.as_deref());
    if !is_dead {
        let wanted = vec![Wanted::new(0, &key, state.context.hash(&key))];
        let hidden = find_each(newer, wanted, Reach::Disk, |_, _| {
            is_dead = true;
            Ok(())
        });
        hidden.ok()?;
    }
    Some((key, is_dead))
}

/// Whether an entry is dead even if no newer one hides it.
pub fn is_dead(garbage: &dyn Garbage, key: &[u8], value: Option<&[u8]>) -> bool {
    garbage.covers(key, key) || value.is_none_or(|value| garbage.has_expired(key, value))
}
