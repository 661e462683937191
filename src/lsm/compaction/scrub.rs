//! The scrub reads all tables slowly, again and again. That finds damage in cold data, and the dead
//! entries that are too few for a survey to notice.

use std::time::{Duration, Instant};

use super::survey::{is_dead, zones};
use crate::lsm::encoding::keys::{END, KeyRange, overlap};
use crate::lsm::encoding::merge::Cursor;
use crate::lsm::run::extents;
use crate::lsm::state::State;

const FIRST_PASS: Duration = Duration::from_secs(10);
/// Passes start this many times their length apart, within `PERIOD`.
const PASSES_PER_PERIOD: u32 = 8;
const PERIOD: [Duration; 2] = [Duration::from_secs(3600), Duration::from_secs(24 * 3600)];
const MIN_BYTES_PER_SECOND: u64 = 8 << 20;
/// A large store is read faster, so that a pass takes no longer than this.
const LONGEST_PASS_SECONDS: u64 = 3 * 3600;
const STEP_BYTES: u64 = 8 << 20;

pub struct Scrub {
    /// The key that it has reached.
    position: Vec<u8>,
    /// Whether the zone that ends there was purged.
    has_purged: bool,
    pass_began: Instant,
    due: Instant,
}

impl Scrub {
    pub fn new() -> Self {
        let due = Instant::now() + FIRST_PASS;
        Self {
            position: Vec::new(),
            has_purged: false,
            pass_began: due,
            due,
        }
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    /// Where it may well purge next.
    pub fn frontier(&self) -> Option<&Vec<u8>> {
        self.has_purged.then_some(&self.position)
    }

    /// Reads on if it is time to, and returns a zone that has dead entries.
    pub fn step(&mut self, state: &State) -> Option<KeyRange> {
        if Instant::now() < self.due {
            return None;
        }
        let runs = state.runs();
        let zone = zones(state, &runs)
            .into_iter()
            .find(|zone| zone.end > self.position)?;
        let mut keys = self.position.clone()..zone.end.clone();
        let lost = extents::unreadable_ranges(&runs)
            .into_iter()
            .find(|lost| lost.end > keys.start);
        let has_dead = match lost {
            Some(lost) if lost.start <= keys.start => {
                keys.end = lost.end;
                false
            }
            next_lost => {
                keys.end = next_lost
                    .into_iter()
                    .map(|it| it.start)
                    .fold(keys.end, Ord::min);
                // After damage it comes here again, and passes over that.
                self.due = Instant::now() + Duration::from_secs(1);
                read(state, &mut keys).ok()?
            }
        };
        if has_dead {
            keys.end = keys.end.max(zone.end.clone());
        }

        let mut bytes = 0;
        for extent in runs.iter().flat_map(|run| run.overlapping(&keys)) {
            if keys.contains(&extent.keys.start) {
                extent.table.check_summary();
            }
            bytes += overlap(&extent.keys, &keys).map_or(0, |read| extent.part(read).bytes());
        }
        let rate = MIN_BYTES_PER_SECOND.max(state.footprint().table_bytes / LONGEST_PASS_SECONDS);
        self.due = Instant::now() + Duration::from_millis(1000 * bytes / rate);
        self.has_purged = has_dead || self.has_purged && keys.end < zone.end;
        self.position = keys.end;
        if *self.position >= *END {
            let period =
                (PASSES_PER_PERIOD * self.pass_began.elapsed()).clamp(PERIOD[0], PERIOD[1]);
            self.due = self.due.max(self.pass_began + period);
            (self.position, self.has_purged, self.pass_began) = (Vec::new(), false, self.due);
        }
        has_dead.then_some(zone)
    }
}

/// Reads the start of `keys`, and shortens them to what it has read. Stops at a dead entry.
fn read(state: &State, keys: &mut KeyRange) -> crate::Result<bool> {
    let (garbage, mut entries) = (state.garbage(), extents::merged(&state.runs(), keys));
    let mut bytes = 0;
    while entries.advance()? {
        if entries.hidden_bytes() > 0 || is_dead(&*garbage, entries.key(), entries.value()) {
            return Ok(true);
        }
        if bytes >= STEP_BYTES {
            keys.end = entries.key().into();
            break;
        }
        bytes += entries.entry_bytes();
    }
    Ok(false)
}
