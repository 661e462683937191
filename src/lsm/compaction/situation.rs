//! All that the planner knows, as plain data: no locks, files, clock or tables.

use std::ops::RangeInclusive;

use super::crowding::Crowding;
use crate::lsm::LsmOptions;
use crate::lsm::encoding::keys::KeyRange;

/// The store and the compactor at one instant.
pub struct Situation<'a> {
    /// Newest first.
    pub runs: Vec<RunFacts<'a>>,
    pub crowding: Crowding,
    pub disk: Disk,
    /// The tier merges under way. Each one's runs are newer than those of the one before.
    pub tiers: &'a [Merge],
    /// The purge under way. Any others wait behind it.
    pub purge: Option<&'a Merge>,
    /// The key at which the scrub is likely to ask for its next purge.
    pub scrub_frontier: Option<&'a [u8]>,
    pub is_scrub_due: bool,
    /// Whether a survey may find more than the last one did.
    pub wants_survey: bool,
    /// Whether the pause that follows a survey is over.
    pub is_survey_pause_over: bool,
    /// Whether the last flush was so recent that more are likely to follow.
    pub is_bulk_load: bool,
}

pub struct RunFacts<'a> {
    pub id: u64,
    /// In order of key.
    pub extents: Vec<ExtentFacts<'a>>,
}

pub struct ExtentFacts<'a> {
    pub keys: &'a KeyRange,
    pub bytes: u64,
    /// Whether its table may have entries outside `keys`, which take up disk for nothing.
    pub is_cut: bool,
    /// Whether every key in `keys` is garbage.
    pub is_garbage: bool,
    pub table: TableHealth,
    /// The parts of `keys` that lie in damaged blocks.
    pub unreadable: Vec<KeyRange>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TableHealth {
    Sound,
    /// Its index, filter or directory is damaged. A rewrite mends that.
    DamagedMetadata,
    /// A block is damaged, though perhaps not within this extent.
    DamagedBlocks,
}

#[derive(Debug, Clone, Copy)]
pub struct Disk {
    /// What new data may still take, without the reserve.
    pub free_bytes: u64,
    /// What a merge may write, with its part of the reserve.
    pub merge_room: u64,
    /// Whether the commits that move or free data will soon have no room.
    pub is_running_out: bool,
    /// What the runs take.
    pub table_bytes: u64,
    /// Whether readers keep tables on the disk that merges have replaced.
    pub has_retired_tables: bool,
    pub options: LsmOptions,
}

impl Disk {
    pub fn is_full(&self) -> bool {
        self.free_bytes == 0
    }
}

/// A merge of neighbouring runs over a range of keys.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Merge {
    pub run_ids: RangeInclusive<u64>,
    /// The keys that are still to be merged. Each step moves the start forward.
    pub keys: KeyRange,
}

impl Merge {
    /// A merge of all runs, present and future, which leaves nothing dead in the range.
    pub fn purge(keys: KeyRange) -> Self {
        Self {
            run_ids: 0..=u64::MAX,
            keys,
        }
    }

    pub fn is_done(&self) -> bool {
        self.keys.is_empty()
    }
}
