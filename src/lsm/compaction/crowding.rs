//! The limit on the number of runs. A read may ask each run, and a scan or a purge holds a block of
//! each, so flushes stop at the limit until merges have caught up.

use crate::lsm::LsmOptions;
use crate::lsm::run::extents::{self, Run};

/// The limit is as many of the longest block as fit in a memtable, within these bounds.
const LOWEST_LIMIT: u64 = 12;
const HIGHEST_LIMIT: u64 = 64;

#[derive(Debug, Clone, Copy)]
pub struct Crowding {
    /// The runs above the newest damaged block. Merges cannot make the others fewer.
    pub runs: usize,
    pub limit: usize,
}

impl Crowding {
    pub fn of(runs: &[Run], options: LsmOptions) -> Self {
        let blocks = extents::extents(runs).map(|extent| extent.table.meta.longest_block);
        let longest_block = blocks.max().unwrap_or(0).max(1);
        let is_readable = |run: &&Run| {
            let mut extents = run.extents.iter();
            extents.all(|extent| extent.unreadable_ranges().is_empty())
        };
        Self {
            runs: runs.iter().take_while(is_readable).count(),
            limit: (options.write_buffer / longest_block).clamp(LOWEST_LIMIT, HIGHEST_LIMIT)
                as usize,
        }
    }

    /// Whether runs are to be merged even if their sizes differ widely.
    pub fn is_near_limit(self) -> bool {
        self.runs >= self.limit / 4 * 3
    }

    pub fn is_at_limit(self) -> bool {
        self.runs >= self.limit
    }

    /// Whether there are too many runs to read at once. That happens when the limit has fallen, or
    /// damage has passed.
    pub fn is_over_limit(self) -> bool {
        self.runs > self.limit
    }
}
