//! Finds the ranges of keys in which much of the data is dead, by looking at random bytes of it.
//!
//! An entry is dead if it is a deletion, is garbage, or is hidden by a newer run. Sampling weighs
//! all of these alike, at a cost that does not grow with the store, and needs nothing stored.

use crate::lsm::encoding::keys::{self, END, KeyRange};
use crate::lsm::run::extents::{self, Extent, Run, Runs};
use crate::lsm::run::lookup::{Wanted, find_each};
use crate::lsm::state::TreeState;
use crate::lsm::{Garbage, Reach};

const SAMPLES: u64 = 4096;
/// Each sample reads a block, so long blocks get fewer samples: about this many bytes in all.
const SAMPLED_BYTES: u64 = 64 << 20;
/// The least distance between two samples, in bytes.
const MIN_SAMPLE_GAP: u64 = 256;
/// This many wasteful zones in a row are purged together with the zone on either side.
const LONG_STRETCH: usize = 4;

/// The ranges in which dead data is judged and purged: about one table of the oldest run each.
/// Together they cover all keys.
pub fn zones(state: &TreeState, runs: &[Run]) -> Vec<KeyRange> {
    let Some(oldest) = runs.last() else {
        return vec![keys::everything()];
    };
    let least_bytes = state.table_limit().bytes / 2;
    let mut zones = Vec::new();
    let mut start = Vec::new();
    let mut bytes = 0;
    for extent in &oldest.extents {
        if bytes >= least_bytes {
            zones.push(start..extent.keys.start.clone());
            start = extent.keys.start.clone();
            bytes = 0;
        }
        bytes += extent.bytes();
    }
    zones.push(start..END.into());
    zones
}

/// The ranges to purge. A zone is wasteful if one in `dead_one_in` of its bytes seems dead.
pub fn wasteful_ranges(state: &TreeState, dead_one_in: u64) -> Vec<KeyRange> {
    let runs = state.runs();
    let zones = zones(state, &runs);
    let is_wasteful: Vec<bool> = sample_zones(state, &runs, &zones)
        .iter()
        .map(|samples| samples.dead > 0 && samples.dead.saturating_mul(dead_one_in) >= samples.all)
        .collect();
    join_zones(&zones, &is_wasteful)
}

/// The bytes that a zone's samples stand for.
#[derive(Clone, Copy, Default)]
struct ZoneSamples {
    all: u64,
    dead: u64,
}

/// Samples every extent at even gaps from a random start, and counts the samples of each zone.
fn sample_zones(state: &TreeState, runs: &Runs, zones: &[KeyRange]) -> Vec<ZoneSamples> {
    let garbage = state.garbage();
    let unreadable = extents::unreadable_ranges(runs);
    let table_bytes = state.footprint().table_bytes;

    let mut counts = vec![ZoneSamples::default(); zones.len()];
    for (newer_runs, run) in runs.iter().enumerate() {
        for extent in &run.extents {
            if !state.is_open() {
                return counts;
            }
            let affordable = SAMPLED_BYTES / extent.table.meta.longest_block.max(1);
            let gap = (table_bytes / affordable.clamp(1, SAMPLES)).max(MIN_SAMPLE_GAP);
            let first = extent.blocks.start + fastrand::u64(..gap);
            for offset in (first..extent.blocks.end).step_by(gap as usize) {
                let Some(sample) = sample(state, extent, offset, runs, newer_runs, &*garbage)
                else {
                    continue;
                };
                if unreadable.iter().any(|range| range.contains(&sample.key)) {
                    continue;
                }
                let zone = zones.partition_point(|zone| zone.end <= sample.key);
                if let Some(count) = counts.get_mut(zone) {
                    count.all += gap;
                    if sample.is_dead {
                        count.dead += gap;
                    }
                }
            }
        }
    }
    counts
}

/// Joins the wasteful zones into ranges to purge.
fn join_zones(zones: &[KeyRange], is_wasteful: &[bool]) -> Vec<KeyRange> {
    // Each gap between purges leaves every run with cut tables to rewrite, so if most zones are
    // wasteful, one pass over everything is cheaper.
    let wasteful_zones = is_wasteful.iter().filter(|&&is| is).count();
    if 2 * wasteful_zones > zones.len() {
        return vec![keys::everything()];
    }

    let mut ranges = Vec::new();
    let mut start = 0;
    for stretch in is_wasteful.chunk_by(|a, b| a == b) {
        let end = start + stretch.len();
        if is_wasteful[start] {
            // A long stretch of dead data ends somewhere inside the zones beside it.
            let margin = if stretch.len() >= LONG_STRETCH { 1 } else { 0 };
            let first = start.saturating_sub(margin);
            let last = (end + margin).min(zones.len()) - 1;
            ranges.push(zones[first].start.clone()..zones[last].end.clone());
        }
        start = end;
    }
    keys::coalesce(ranges)
}

struct SampledEntry {
    key: Vec<u8>,
    is_dead: bool,
}

/// The entry at `offset` in the extent's table, which the first `newer_runs` of `runs` may hide.
/// Damage yields no sample, nor does an entry that was cut off the extent.
fn sample(
    state: &TreeState,
    extent: &Extent,
    offset: u64,
    runs: &Runs,
    newer_runs: usize,
    garbage: &dyn Garbage,
) -> Option<SampledEntry> {
    let (key, value) = extent.table.entry_at(offset).ok()?;
    if !extent.keys.contains(&key) {
        return None;
    }
    let mut is_dead = is_dead(garbage, &key, value.as_deref());
    if !is_dead {
        let wanted = vec![Wanted::new(0, &key, state.context.hash(&key))];
        let found_newer = |_, _: Option<&[u8]>| {
            is_dead = true;
            Ok(())
        };
        find_each(runs, newer_runs, wanted, Reach::Disk, found_newer).ok()?;
    }
    Some(SampledEntry { key, is_dead })
}

/// Whether an entry is dead even if no newer one hides it.
pub fn is_dead(garbage: &dyn Garbage, key: &[u8], value: Option<&[u8]>) -> bool {
    garbage.covers(key, key) || value.is_none_or(|value| garbage.has_expired(key, value))
}
