//! The operations on one set's leases and unfinished keys.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use super::budget::Permit;
use super::cost::{self, ENTRY_BYTES};
use super::request::{Answer, KeySource, Selection};
use super::roles::Operation;
use super::set::SetService;
use crate::engine::{MAX_WORK_BYTES, SetAsidePage};
use crate::model::{Ending, Failure, KeyBatch, LeaseId, Reclaim, RetryId, UnfinishedKey};
use crate::{Error, Result};

const DEFAULT_LEASE_TTL: Duration = Duration::from_secs(30);

/// How many unfinished keys a list has at most, unless its caller says.
const DEFAULT_LIMIT: u64 = 100;

/// How many set-aside keys a requeue reads at a time.
const REQUEUE_STEP: usize = 1000;

/// A list has at most one key for each this many bytes of the largest request. The keys then take a
/// sixth of the request that acknowledges them, and `EngineOptions::reclaim_bytes` caps their text.
const REQUEST_BYTES_PER_LISTED_KEY: usize = 2048;

impl SetService<'_> {
    pub async fn open_lease(&self, ttl: Option<Duration>) -> Result<LeaseId> {
        self.role.authorise(Operation::UseLease)?;
        self.set.open_lease(ttl.unwrap_or(DEFAULT_LEASE_TTL)).await
    }

    pub async fn renew_lease(&self, lease: LeaseId) -> Result<Duration> {
        self.role.authorise(Operation::UseLease)?;
        self.set.renew_lease(lease).await
    }

    pub async fn end_lease(&self, lease: LeaseId, ending: Ending) -> Result<()> {
        self.role.authorise(Operation::UseLease)?;
        // The engine moves a first step of the lease's keys to the queue.
        let bytes = cost::of_moving(self.limits, usize::MAX);
        let _permit = self.budget.reserve(bytes).await?;
        self.set.end_lease(lease, ending).await
    }

    /// Finishes keys, and counts those that were unfinished.
    pub async fn ack<S: KeySource>(&self, source: S) -> Result<Answer<u64>, S::Error> {
        self.role.authorise(Operation::Ack)?;
        let (answer, _) = self.admit(Operation::Ack, source).await?;
        let acked = self.set.ack(answer.keys.clone()).await?;
        Ok(answer.with(acked))
    }

    /// Records a failed attempt at each key that the request's lease holds, and counts those keys.
    pub async fn fail<S: KeySource>(&self, source: S) -> Result<Answer<u64>, S::Error> {
        self.role.authorise(Operation::Fail)?;
        let (answer, request) = self.admit(Operation::Fail, source).await?;

        let Some(lease) = request.lease else {
            let detail = "`lease` is missing: send the one that tried these keys";
            return Err(Error::Invalid(detail.into()).into());
        };
        let failure = Failure {
            reason: request.reason.filter(|reason| !reason.is_empty()),
            retry_after: if request.no_retry {
                None
            } else {
                Some(request.retry_after)
            },
        };
        let failed = match lease.parse() {
            Ok(lease) => self.set.fail(answer.keys.clone(), lease, failure).await?,
            // Text that is not an id names no lease, and so holds no keys.
            Err(_) => 0,
        };
        Ok(answer.with(failed))
    }

    /// Queues the request's keys, or those that it selects, and counts those that were set aside.
    pub async fn requeue<S: KeySource>(&self, source: S) -> Result<Answer<u64>, S::Error> {
        self.role.authorise(Operation::Requeue)?;
        let (mut answer, request) = self.admit(Operation::Requeue, source).await?;
        let requeued = match &request.selection {
            Some(selection) => {
                answer.release_memory();
                self.requeue_selected(selection).await?
            }
            None => self.set.requeue(answer.keys.clone()).await?,
        };
        Ok(answer.with(requeued))
    }

    /// Queues the selected keys among those that are set aside, and counts them. It makes one pass
    /// over the list, so a key that is set aside again meanwhile is not requeued twice.
    pub async fn requeue_selected(&self, selection: &Selection) -> Result<u64> {
        self.role.authorise(Operation::Requeue)?;
        let selection_bytes = cost::of_selection(selection);
        let _scanning = self.budget.reserve_scan(selection_bytes).await?;

        let step_bytes = cost::of_requeue_step(self.limits);
        let rules = self.set.rules();
        let mut requeued = 0;
        let mut from = Some(Vec::new());
        while let Some(position) = from {
            let _step = self.budget.reserve_step(step_bytes).await?;
            let page = self.set.set_aside(position, REQUEUE_STEP).await?;
            let selected = page.keys.iter().filter(|key| match selection {
                Selection::All => true,
                Selection::Reasons(reasons) => reasons.contains(&key.reason),
            });
            let keys =
                KeyBatch::of_stored(rules, selected.map(|work| rules.stored_form(&work.key)));
            requeued += self.set.requeue(Arc::new(keys)).await?;
            from = page.next;
        }
        Ok(requeued)
    }

    /// Moves reclaimable keys to this lease. Keep the permit until the list has been sent.
    pub async fn reclaim(
        &self,
        lease: LeaseId,
        limit: Option<NonZeroU64>,
        idempotency_key: Option<&[u8]>,
    ) -> Result<(Vec<UnfinishedKey>, Permit)> {
        self.role.authorise(Operation::UseLease)?;
        let asked = limit.map_or(DEFAULT_LIMIT, NonZeroU64::get);
        let (limit, permit) = self.admit_list(asked).await?;

        // The id has the limit as asked, because the cap depends on the server that takes the
        // retry.
        let retry_id = idempotency_key.map(|idempotency_key| {
            RetryId::of([
                idempotency_key,
                b"reclaim",
                &lease.0.get().to_le_bytes(),
                &asked.to_le_bytes(),
            ])
        });
        let reclaim = Reclaim {
            lease,
            limit,
            retry_id,
        };
        Ok((self.set.reclaim(reclaim).await?, permit))
    }

    /// Lists a page of the keys that are set aside. `from` is empty, or an earlier page's `next`.
    pub async fn set_aside(
        &self,
        from: Vec<u8>,
        limit: Option<NonZeroU64>,
    ) -> Result<(SetAsidePage, Permit)> {
        self.role.authorise(Operation::ListSetAside)?;
        let asked = limit.map_or(DEFAULT_LIMIT, NonZeroU64::get);
        let (limit, permit) = self.admit_list(asked).await?;
        Ok((self.set.set_aside(from, limit).await?, permit))
    }

    /// Caps a list of unfinished keys at what one request may acknowledge, and reserves its memory.
    /// Returns the capped limit and the permit.
    async fn admit_list(&self, asked: u64) -> Result<(usize, Permit)> {
        let keys_that_fit = self.budget.largest() / REQUEST_BYTES_PER_LISTED_KEY;
        let limit = asked.min(self.limits.max_keys.min(keys_that_fit) as u64) as usize;
        let text_bytes = limit.saturating_mul(self.limits.largest_entry());
        let bytes = text_bytes.min(MAX_WORK_BYTES).max(2 * ENTRY_BYTES * limit);
        Ok((limit, self.budget.reserve(bytes).await?))
    }
}
