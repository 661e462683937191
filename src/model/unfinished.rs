//! A key between its claim and its acknowledgement, and each step that it can take.
//!
//! Only a key's own failure costs it an attempt. A lapse does not tell which of a lease's keys
//! killed the worker, so each lapse shrinks the group in which a key is handed out, until the key
//! is alone and can be blamed. `engine/redis/store/lua/work.lua` takes the same steps in a
//! shared store.

use std::num::NonZeroU64;

use super::{Ending, Failure, LeaseId, Row};
use crate::util::{Millis, millis};

/// Indexed by a key's number of lapses. A reclaim hands the key out only while the reclaiming lease
/// holds fewer keys than this.
const GROUP_SIZES: [u64; 6] = [u64::MAX, u64::MAX, 512, 64, 8, 1];

/// A key with this many lapses is *isolated*: its lease reclaims no other key while it holds this
/// one, and a lapse is blamed on it.
pub const MAX_LAPSES: u8 = GROUP_SIZES.len() as u8 - 1;

/// The reason of a key that is blamed for a lapse.
pub const LAPSE_REASON: &str = "lease_lapsed";

/// How many keys a reclaim takes from the queue of those with this number of lapses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quota {
    pub lapses: u8,
    pub keys: usize,
}

/// How many keys a reclaim takes from each queue.
/// `held` is how many keys the lease holds, and `waiting` tells how many wait with a number of
/// lapses.
///
/// The keys with most lapses go first. A lease that is small enough for their group gets nothing
/// else until they are all out. Otherwise a worker that keeps topping its lease up would never hold
/// few enough keys to take the rest.
pub fn reclaim_quotas(limit: usize, held: u64, waiting: impl Fn(u8) -> u64) -> Vec<Quota> {
    let mut quotas = Vec::new();
    let mut taken = 0;
    for lapses in (0..=MAX_LAPSES).rev() {
        let group_size = GROUP_SIZES[usize::from(lapses)];
        let Some(free_in_group) = group_size.checked_sub(held + taken) else {
            continue;
        };
        let count = free_in_group.min(limit as u64 - taken).min(waiting(lapses));
        if count > 0 {
            quotas.push(Quota {
                lapses,
                keys: count as usize,
            });
        }
        taken += count;

        let leaves_some = count < waiting(lapses);
        let took_isolated_key = lapses == MAX_LAPSES && count > 0;
        if leaves_some || took_isolated_key {
            break;
        }
    }
    quotas
}

/// Who has an unfinished key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Holder {
    Lease(LeaseId),
    /// The queue of reclaimable keys with this number of lapses.
    Queue(u8),
    /// The key failed, and joins the queue at its `turn`.
    Delayed,
    /// The key is not handed out until it is requeued.
    SetAside,
}

impl Holder {
    // A lease is stored as its id, `SetAside` as zero, and the other holders as these numbers.
    const DELAYED: u64 = 0x100;
    const FIRST_QUEUE: u64 = 0x200;
    const LAST_QUEUE: u64 = Self::FIRST_QUEUE + MAX_LAPSES as u64;

    pub fn from_stored(stored: u64) -> Self {
        match stored {
            Self::DELAYED => Self::Delayed,
            Self::FIRST_QUEUE..=Self::LAST_QUEUE => Self::Queue((stored - Self::FIRST_QUEUE) as u8),
            _ => match NonZeroU64::new(stored) {
                Some(id) => Self::Lease(LeaseId(id)),
                None => Self::SetAside,
            },
        }
    }

    pub fn to_stored(self) -> u64 {
        match self {
            Self::Lease(id) => id.0.get(),
            Self::Queue(lapses) => {
                assert!(
                    lapses <= MAX_LAPSES,
                    "a queue past the last would be read back as a lease"
                );
                Self::FIRST_QUEUE + u64::from(lapses)
            }
            Self::Delayed => Self::DELAYED,
            Self::SetAside => 0,
        }
    }

    pub fn lease(self) -> Option<LeaseId> {
        match self {
            Self::Lease(id) => Some(id),
            _ => None,
        }
    }

    /// Whether this holder's keys are kept in the order of their `turn`.
    pub fn has_turns(self) -> bool {
        matches!(self, Self::Queue(_) | Self::Delayed)
    }
}

/// What is kept about a key until it is acknowledged.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unfinished {
    pub holder: Holder,
    /// When the key became reclaimable, or will; or when it was set aside. Zero under a lease.
    pub turn: Millis,
    /// The attempts that failed, and the one under way while a lease holds the key.
    pub attempts: u32,
    /// How many leases have lapsed with the key since a worker last reported on it, up to
    /// `MAX_LAPSES`.
    pub lapses: u8,
    /// While the key waits, the lease that held it last.
    pub last_lease: Option<LeaseId>,
    /// Why the last attempt failed.
    pub reason: Option<Box<str>>,
    /// How the key was first sent, if that differs from its stored form.
    pub spelling: Option<Vec<u8>>,
    /// JSON text.
    pub payload: Option<Box<str>>,
}

impl Unfinished {
    /// A key with no history. Neither a spelling nor JSON is ever empty, so empty stands for none.
    pub fn new(holder: Holder, spelling: &[u8], payload: &str) -> Self {
        Self {
            holder,
            turn: 0,
            attempts: match holder {
                Holder::Lease(_) => 1,
                _ => 0,
            },
            lapses: 0,
            last_lease: None,
            reason: None,
            spelling: if spelling.is_empty() {
                None
            } else {
                Some(spelling.into())
            },
            payload: text_unless_empty(payload),
        }
    }

