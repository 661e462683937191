//! Makes it safe to repeat a claim that failed or was cancelled.
//!
//! Such a call may have stored its keys with nobody hearing that they were new. So its idempotency
//! key is kept, and the next identical call takes that key over and becomes its retry. A key is
//! never in use by two calls at once, so only one of them can hear "new".

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use crate::util::random;
use crate::{Error, Result};

/// The oldest calls are forgotten past this many.
const REMEMBERED_CALLS: usize = 10_000;

/// What a call shares with its repeats.
pub struct Tries {
    pub idempotency_key: String,
    parts: Mutex<HashMap<Range<usize>, PartState>>,
}

/// What became of a part. Its retry id depends on its keys, so a repeat must send the same parts.
#[derive(Clone)]
pub enum PartState {
    /// The part was past a limit, so its halves are sent in its place.
    Halved,
    Sent {
        /// Whether any try may have stored the part's keys.
        may_have_landed: Arc<AtomicBool>,
    },
}

impl Tries {
    /// The idempotency key of a part. Two parts may hold the same keys, and the second must not pass
    /// for a retry.
    pub fn key_of(&self, part: &Range<usize>) -> String {
        format!("{}.{}", self.idempotency_key, part.start)
    }

    /// The state of a part that is about to be sent. A new part is recorded as sent.
    pub fn state_of(&self, part: &Range<usize>) -> PartState {
        let first_try = || PartState::Sent {
            may_have_landed: Arc::default(),
        };
        let mut parts = self.parts.lock();
        parts.entry(part.clone()).or_insert_with(first_try).clone()
    }

    pub fn mark_halved(&self, part: &Range<usize>) {
        self.parts.lock().insert(part.clone(), PartState::Halved);
    }
}

/// The calls that failed or were cancelled, and have not been repeated yet.
#[derive(Default)]
pub struct Unanswered {
    /// Oldest first.
    calls: Mutex<VecDeque<UnansweredCall>>,
}

struct UnansweredCall {
    digest: u128,
    tries: Arc<Tries>,
}

impl Unanswered {
    /// Runs `send` with an idempotency key. `digest` identifies the call, and is computed only
    /// while some call is unanswered.
    pub async fn run<T, F: Future<Output = Result<T>>>(
        &self,
        digest: impl Fn() -> u128,
        send: impl FnOnce(Arc<Tries>) -> F,
    ) -> Result<T> {
        let tries = match self.take(&digest) {
            Some(tries) => tries,
            None => Arc::new(Tries {
                idempotency_key: format!("{:016x}{:016x}", random()?, random()?),
                parts: Mutex::default(),
            }),
        };
        let mut guard = CallGuard {
            unanswered: self,
            digest,
            tries: Some(tries.clone()),
        };
        let answer = send(tries).await;
        // No repeat can succeed under a lapsed lease, and its keys go to a reclaim.
        if matches!(answer, Ok(_) | Err(Error::LeaseLapsed)) {
            guard.tries = None;
        }
        answer
    }

    /// Takes over the tries of the oldest unanswered call with this digest.
    fn take(&self, digest: impl Fn() -> u128) -> Option<Arc<Tries>> {
        if self.calls.lock().is_empty() {
            return None;
        }
        // Hashing a long list takes time, so the lock is not held for it.
        let digest = digest();
        let mut calls = self.calls.lock();
        let oldest = calls.iter().position(|call| call.digest == digest)?;
        calls.remove(oldest).map(|call| call.tries)
    }
}

/// Records a call as unanswered when it is dropped with its tries.
struct CallGuard<'a, D: Fn() -> u128> {
    unanswered: &'a Unanswered,
    digest: D,
    tries: Option<Arc<Tries>>,
}

impl<D: Fn() -> u128> Drop for CallGuard<'_, D> {
    fn drop(&mut self) {
        let Some(tries) = self.tries.take() else {
            return;
        };
        let digest = (self.digest)();
        let mut calls = self.unanswered.calls.lock();
        if calls.len() == REMEMBERED_CALLS {
            calls.pop_front();
        }
        calls.push_back(UnansweredCall { digest, tries });
    }
}
