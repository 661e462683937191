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
const LASTING_STEP: Millis = 10 * MINUTE;
const LARGE_JUMP: Millis = 15 * MINUTE;

/// A jump is in doubt for this fraction of its length, up to `LONGEST_DOUBT`.
const DOUBT_SHARE: u64 = 24;
const LONGEST_DOUBT: Millis = 60 * MINUTE;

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
        let (from, to) = (schema::decode_number(from)?, schema::decode_number(to)?);
        Ok(Self { from, to })
    }
}

pub struct Time {
    clock: Arc<dyn Clock>,
    state: RwLock<ClockState>,
}

#[derive(Clone, Copy, Default)]
struct ClockState {
    /// The steady clock and the system's when they were last compared, and the least that the time
    /// could be then.
    steady: Millis,
    wall: Millis,
    floor: Millis,
    /// Since when the system's clock has been clearly ahead of `wall`.
    ahead_since: Option<Millis>,
    jump: Option<Jump>,
    stored_jump: Option<Jump>,
}

impl Time {
    pub fn start(
        clock: Arc<dyn Clock>,
        snapshot: &dyn Snapshot,
        counts: impl Iterator<Item = Counts>,
    ) -> Result<Self> {
        let later = |(as_of, folded): (Millis, Millis), counts: Counts| {
            (as_of.max(counts.as_of), folded.max(counts.folded_through))
        };
        let (last_commit, folded_through) = counts.fold((0, 0), later);
        let stored_jump = snapshot
            .get(CLOCK_JUMP)?
            .as_deref()
            .map(Jump::decode)
            .transpose()?;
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

    /// It goes back only when a jump is taken back.
    #[inline]
    pub fn now(&self) -> Millis {
        self.state.read().read(&*self.clock).0
    }

    /// The latest time that is not in doubt. What expired by then may be deleted.
    pub fn trusted(&self) -> Millis {
        let state = self.state.read();
        let (now, _) = state.read(&*self.clock);
        state.jump.map_or(now, |jump| jump.from.min(now))
    }

    pub fn is_in_doubt(&self) -> bool {
        self.state.read().jump.is_some()
    }

    /// A key that got its expiry from a clock that is behind would be new again too early.
    pub fn check_not_behind(&self) -> Result<()> {
        let state = self.state.read();
        match state.read(&*self.clock) {
            (_, wall) if wall + TOLERANCE < state.floor => Err(behind(wall, state.floor)),
            _ => Ok(()),
        }
    }

    /// Whether the system's clock has been set, and `reread_clock` should follow it. A clock that
    /// was believed is followed only forwards, and only once the step has lasted.
    pub fn has_clock_been_corrected(&self) -> bool {
        let (state, system) = (&mut *self.state.write(), self.clock.wall());
        let (_, wall) = state.read(&*self.clock);
        let is_ahead = system > wall + TOLERANCE;
        state.ahead_since = is_ahead.then(|| state.ahead_since.unwrap_or(wall));
        match state.ahead_since {
            Some(since) => wall + TOLERANCE < state.floor || wall >= since + LASTING_STEP,
            None => state.jump.is_some() && system + TOLERANCE < wall,
        }
    }

    pub fn reread_clock(&self) {
        let mut state = self.state.write();
        let (now, _) = state.read(&*self.clock);
        state.compare(&*self.clock, now);
    }

    /// Ends the doubt about a jump that has lasted. No stored time may lie ahead any more.
    pub fn believe_if_lasted(&self) {
        let mut state = self.state.write();
        let (_, wall) = state.read(&*self.clock);
        if state
            .jump
            .take_if(|jump| wall >= jump.believed_at())
            .is_some()
        {
            tracing::info!("the clock has held, so expired keys are deleted again");
        }
    }

    /// Runs a commit, with the jump in it if that has changed: it must be stored no later than any
    /// time that depends on it.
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
        commit(batch).inspect(|()| self.state.write().stored_jump = jump)
    }
}

impl ClockState {
    /// The time, and what the system's clock would say had it not been set since.
    #[inline]
    fn read(&self, clock: &dyn Clock) -> (Millis, Millis) {
        let elapsed = clock.now().saturating_sub(self.steady);
        // Ahead of the system's clock, time runs an eighth slower, so that no offset lasts.
        let wall = self.wall + elapsed;
        (wall.max(self.floor + elapsed - elapsed / 8), wall)
    }

    /// Takes the system's clock, given the latest time that may have been stored.
    fn compare(&mut self, clock: &dyn Clock, latest: Millis) {
        (self.steady, self.wall, self.floor) = (clock.now(), clock.wall(), latest);
        self.ahead_since = None;
        let wall = self.wall;
        if wall + TOLERANCE >= latest {
            self.jump.take_if(|jump| wall >= jump.believed_at());
            if self.jump.is_none() && latest > 0 && wall > latest + LARGE_JUMP {
                let jump = self.jump.insert(Jump {
                    from: latest,
                    to: wall,
                });
                tracing::warn!(
                    "the clock says {}, and the last write was at {}: in case the clock is wrong, \
                     keys that expired in between stay on disk until {}",
                    date(wall),
                    date(latest),
                    date(jump.believed_at())
                );
            }
        } else if let Some(jump) = self.jump.as_mut().filter(|it| wall + TOLERANCE >= it.from) {
            (self.floor, jump.to) = (jump.from, wall);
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

    /// The steady clock, and how far the system's is ahead of it.
    struct Settable(AtomicU64, AtomicU64);

    impl Clock for Settable {
        fn now(&self) -> Millis {
            self.0.load(Relaxed)
        }

        fn wall(&self) -> Millis {
            self.now() + self.1.load(Relaxed)
        }
    }

    fn started_after(last_commit: Millis) -> (Time, Arc<Settable>) {
        let clock = Arc::new(Settable(START.into(), 0.into()));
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
        clock.1.store(600 * MINUTE, Relaxed);
        assert!(!time.has_clock_been_corrected());
        clock.0.fetch_add(LASTING_STEP, Relaxed);
        assert!(time.has_clock_been_corrected());
        time.reread_clock();
        assert_eq!((time.now(), time.trusted()), (clock.wall(), clock.now()));
    }

    #[test]
    fn a_clock_that_is_minutes_behind_serves_once_it_reaches_the_last_commit_and_catches_up() {
        let (time, clock) = started_after(START + 5 * MINUTE);
        assert!(time.check_not_behind().is_err());
        clock.0.fetch_add(4 * MINUTE, Relaxed);
        assert!(time.check_not_behind().is_ok() && time.now() > START + 5 * MINUTE);
        clock.0.fetch_add(36 * MINUTE, Relaxed);
        assert_eq!(time.now(), clock.wall());
    }
}
