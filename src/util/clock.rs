//! Time, injected so that tests can move it.

use std::time::{Duration, Instant, SystemTime};

/// Milliseconds since the Unix epoch.
pub type Millis = u64;

/// The end of the year 9999, the last time that RFC 3339 can show.
pub const END_OF_TIME: Millis = 253_402_300_799_999;

/// A clock that never runs backwards.
pub trait Clock: Send + Sync {
    fn now(&self) -> Millis;

    /// What the system's clock says, which may have been set since this one started.
    fn wall(&self) -> Millis {
        self.now()
    }
}

/// Reads the wall clock once and counts elapsed time from there, so that a step of the system's
/// clock neither expires keys early nor revives them.
pub struct SteadyClock {
    wall_at_start: Duration,
    started: Instant,
}

impl Default for SteadyClock {
    fn default() -> Self {
        Self {
            wall_at_start: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            started: Instant::now(),
        }
    }
}

impl Clock for SteadyClock {
    fn now(&self) -> Millis {
        millis(self.wall_at_start + self.started.elapsed())
    }

    fn wall(&self) -> Millis {
        millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }
}

/// Whole milliseconds, or the largest number for a duration that has more.
pub fn millis(duration: Duration) -> Millis {
    duration.as_millis().try_into().unwrap_or(Millis::MAX)
}
