//! The scrub reads all tables slowly, again and again. That finds damage in cold data, and the dead
//! entries that are too few for a survey to notice.

use std::time::{Duration, Instant};

use super::survey::{is_dead, zones};
use crate::Result;
use crate::lsm::encoding::keys::{END, KeyRange, overlap};
use crate::lsm::encoding::merge::Cursor;
use crate::lsm::run::extents::{self, Run};
use crate::lsm::run::unreadable::{self, Stretch};
use crate::lsm::state::TreeState;

/// How long after the store opens the first pass starts.
const FIRST_PASS_DELAY: Duration = Duration::from_secs(10);
/// Passes start this many times their length apart, within the two bounds below.
const PASSES_PER_PERIOD: u32 = 8;
const SHORTEST_PERIOD: Duration = Duration::from_secs(3600);
const LONGEST_PERIOD: Duration = Duration::from_secs(24 * 3600);
const MIN_BYTES_PER_SECOND: u64 = 8 << 20;
/// A large store is read faster, so that a pass takes no longer than this.
const LONGEST_PASS_SECONDS: u64 = 3 * 3600;
const STEP_BYTES: u64 = 8 << 20;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct Scrub {
    /// The key that the pass has reached.
    position: Vec<u8>,
    /// Whether the last zone that the pass completed was purged.
    has_purged: bool,
    pass_began: Instant,
    due: Instant,
}

impl Scrub {
    pub fn new() -> Self {
        let due = Instant::now() + FIRST_PASS_DELAY;
        Self {
            position: Vec::new(),
            has_purged: false,
            pass_began: due,
            due,
        }
    }

    /// When the next step is due.
    pub fn due(&self) -> Instant {
        self.due
    }

    /// Where the scrub is likely to ask for its next purge: right after its last one.
    pub fn frontier(&self) -> Option<&[u8]> {
        if self.has_purged {
            Some(&self.position)
        } else {
            None
        }
    }

    /// Reads on within the present zone, and returns that zone if it has a dead entry or an outdated
    /// table.
    pub fn step(&mut self, state: &TreeState) -> Option<KeyRange> {
        let runs = state.runs();
        let zone = zones(state, &runs)
            .into_iter()
            .find(|zone| zone.end > self.position)?;

        // `keys` shrinks or grows to the range that this step deals with.
        let mut keys = self.position.clone()..zone.end.clone();
        let mut needs_purge = false;
        match unreadable::first_stretch(&extents::unreadable_ranges(&runs), &keys) {
            Stretch::Unreadable { end } => keys.end = end,
            Stretch::Readable { end } => {
                keys.end = end;
                // If the read finds damage, the retry knows of it and passes over it.
                self.due = Instant::now() + RETRY_PAUSE;
                match read_entries(state, &keys).ok()? {
                    ReadEnd::AllLive => {}
                    ReadEnd::LiveUpTo(key) => keys.end = key,
                    ReadEnd::DeadEntry => {
                        // The purge will read the rest of the zone.
                        keys.end = zone.end.clone();
                        needs_purge = true;
                    }
                }
            }
        }
        check_indexes(&runs, &keys);
        let mut extents = runs.iter().flat_map(|run| run.overlapping(&keys));
        if extents.any(|extent| extent.table.meta.lacks_fingerprints()) {
            keys.end = keys.end.max(zone.end.clone());
            needs_purge = true;
        }

        let bytes = stored_bytes(&runs, &keys);
        let rate = MIN_BYTES_PER_SECOND.max(state.footprint().table_bytes / LONGEST_PASS_SECONDS);
        self.due = Instant::now() + Duration::from_millis(1000 * bytes / rate);
        self.has_purged = needs_purge || (self.has_purged && keys.end < zone.end);
        self.position = keys.end;
        if *self.position >= *END {
            self.schedule_next_pass();
        }

        if needs_purge { Some(zone) } else { None }
    }

    fn schedule_next_pass(&mut self) {
        let period = PASSES_PER_PERIOD * self.pass_began.elapsed();
        let period = period.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        self.due = self.due.max(self.pass_began + period);
        self.pass_began = self.due;
        self.position = Vec::new();
        self.has_purged = false;
    }
}

/// Why `read_entries` stopped.
enum ReadEnd {
    /// The range ended.
    AllLive,
    /// It had read `STEP_BYTES` when it came to this key.
    LiveUpTo(Vec<u8>),
    DeadEntry,
}

fn read_entries(state: &TreeState, keys: &KeyRange) -> Result<ReadEnd> {
    let garbage = state.garbage();
    let mut entries = extents::merged(&state.runs(), keys);
    let mut bytes = 0;
    while entries.advance()? {
        if entries.hidden_bytes() > 0 || is_dead(&*garbage, entries.key(), entries.value()) {
            return Ok(ReadEnd::DeadEntry);
        }
        if bytes >= STEP_BYTES {
            return Ok(ReadEnd::LiveUpTo(entries.key().into()));
        }
        bytes += entries.entry_bytes();
    }
    Ok(ReadEnd::AllLive)
}

/// Reads the directory, index and filter of each extent that starts within `keys`. The table notes
/// any damage.
fn check_indexes(runs: &[Run], keys: &KeyRange) {
    for extent in runs.iter().flat_map(|run| run.overlapping(keys)) {
        if keys.contains(&extent.keys.start) {
            extent.table.check_index_and_filter();
        }
    }
}

/// The size of the blocks that hold `keys`.
fn stored_bytes(runs: &[Run], keys: &KeyRange) -> u64 {
    let mut bytes = 0;
    for extent in runs.iter().flat_map(|run| run.overlapping(keys)) {
        if let Some(shared) = overlap(&extent.keys, keys) {
            bytes += extent.part(shared).bytes();
        }
    }
    bytes
}
