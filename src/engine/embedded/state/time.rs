//! The engine's time, which follows the system's clock only as far as that can be believed.
//!
//! A clock that is behind the last commit is known to be wrong: time goes on from that commit. One
//! that is far ahead looks just like a long downtime. Answers follow it, but the *jump* stays in
//! doubt, and nothing is deleted on its word until it has lasted. If the clock goes back meanwhile,
//! the jump is taken back.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use parking_lot::RwLock;

use crate::engine::embedded::schema::{self, CLOCK_JUMP, Counts};
use crate::lsm::{Snapshot, WriteBatch};
use crate::util::{Clock, END_OF_TIME, Millis};
use crate::{Error, Result};

const MINUTE: Millis = 60_000;

/// A clock that is behind by no more than this is left to catch up.
pub const TOLERANCE: Millis = MINUTE;
/// A running engine follows a forward step of the system's clock once it has lasted this long.
const LASTING_STEP: Millis = 10 * MINUTE;
/// A clock that is further than this ahead of the last commit is in doubt.
const LARGE_JUMP: Millis = 15 * MINUTE;

/// A jump is in doubt for this fraction of its length, up to `LONGEST_DOUBT`.
const DOUBT_SHARE: u64 = 24;
const LONGEST_DOUBT: Millis = 60 * MINUTE;

/// While the time is ahead of the system's clock, it runs slower by this fraction, so that no
/// offset lasts.
const SLOWDOWN_SHARE: u64 = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Jump {
    /// The last time that is not in doubt.
    pub from: Millis,
    pub to: Millis,
}

impl Jump {
    fn believed_at(self) -> Millis {
        self.to + (self.to.saturating_sub(self.from) / DOUBT_SHARE).min(LONGEST_DOUBT)
    }

    pub fn encode(self) -> Vec<u8> {
        [self.from, self.to].map(u64::to_le_bytes).concat()
    }

    fn decode(value: &[u8]) -> Result<Self> {
        let (from, to) = value.split_at_checked(8).ok_or_else(schema::malformed)?;
        Ok(Self {
            from: schema::decode_number(from)?,
            to: schema::decode_number(to)?,
        })
    }
}

pub struct Time {
    clock: Arc<dyn Clock>,
    state: RwLock<ClockState>,
}

#[derive(Clone, Copy, Default)]
struct ClockState {
    /// The steady clock when the two clocks were last compared.
    steady: Millis,
    /// The system's clock at that moment.
    wall: Millis,
    /// The least that the time could be at that moment.
    floor: Millis,
    /// Since when the system's clock has been clearly ahead of `wall`.
    ahead_since: Option<Millis>,
    /// The jump that is in doubt.
    jump: Option<Jump>,
    /// The jump as the store has it.
    stored_jump: Option<Jump>,
}

struct ClockReading {
    /// The engine's time.
    now: Millis,
    /// What the system's clock would say had it not been set since the clocks were compared.
    wall: Millis,
}

impl Time {
    pub fn start(
        clock: Arc<dyn Clock>,
        snapshot: &dyn Snapshot,
        counts: impl Iterator<Item = Counts>,
    ) -> Result<Self> {
        let mut last_commit = 0;
        let mut folded_through = 0;
        for counts in counts {
            last_commit = counts.as_of.max(last_commit);
            folded_through = counts.folded_through.max(folded_through);
        }
        let stored_jump = match snapshot.get(CLOCK_JUMP)? {
            Some(value) => Some(Jump::decode(&value)?),
            None => None,
        };

        let mut state = ClockState {
            jump: stored_jump.map(|Jump { from, to }| Jump {
                from: from.max(folded_through),
                to,
            }),
            stored_jump,
            ..ClockState::default()
        };
        state.compare(&*clock, last_commit);
        let state = state.into();
        Ok(Self { clock, state })
    }

    /// The time goes back only when a jump is taken back.
    #[inline]
    pub fn now(&self) -> Millis {
        self.state.read().read(&*self.clock).now
    }

    /// The latest time that is not in doubt. What expired by then may be deleted.
    pub fn trusted(&self) -> Millis {
        let state = self.state.read();
        let now = state.read(&*self.clock).now;
        state.jump.map_or(now, |jump| jump.from.min(now))
    }

    pub fn is_in_doubt(&self) -> bool {
        self.state.read().jump.is_some()
    }

    /// Fails if the system's clock is behind the stored data. A key that got its expiry from such a
    /// clock would be new again too early.
    pub fn check_not_behind(&self) -> Result<()> {
        let state = self.state.read();
        let wall = state.read(&*self.clock).wall;
        if wall + TOLERANCE < state.floor {
            return Err(behind(wall, state.floor));
        }
        Ok(())
    }

    /// Whether the system's clock has been set, and `reread_clock` should follow it. A clock that
    /// was believed is followed only forwards, and only once the step has lasted.
    pub fn has_clock_been_corrected(&self) -> bool {
        let mut state = self.state.write();
        let system = self.clock.wall();
        let wall = state.read(&*self.clock).wall;
        if system > wall + TOLERANCE {
            let since = *state.ahead_since.get_or_insert(wall);
            let was_behind = wall + TOLERANCE < state.floor;
            was_behind || wall >= since + LASTING_STEP
        } else {
            state.ahead_since = None;
            state.jump.is_some() && system + TOLERANCE < wall
        }
    }

