//! Chooses the compactor's next job. Everything here is a pure function of a [`Situation`], and
//! the rules for a full or tight disk are all here. Only the size of tables is left to `TableLimit`.
//!
//! The compactor works in *rounds*. A round passes through the [`Stage`]s in order and does at most
//! one job in each, so a small merge never waits for the whole of a large one.

use super::situation::{Disk, ExtentFacts, Merge, RunFacts, Situation, TableHealth};
use super::tiers;
use crate::lsm::encoding::keys::{self, KeyRange};
use crate::lsm::run::writer::TableLimit;

#[cfg(test)]
mod tests;

/// The disk is ample if it has space for more than this many memtables, and this many tables.
const AMPLE_UNITS: u64 = 16;

/// A tier merge of at most this many tables' worth is finished at once.
const SMALL_TIER_TABLES: u64 = 2;

/// In choosing a tier, a run counts as at least `write_buffer` divided by this.
const LEAST_RUN_DIVISOR: u64 = 128;

/// A table with a damaged block is copied only if the free disk exceeds the tables' size divided
/// by this.
const SPARE_COPY_DIVISOR: u64 = 8;

/// A step's write budget is at most the free disk divided by this.
const STEP_DIVISOR: u64 = 8;

/// A step writes tables so small that the room for merges has space for this many.
const TABLES_PER_ROOM: u64 = 3;

/// A step may read this many times as much as it may write.
const READS_PER_WRITE: u64 = 16;

/// The stages of a round, in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Garbage,
    Readers,
    Survey,
    NewMerge,
    Tiers,
    Purge,
    Scrub,
    /// No job is left.
    End,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CompactionJob {
    /// Delete, unread, the extents that hold only garbage.
    DropGarbage,
    /// Pause, so that readers can let go of replaced tables.
    WaitForReaders,
    /// Sample the runs, and queue a purge of each range where one sample in `dead_one_in` is dead.
    Survey { dead_one_in: u64 },
    /// Rewrite one extent, to its end.
    Rewrite(Merge),
    /// Do a small tier merge, to its end.
    MergeSmallTier(Merge),
    /// Add a large tier merge to those under way.
    BeginTier(Merge),
    /// Take a step of each of the `count` newest tier merges, side by side.
    StepTiers { count: usize },
    /// Take a step of the purge under way.
    StepPurge,
    /// Take a step of the scrub.
    StepScrub,
}

impl CompactionJob {
    /// The stage at which the round goes on after this job. `None` starts a new round at once:
    /// after a whole merge, for example, another may be due before anything else.
    pub fn next_stage(&self) -> Option<Stage> {
        match self {
            Self::DropGarbage => Some(Stage::Readers),
            Self::Survey { .. } => Some(Stage::NewMerge),
            Self::BeginTier(_) => Some(Stage::Tiers),
            Self::StepTiers { .. } => Some(Stage::Purge),
            Self::StepPurge => Some(Stage::Scrub),
            Self::StepScrub => Some(Stage::End),
            Self::WaitForReaders | Self::Rewrite(_) | Self::MergeSmallTier(_) => None,
        }
    }
}

/// The first job that is due at the stage `from` or a later one.
pub fn next_job(now: &Situation<'_>, from: Stage) -> Option<CompactionJob> {
    if from <= Stage::Garbage && extents(now).any(|extent| extent.is_garbage) {
        return Some(CompactionJob::DropGarbage);
    }
    if from <= Stage::Readers && must_wait_for_readers(&now.disk) {
        return Some(CompactionJob::WaitForReaders);
    }
    let may_read_all_runs = !now.crowding.is_over_limit();
    if from <= Stage::Survey && may_read_all_runs && is_survey_due(now) {
        let dead_one_in = dead_share_worth_purging(&now.disk);
        return Some(CompactionJob::Survey { dead_one_in });
    }
    if from <= Stage::NewMerge
        && let Some(job) = next_rewrite(now).or_else(|| next_tier(now))
    {
        return Some(job);
    }
    if from <= Stage::Tiers
        && let count @ 1.. = tiers_to_step(now)
    {
        return Some(CompactionJob::StepTiers { count });
    }
    if from <= Stage::Purge && may_read_all_runs && now.purge.is_some() {
        return Some(CompactionJob::StepPurge);
    }
    if from <= Stage::Scrub && may_read_all_runs && now.purge.is_none() && now.is_scrub_due {
        return Some(CompactionJob::StepScrub);
    }
    None
}

