//! A key between its claim and its acknowledgement, and each step that it can take.
//!
//! Only a key's own failure costs it an attempt. A lapse does not tell which of a lease's keys
//! killed the worker, so each lapse shrinks the group in which a key is handed out, until the key
//! is alone and can be blamed. `engine/redis/lua/work.lua` takes the same steps in a shared store.

use std::num::NonZeroU64;

use super::{Ending, Failure, LeaseId, Row};
use crate::util::{Millis, millis};

/// By a key's number of lapses: a reclaim hands it out only while its lease holds fewer keys.
const GROUP_SIZES: [u64; 6] = [u64::MAX, u64::MAX, 512, 64, 8, 1];

/// A key with this many lapses is *isolated*: its lease reclaims no other key while it holds this
/// one, and a lapse is blamed on it.
pub const MAX_LAPSES: u8 = GROUP_SIZES.len() as u8 - 1;

/// The reason of a key that is blamed for a lapse.
pub const LAPSE_REASON: &str = "lease_lapsed";

/// How many keys a reclaim takes from the queue for each number of lapses, given how many wait
/// there and how many the lease holds.
///
/// Those with most lapses go first. A lease that is small enough for their group gets nothing else
/// until they are all out, or a worker that tops its lease up would never have room for the rest.
pub fn reclaim_quotas(limit: usize, held: u64, waiting: impl Fn(u8) -> u64) -> Vec<(u8, usize)> {
    let (mut quotas, mut taken) = (Vec::new(), 0);
    for lapses in (0..=MAX_LAPSES).rev() {
        let Some(room) = GROUP_SIZES[usize::from(lapses)].checked_sub(held + taken) else {
            continue;
        };
        let count = room.min(limit as u64 - taken).min(waiting(lapses));
        quotas.extend((count > 0).then_some((lapses, count as usize)));
        taken += count;
        if count < waiting(lapses) || (lapses == MAX_LAPSES && count > 0) {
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
    const DELAYED: u64 = 0x100;
    const FIRST_QUEUE: u64 = 0x200;
    const LAST_QUEUE: u64 = Self::FIRST_QUEUE + MAX_LAPSES as u64;

    pub fn from_stored(stored: u64) -> Self {
        match stored {
            Self::DELAYED => Self::Delayed,
            Self::FIRST_QUEUE..=Self::LAST_QUEUE => Self::Queue((stored - Self::FIRST_QUEUE) as u8),
            _ => NonZeroU64::new(stored).map_or(Self::SetAside, |id| Self::Lease(LeaseId(id))),
        }
    }

    pub fn to_stored(self) -> u64 {
        match self {
            Self::Lease(id) => id.0.get(),
            Self::Queue(lapses) => Self::FIRST_QUEUE + u64::from(lapses),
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

    /// Whether its keys are kept in the order of their `turn`.
    pub fn has_turns(self) -> bool {
        matches!(self, Self::Queue(_) | Self::Delayed)
    }
}

/// What is kept about a key until it is acknowledged.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unfinished {
    pub holder: Holder,
    /// When it became reclaimable, or will; or when it was set aside. Zero under a lease.
    pub turn: Millis,
    /// The attempts that failed, and the one under way while a lease holds it.
    pub attempts: u32,
    /// How many leases have lapsed with it since it was last reported, up to `MAX_LAPSES`.
    pub lapses: u8,
    /// While it waits, the lease that held it last.
    pub last_lease: Option<LeaseId>,
    /// Why its last attempt failed.
    pub reason: Option<Box<str>>,
    /// How it was first sent, if that differs from its stored form.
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
            attempts: matches!(holder, Holder::Lease(_)).into(),
            lapses: 0,
            last_lease: None,
            reason: None,
            spelling: (!spelling.is_empty()).then(|| spelling.into()),
            payload: (!payload.is_empty()).then(|| payload.into()),
        }
    }

    /// The spelling and the payload, as they are stored.
    pub fn stored_parts(&self) -> (&[u8], &[u8]) {
        let payload = self.payload.as_deref().unwrap_or_default();
        (
            self.spelling.as_deref().unwrap_or_default(),
            payload.as_bytes(),
        )
    }

    /// Whether it has lapses, a last lease or a reason, which are stored only if so.
    pub fn has_history(&self) -> bool {
        self.lapses > 0 || self.last_lease.is_some() || self.reason.is_some()
    }

    /// Sets the history from its stored parts, in which zero and empty stand for none.
    pub fn set_history(&mut self, lapses: u8, last_lease: u64, reason: &str) {
        self.lapses = lapses.min(MAX_LAPSES);
        self.last_lease = NonZeroU64::new(last_lease).map(LeaseId);
        self.reason = (!reason.is_empty()).then(|| reason.into());
    }

    pub fn stored_history(&self) -> (u8, u64, &[u8]) {
        let last_lease = self.last_lease.map_or(0, |id| id.0.get());
        let reason = self.reason.as_deref().unwrap_or_default();
        (self.lapses, last_lease, reason.as_bytes())
    }

    pub fn reclaim(&mut self, lease: LeaseId) {
        self.attempts = self.attempts.saturating_add(1);
        self.pass_to(Holder::Lease(lease), 0);
    }

    pub fn enqueue(&mut self, now: Millis) {
        self.pass_to(Holder::Queue(self.lapses), now);
    }

    pub fn requeue(&mut self, now: Millis) {
        (self.attempts, self.lapses, self.reason) = (0, 0, None);
        self.enqueue(now);
    }

    pub fn fail(&mut self, failure: &Failure, max_attempts: u32, now: Millis) {
        // The worker lived to report it, so this key does not kill workers.
        self.lapses = 0;
        self.reason.clone_from(&failure.reason);
        let retry_after = failure.retry_after.filter(|_| self.attempts < max_attempts);
        match retry_after.map(millis) {
            None => self.pass_to(Holder::SetAside, now),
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
            self.attempts = self.attempts.saturating_sub(1);
        }
        self.enqueue(now);
    }

    fn pass_to(&mut self, holder: Holder, turn: Millis) {
        let last_lease = self.holder.lease().or(self.last_lease);
        self.last_lease = last_lease.filter(|_| holder.has_turns());
        (self.holder, self.turn) = (holder, turn);
    }

    /// Whether a reclaim could take it now. `has_lapsed` is asked about its lease, if it has one.
    pub fn is_reclaimable(&self, now: Millis, has_lapsed: impl FnOnce(LeaseId) -> bool) -> bool {
        match self.holder {
            Holder::Lease(id) => has_lapsed(id),
            Holder::Queue(_) => true,
            Holder::Delayed => self.turn <= now,
            Holder::SetAside => false,
        }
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
    /// `key` is how it is given if `state` has no spelling. A retried reclaim also lists keys that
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

    /// Roughly what it adds to an answer.
    pub fn bytes(&self) -> usize {
        let texts = [&self.payload, &self.version, &self.reason].into_iter();
        self.key.len() + texts.flatten().map(|text| text.len()).sum::<usize>()
    }
}