    pub fn reread_clock(&self) {
        let mut state = self.state.write();
        let now = state.read(&*self.clock).now;
        state.compare(&*self.clock, now);
    }

    /// Ends the doubt about a jump that has lasted. No stored time may lie ahead any more.
    pub fn believe_if_lasted(&self) {
        let mut state = self.state.write();
        let wall = state.read(&*self.clock).wall;
        if state.has_jump_lasted(wall) {
            state.jump = None;
            tracing::info!("the clock has held, so expired keys are deleted again");
        }
    }

    /// Runs a commit, with the jump in it if that has changed. The jump must be stored no later
    /// than any time that depends on it.
    pub fn commit_with_jump(
        &self,
        batch: &mut WriteBatch,
        commit: impl FnOnce(&WriteBatch) -> Result<()>,
    ) -> Result<()> {
        let ClockState {
            jump, stored_jump, ..
        } = *self.state.read();
        if jump == stored_jump {
            return commit(batch);
        }
        match jump {
            Some(jump) => batch.put(CLOCK_JUMP, &jump.encode()),
            None => batch.delete(CLOCK_JUMP),
        }
        commit(batch)?;
        self.state.write().stored_jump = jump;
        Ok(())
    }
}

impl ClockState {
    #[inline]
    fn read(&self, clock: &dyn Clock) -> ClockReading {
        let elapsed = clock.now().saturating_sub(self.steady);
        let wall = self.wall + elapsed;
        let slowed = self.floor + elapsed - elapsed / SLOWDOWN_SHARE;
        ClockReading {
            now: wall.max(slowed),
            wall,
        }
    }

    fn has_jump_lasted(&self, wall: Millis) -> bool {
        self.jump.is_some_and(|jump| wall >= jump.believed_at())
    }

    /// Takes the system's clock, given the latest time that may have been stored.
    fn compare(&mut self, clock: &dyn Clock, latest: Millis) {
        self.steady = clock.now();
        self.wall = clock.wall();
        self.floor = latest;
        self.ahead_since = None;

        let wall = self.wall;
        if wall + TOLERANCE >= latest {
            if self.has_jump_lasted(wall) {
                self.jump = None;
            }
            if self.jump.is_none() && latest > 0 && wall > latest + LARGE_JUMP {
                let jump = Jump {
                    from: latest,
                    to: wall,
                };
                self.jump = Some(jump);
                tracing::warn!(
                    "the clock says {}, and the last write was at {}: in case the clock is wrong, \
                     keys that expired in between stay on disk until {}",
                    date(wall),
                    date(latest),
                    date(jump.believed_at())
                );
            }
        } else if let Some(jump) = &mut self.jump
            && wall + TOLERANCE >= jump.from
        {
            self.floor = jump.from;
            jump.to = wall;
            tracing::warn!(
                "the clock went back from {} to {}: the later time is taken for a mistake, and \
                 keys that were claimed with it get the present one",
                date(latest),
                date(wall)
            );
        } else {
            tracing::error!("{}", behind(wall, latest));
        }
    }
}

fn behind(wall: Millis, latest: Millis) -> Error {
    Error::Unavailable(format!(
        "the clock says {}, but the data was written at {}, so keys that expire cannot be claimed: \
         set the clock; or if it is right now, stop the server and run `firstseen repair \
         --reset-clock`",
        date(wall),
        date(latest)
    ))
}

fn date(time: Millis) -> impl std::fmt::Display {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(time.min(END_OF_TIME)))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    const START: Millis = 1_800_000_000_000;

    struct Settable {
        steady: AtomicU64,
        /// How far the system's clock is ahead of the steady one.
        ahead: AtomicU64,
    }

    impl Clock for Settable {
        fn now(&self) -> Millis {
            self.steady.load(Relaxed)
        }

        fn wall(&self) -> Millis {
            self.now() + self.ahead.load(Relaxed)
        }
    }

    fn started_after(last_commit: Millis) -> (Time, Arc<Settable>) {
        let clock = Arc::new(Settable {
            steady: START.into(),
            ahead: 0.into(),
        });
        let mut state = ClockState::default();
        state.compare(&*clock, last_commit);
        let time = Time {
            clock: clock.clone(),
            state: state.into(),
        };
        (time, clock)
    }

    #[test]
    fn a_step_forward_is_followed_once_it_has_lasted_and_is_then_in_doubt() {
        let (time, clock) = started_after(START);
        clock.ahead.store(600 * MINUTE, Relaxed);
        assert!(!time.has_clock_been_corrected());
        clock.steady.fetch_add(LASTING_STEP, Relaxed);
        assert!(time.has_clock_been_corrected());
        time.reread_clock();
        assert_eq!((time.now(), time.trusted()), (clock.wall(), clock.now()));
    }

    #[test]
    fn a_clock_that_is_minutes_behind_serves_once_it_reaches_the_last_commit_and_catches_up() {
        let (time, clock) = started_after(START + 5 * MINUTE);
        assert!(time.check_not_behind().is_err());
        clock.steady.fetch_add(4 * MINUTE, Relaxed);
        assert!(time.check_not_behind().is_ok() && time.now() > START + 5 * MINUTE);
        clock.steady.fetch_add(36 * MINUTE, Relaxed);
        assert_eq!(time.now(), clock.wall());
    }
}