/// The reserve covers a merge only if each step's inputs are deleted before the next step.
pub fn must_wait_for_readers(disk: &Disk) -> bool {
    disk.is_full() && disk.has_retired_tables
}

/// On a full disk, a survey that is wanted waits for no pause.
pub fn is_survey_urgent(wants_survey: bool, disk: &Disk) -> bool {
    wants_survey && disk.is_full()
}

fn is_survey_due(now: &Situation<'_>) -> bool {
    let is_due = now.wants_survey && now.is_survey_pause_over;
    now.purge.is_none() && (is_due || is_survey_urgent(now.wants_survey, &now.disk))
}

/// A range is purged if one in this many of its bytes is dead. The fuller the disk, the less dead
/// data is tolerated.
pub fn dead_share_worth_purging(disk: &Disk) -> u64 {
    if disk.is_running_out {
        u64::MAX
    } else if disk.is_full() {
        64
    } else if disk.free_bytes < disk.table_bytes / 2 {
        8
    } else {
        3
    }
}

/// A rewrite of the first extent that needs one, in the newest run that has such an extent.
fn next_rewrite(now: &Situation<'_>) -> Option<CompactionJob> {
    for run in &now.runs {
        if let Some(extent) = run.extents.iter().find(|it| needs_rewrite(it, now)) {
            return Some(CompactionJob::Rewrite(Merge {
                run_ids: run.id..=run.id,
                keys: extent.keys.clone(),
            }));
        }
    }
    None
}

fn needs_rewrite(extent: &ExtentFacts<'_>, now: &Situation<'_>) -> bool {
    match extent.table {
        TableHealth::Sound => extent.is_cut && !is_about_to_be_merged(&extent.keys.start, now),
        TableHealth::DamagedMetadata => true,
        TableHealth::DamagedBlocks => {
            // The damaged table stays on the disk for a repair, beside the copy of its sound parts.
            let can_afford_copy = now.disk.free_bytes > now.disk.table_bytes / SPARE_COPY_DIVISOR;
            let is_wholly_unreadable = extent.unreadable.contains(extent.keys);
            can_afford_copy && !is_wholly_unreadable
        }
    }
}

/// Whether a merge will go on from `key`, and so use up a cut extent that starts there. The scrub
/// is slow, so a full disk does not wait for the purge that it may ask for.
fn is_about_to_be_merged(key: &[u8], now: &Situation<'_>) -> bool {
    let mut under_way = now.tiers.iter().chain(now.purge);
    under_way.any(|merge| merge.keys.start == key)
        || (now.scrub_frontier == Some(key) && !now.disk.is_full())
}

