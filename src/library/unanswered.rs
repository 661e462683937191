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

/// The oldest are forgotten past this many.
const REMEMBERED_CALLS: usize = 10_000;

/// What a call shares with its repeats.
pub struct Tries {
    pub idempotency_key: String,
    pub parts: Mutex<HashMap<Range<usize>, PartState>>,
}

/// What became of a part. Its retry id depends on its keys, so a repeat must send the same parts.
#[derive(Clone)]
pub enum PartState {
    Halved,
    /// With whether any try may have stored its keys.
    Sent(Arc<AtomicBool>),
}

/// Each call's digest and tries, oldest first.
#[derive(Default)]
pub struct Unanswered(Mutex<VecDeque<(u128, Arc<Tries>)>>);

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
            calls: self,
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

    fn take(&self, digest: impl Fn() -> u128) -> Option<Arc<Tries>> {
        if self.0.lock().is_empty() {
            return None;
        }
        let (digest, mut calls) = (digest(), self.0.lock());
        let oldest = calls.iter().position(|call| call.0 == digest)?;
        calls.remove(oldest).map(|call| call.1)
    }
}

/// Records a call as unanswered when it is dropped with its tries.
struct CallGuard<'a, D: Fn() -> u128> {
    calls: &'a Unanswered,
    digest: D,
    tries: Option<Arc<Tries>>,
}

impl<D: Fn() -> u128> Drop for CallGuard<'_, D> {
    fn drop(&mut self) {
        let Some(tries) = self.tries.take() else {
            return;
        };
        let (digest, mut calls) = ((self.digest)(), self.calls.0.lock());
        if calls.len() == REMEMBERED_CALLS {
            calls.pop_front();
        }
        calls.push_back((digest, tries));
    }
}
