//! Keeps commits within the room on the disk. A job that does not fit waits, while other jobs pass
//! it, for as long as background work may make room for it.
//!
//! A waiting job holds its request's memory. So one that adds data is refused as soon as another
//! request needs memory, since that may be a request which frees the disk.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::engine::embedded::state::EngineState;
use crate::lsm::{Freeing, Purpose};
use crate::model::KeyBatch;
use crate::{Error, Result};

/// The longest that a job waits for room.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

/// What a job is taken to write beside the bytes that it declares: a set's counts, for one.
const JOB_BYTES: u64 = 256;

/// A step of a long change is at least this large, however little room there is.
const LEAST_STEP_BYTES: usize = 16 << 10;

/// About what a key's row, or its entry in the lease index, takes in a batch beside the key.
pub const ENTRY_BYTES: usize = 48;

/// What a job asks of the disk. The bytes are about the most that it adds to a batch.
#[derive(Clone, Copy)]
pub enum Demand {
    /// The job writes nothing, or is a rare and tiny one that must work on any disk.
    Nothing,
    Room(Purpose, usize),
}

impl Demand {
    pub fn bytes(self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Room(_, bytes) => bytes,
        }
    }

    /// Whether the job may join a batch that is `staged` bytes long.
    pub fn fits(self, engine: &EngineState, staged: usize) -> bool {
        match self {
            Self::Nothing => true,
            Self::Room(purpose, bytes) => {
                (staged + bytes) as u64 + JOB_BYTES <= engine.store.room(purpose)
            }
        }
    }
}

/// About what one entry for each of the keys takes in a batch.
pub fn entry_bytes(keys: &KeyBatch) -> usize {
    keys.text_bytes() + keys.version_bytes() + keys.len() * ENTRY_BYTES
}

/// Fails if the disk is too full for `bytes` of new data.
pub fn check_room(engine: &EngineState, bytes: usize) -> Result<()> {
    if !Demand::Room(Purpose::Add, bytes).fits(engine, 0) {
        return Err(disk_full(engine));
    }
    Ok(())
}

/// How many bytes of keys and payloads the next step of a long change may take, up to `most`.
pub fn step_bytes(engine: &EngineState, purpose: Purpose, most: usize) -> usize {
    // A key is written up to four times: its row, its old and its new entry, and a receipt.
    let fitting = usize::try_from(engine.store.room(purpose) / 4).unwrap_or(usize::MAX);
    fitting.max(LEAST_STEP_BYTES).min(most)
}

fn disk_full(engine: &EngineState) -> Error {
    Error::Unavailable(format!(
        "No space left on device for new data in {}: remove keys, delete a set, or free some \
         space on its disk",
        engine.store.dir().display()
    ))
}

/// The jobs that did not fit, oldest first.
pub struct Waiting<J> {
    jobs: VecDeque<Waiter<J>>,
}

struct Waiter<J> {
    job: J,
    demand: Demand,
    since: Instant,
}

impl<J> Waiting<J> {
    pub fn new() -> Self {
        Self {
            jobs: VecDeque::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn push(&mut self, job: J, demand: Demand) {
        let since = Instant::now();
        self.jobs.push_back(Waiter { job, demand, since });
    }

    /// Takes the first job whose wait is over, with its permission to go ahead or its refusal.
    pub fn pop(&mut self, engine: &EngineState, is_queue_full: bool) -> Option<(J, Result<()>)> {
        if self.jobs.is_empty() {
            return None;
        }
        let outlook = Outlook::of(engine, is_queue_full);
        let mut waiters = self.jobs.iter().enumerate();
        let (nth, may_go) =
            waiters.find_map(|(nth, it)| Some((nth, it.verdict(engine, outlook)?)))?;
        let job = self.jobs.remove(nth)?.job;
        if may_go {
            Some((job, Ok(())))
        } else {
            Some((job, Err(disk_full(engine))))
        }
    }
}

/// What decides whether a wait goes on.
#[derive(Clone, Copy)]
struct Outlook {
    freeing: Freeing,
    /// Whether there are expired rows or deleted sets of which the store has not been told.
    has_untold_garbage: bool,
    is_memory_wanted: bool,
}

impl Outlook {
    fn of(engine: &EngineState, is_queue_full: bool) -> Self {
        // In the order in which the work moves, so that it cannot slip between the two looks.
        let has_untold_garbage = engine.has_untold_garbage();
        Self {
            freeing: engine.store.freeing(),
            has_untold_garbage,
            is_memory_wanted: is_queue_full || engine.is_memory_wanted(),
        }
    }
}

impl<J> Waiter<J> {
    /// Whether the job goes ahead or is refused. `None` while it waits.
    fn verdict(&self, engine: &EngineState, outlook: Outlook) -> Option<bool> {
        let purpose = match self.demand {
            Demand::Room(purpose, _) if !self.demand.fits(engine, 0) => purpose,
            _ => return Some(true),
        };
        if self.since.elapsed() >= LONGEST_WAIT {
            return Some(false);
        }
        match (purpose, outlook.freeing) {
            (Purpose::Add, _) if outlook.is_memory_wanted => Some(false),
            (Purpose::Add, Freeing::Done) if outlook.has_untold_garbage => None,
            (Purpose::Add, Freeing::Done | Freeing::Failing) => Some(false),
            // Only such a job can make more room now, so one goes ahead, and the next waits until
            // merges have dropped what it replaced. In a damaged range they cannot do that.
            (Purpose::Move, Freeing::Done) => {
                Some(engine.store.room(purpose) > 0 && engine.damage.read().is_empty())
            }
            (Purpose::Free, Freeing::Done) => Some(engine.damage.read().is_empty()),
            _ => None,
        }
    }
}