    /// The spelling and the payload, as they are stored.
    pub fn stored_parts(&self) -> (&[u8], &[u8]) {
        let spelling = self.spelling.as_deref().unwrap_or_default();
        let payload = self.payload.as_deref().unwrap_or_default();
        (spelling, payload.as_bytes())
    }

    /// Whether the key has a *history*: lapses, a last lease or a reason. An empty one is not
    /// stored.
    pub fn has_history(&self) -> bool {
        self.lapses > 0 || self.last_lease.is_some() || self.reason.is_some()
    }

    /// Sets the history from its stored parts, in which zero and empty stand for none.
    pub fn set_history(&mut self, lapses: u8, last_lease: u64, reason: &str) {
        // A damaged store or backup may hold any number.
        self.lapses = lapses.min(MAX_LAPSES);
        self.last_lease = NonZeroU64::new(last_lease).map(LeaseId);
        self.reason = text_unless_empty(reason);
    }

    /// The lapses, the last lease and the reason, as `set_history` takes them.
    pub fn stored_history(&self) -> (u8, u64, &[u8]) {
        let last_lease = self.last_lease.map_or(0, |id| id.0.get());
        let reason = self.reason.as_deref().unwrap_or_default();
        (self.lapses, last_lease, reason.as_bytes())
    }

    /// Hands the key to a lease, which starts an attempt.
    pub fn reclaim(&mut self, lease: LeaseId) {
        self.attempts = self.attempts.saturating_add(1);
        self.pass_to(Holder::Lease(lease), 0);
    }

    /// Makes the key reclaimable.
    pub fn enqueue(&mut self, now: Millis) {
        self.pass_to(Holder::Queue(self.lapses), now);
    }

    /// Makes a key that was set aside reclaimable, with all its attempts again.
    pub fn requeue(&mut self, now: Millis) {
        self.attempts = 0;
        self.lapses = 0;
        self.reason = None;
        self.enqueue(now);
    }

    /// Ends an attempt that a worker reported as failed. The key is tried again, or set aside.
    pub fn fail(&mut self, failure: &Failure, max_attempts: u32, now: Millis) {
        // The worker lived to report it, so this key does not kill workers.
        self.lapses = 0;
        self.reason.clone_from(&failure.reason);

        match failure.retry_after.map(millis) {
            None => self.pass_to(Holder::SetAside, now),
            Some(_) if self.attempts >= max_attempts => self.pass_to(Holder::SetAside, now),
            Some(0) => self.enqueue(now),
            Some(delay) => self.pass_to(Holder::Delayed, now + delay),
        }
    }

    /// Takes the key from its lease, which has ended.
    pub fn end_lease(&mut self, ending: Ending, max_attempts: u32, now: Millis) {
        // An isolated key was alone when it was taken, so the lease's other keys are its own links.
        let is_to_blame = ending == Ending::LapsedAlone
            || (ending == Ending::Lapsed && self.lapses == MAX_LAPSES);
        if ending != Ending::Released {
            self.lapses = MAX_LAPSES.min(self.lapses + 1);
        }
        if is_to_blame {
            self.reason = Some(LAPSE_REASON.into());
            if self.attempts >= max_attempts {
                return self.pass_to(Holder::SetAside, now);
            }
        } else {
            // The attempt under way does not count. `attempts` was read from the store, so it may
            // be zero if that was damaged or edited.
            self.attempts = self.attempts.saturating_sub(1);
        }
        self.enqueue(now);
    }

    fn pass_to(&mut self, holder: Holder, turn: Millis) {
        self.last_lease = if holder.has_turns() {
            self.holder.lease().or(self.last_lease)
        } else {
            None
        };
        self.holder = holder;
        self.turn = turn;
    }

    /// Whether a reclaim could take the key now. `has_lapsed` is asked about its lease, if it has
    /// one.
    pub fn is_reclaimable(&self, now: Millis, has_lapsed: impl FnOnce(LeaseId) -> bool) -> bool {
        match self.holder {
            Holder::Lease(id) => has_lapsed(id),
            Holder::Queue(_) => true,
            Holder::Delayed => self.turn <= now,
            Holder::SetAside => false,
        }
    }
}

fn text_unless_empty(text: &str) -> Option<Box<str>> {
    if text.is_empty() {
        None
    } else {
        Some(text.into())
    }
}

/// An unfinished key, as handed to a worker or an operator.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnfinishedKey {
    /// Spelled as first sent; an integer is in its stored form.
    pub key: Vec<u8>,
    pub payload: Option<Box<str>>,
    pub version: Option<Box<str>>,
    pub attempts: u32,
    pub reason: Option<Box<str>>,
}

impl UnfinishedKey {
    /// `key` is used unless `state` has a spelling. A retried reclaim also lists keys that
    /// were finished since, which have no state.
    pub fn new(key: &[u8], row: Row, state: Option<Unfinished>) -> Self {
        let state = state.unwrap_or_else(|| Unfinished::new(Holder::SetAside, b"", ""));
        Self {
            key: state.spelling.unwrap_or_else(|| key.into()),
            payload: state.payload,
            version: row.version,
            attempts: state.attempts,
            reason: state.reason,
        }
    }

    /// Roughly what the key adds to an answer.
    pub fn bytes(&self) -> usize {
        let texts = [&self.payload, &self.version, &self.reason].into_iter();
        self.key.len() + texts.flatten().map(|text| text.len()).sum::<usize>()
    }
}
