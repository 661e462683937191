//! Describes the live store in the plain terms that the planner takes.

use super::planner;
use super::situation::{Disk, ExtentFacts, RunFacts, TableHealth};
use crate::lsm::Garbage;
use crate::lsm::run::extents::{Extent, Run};
use crate::lsm::state::{Background, TreeState};

pub fn disk(state: &TreeState) -> Disk {
    let room = state.reserve.room();
    Disk {
        free_bytes: room.free_bytes(),
        merge_room: room.for_merges(),
        is_running_out: room.is_running_out(),
        table_bytes: state.footprint().table_bytes,
        has_retired_tables: state.has_retired_tables(),
        options: state.options,
    }
}

/// Whether a survey may find more than the last one did: there may be more dead data, or the disk
/// now tolerates less.
pub fn wants_survey(background: &Background, disk: &Disk) -> bool {
    background.wants_survey || planner::dead_share_worth_purging(disk) > background.surveyed_one_in
}

pub fn run<'a>(run: &'a Run, garbage: &dyn Garbage) -> RunFacts<'a> {
    RunFacts {
        id: run.id,
        extents: run.extents.iter().map(|it| extent(it, garbage)).collect(),
    }
}

fn extent<'a>(extent: &'a Extent, garbage: &dyn Garbage) -> ExtentFacts<'a> {
    // Blocks are asked about last, so that one which a reader finds meanwhile is not taken for
    // damaged metadata.
    let table = if !extent.table.has_flaws() {
        TableHealth::Sound
    } else if extent.table.has_damaged_blocks() {
        TableHealth::DamagedBlocks
    } else {
        TableHealth::DamagedMetadata
    };
    ExtentFacts {
        keys: &extent.keys,
        bytes: extent.bytes(),
        is_cut: extent.is_cut,
        is_garbage: garbage.covers(&extent.keys.start, &extent.keys.end),
        table,
        unreadable: extent.unreadable_ranges(),
    }
}
