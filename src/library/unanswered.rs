//! Makes it safe to repeat a claim that failed or was cancelled.
//!
//! Such a call may have stored its keys with nobody hearing that they were new. So its idempotency
//! key is kept, and the next identical call takes that key over and becomes its retry. A key is
//! never in use by two calls at once, so only one of them can hear "new".

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::util::random;
use crate::{Error, Result};

/// The oldest are forgotten past this many.
const REMEMBERED_CALLS: usize = 10_000;

/// Each call's digest and idempotency key, oldest first.
#[derive(Default)]
pub struct Unanswered(Mutex<VecDeque<(u128, String)>>);

impl Unanswered {
    /// Runs `send` with an idempotency key. `digest` identifies the call, and is computed only
    /// while some call is unanswered.
    pub async fn run<T, F: Future<Output = Result<T>>>(
        &self,
        digest: impl Fn() -> u128,
        send: impl FnOnce(String) -> F,
    ) -> Result<T> {
        let key = match self.take(&digest) {
            Some(key) => key,
            None => format!("{:016x}{:016x}", random()?, random()?),
        };
        let mut pending = Pending {
            calls: self,
            digest,
            key: Some(key.clone()),
        };
        let answer = send(key).await;
        // No repeat can succeed under a lapsed lease, and its keys go to a reclaim.
        if matches!(answer, Ok(_) | Err(Error::LeaseLapsed)) {
            pending.key = None;
        }
        answer
    }

    fn take(&self, digest: impl Fn() -> u128) -> Option<String> {
        if self.0.lock().is_empty() {
            return None;
        }
        let (digest, mut calls) = (digest(), self.0.lock());
        let oldest = calls.iter().position(|call| call.0 == digest)?;
        calls.remove(oldest).map(|call| call.1)
    }
}

/// Records a call as unanswered when it is dropped with its key.
struct Pending<'a, D: Fn() -> u128> {
    calls: &'a Unanswered,
    digest: D,
    key: Option<String>,
}

impl<D: Fn() -> u128> Drop for Pending<'_, D> {
    fn drop(&mut self) {
        let Some(key) = self.key.take() else { return };
        let (digest, mut calls) = ((self.digest)(), self.calls.0.lock());
        if calls.len() == REMEMBERED_CALLS {
            calls.pop_front();
        }
        calls.push_back((digest, key));
    }
}