/// A new tier merge, among the runs that are newer than those of every tier merge under way.
fn next_tier(now: &Situation<'_>) -> Option<CompactionJob> {
    let unreadable = extents(now).flat_map(|extent| extent.unreadable.iter().cloned());
    let unreadable = keys::coalesce(unreadable.collect());
    let newest_busy_run = now.tiers.last().map(|tier| *tier.run_ids.end());
    let mut sizes = Vec::new();
    let mut is_above_damage = true;
    for run in &now.runs {
        if newest_busy_run.is_some_and(|busy| run.id <= busy) {
            break;
        }
        is_above_damage &= run.extents.iter().all(|it| it.unreadable.is_empty());
        // The runs above all damage can be merged with each other in any range.
        let stuck = if is_above_damage {
            &[]
        } else {
            &unreadable[..]
        };
        sizes.push(movable_bytes(run, stuck));
    }

    // Runs that wait for a wider merge take up disk.
    let width = if now.is_bulk_load && is_ample(&now.disk) {
        tiers::BULK_WIDTH
    } else {
        tiers::WIDTH
    };
    let least_size = now.disk.options.write_buffer / LEAST_RUN_DIVISOR;
    // No merge takes so many runs that those above it have no room to form another.
    let most_width = (now.crowding.limit / 2).min(tiers::MOST_WIDTH);
    let group = match tiers::choose(&sizes, least_size, width.min(most_width)..=most_width) {
        Some(group) => group,
        None if now.crowding.is_near_limit() => tiers::cheapest(&sizes)?,
        None => return None,
    };

    let merge = Merge {
        run_ids: now.runs[group.end - 1].id..=now.runs[group.start].id,
        keys: keys::everything(),
    };
    let bytes: u64 = sizes[group].iter().sum();
    if bytes <= SMALL_TIER_TABLES * table_limit(&now.disk).bytes {
        Some(CompactionJob::MergeSmallTier(merge))
    } else {
        Some(CompactionJob::BeginTier(merge))
    }
}

/// The size of a run without the extents that damage keeps in place. It is 0 only if all are such.
fn movable_bytes(run: &RunFacts<'_>, unreadable: &[KeyRange]) -> u64 {
    let is_stuck = |keys| unreadable.iter().any(|range| keys::is_within(keys, range));
    let movable = run.extents.iter().filter(|extent| !is_stuck(extent.keys));
    movable.map(|extent| extent.bytes.max(1)).sum()
}

/// How many of the tier merges under way take a step now. Each merge that steps needs disk space,
/// so on a full disk a purge goes on alone.
fn tiers_to_step(now: &Situation<'_>) -> usize {
    let most = if now.disk.is_full() && now.purge.is_some() && !now.crowding.is_over_limit() {
        0
    } else if is_ample(&now.disk) {
        now.disk.options.threads
    } else {
        1
    };
    now.tiers.len().min(most)
}

/// How much one step of a merge may do.
#[derive(Clone, Copy)]
pub struct StepBudget {
    pub table_limit: TableLimit,
    /// The step ends with the first table that brings its output to this size.
    pub write_bytes: u64,
    /// The step also ends after reading this much, so that it ends where little is written.
    pub read_bytes: u64,
    /// What the step borrows from the reserve.
    pub loan_bytes: u64,
}

/// Each step costs several syncs, so steps are larger while the disk has space.
pub fn step_budget(disk: &Disk) -> StepBudget {
    let table_limit = table_limit(disk).at_most(disk.merge_room / TABLES_PER_ROOM);
    let write_bytes = (disk.free_bytes / STEP_DIVISOR).min(disk.options.write_buffer);
    StepBudget {
        table_limit,
        write_bytes,
        read_bytes: READS_PER_WRITE * write_bytes.max(table_limit.bytes),
        // The last table goes past the budget, and is itself somewhat larger than its limit.
        loan_bytes: write_bytes + 2 * table_limit.bytes,
    }
}

/// Whether the disk has space for several merges at once, and for runs that wait to be merged.
fn is_ample(disk: &Disk) -> bool {
    let unit = disk.options.write_buffer.max(table_limit(disk).bytes);
    disk.free_bytes > AMPLE_UNITS * unit
}

fn table_limit(disk: &Disk) -> TableLimit {
    TableLimit::new(disk.table_bytes, disk.free_bytes, disk.options)
}

fn extents<'a>(now: &'a Situation<'_>) -> impl Iterator<Item = &'a ExtentFacts<'a>> {
    now.runs.iter().flat_map(|run| &run.extents)
}
