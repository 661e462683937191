//! A lease, and the task that keeps it alive.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout};

use super::backend::KeyList;
use super::keys::{Claimed, Counted};
use super::parts::SendPart;
use super::set::{Session, Set, check_limit, check_ttl};
use super::unanswered::Tries;
use super::work::{AsWork, Failure, Work};
use crate::model::{self, LeaseId};
use crate::{Error, Result};

/// A lease is renewed this often within its `ttl`, so that it survives a renewal that fails.
const RENEWALS_PER_TTL: u32 = 3;

/// Lets work outlive its worker. [`Set::work`] manages one for you.
///
/// A key that is claimed under a lease is a duplicate to everybody, and stays *unfinished* until
/// [`Set::ack`] finishes it. If the lease lapses first, because its worker died, another lease can
/// [`reclaim`](Self::reclaim) the key.
///
/// A task renews the lease for as long as this value lives, so do not block the whole runtime for
/// as long as its `ttl`. After [`Error::LeaseLapsed`], open another lease and reclaim. A lease that
/// is dropped without [`release`](Self::release) lapses when its `ttl` has passed.
pub struct Lease {
    set: Set,
    id: LeaseId,
    renewals: JoinHandle<()>,
}

impl Set {
    /// Opens a lease, which lapses once `ttl` has passed without a renewal.
    pub async fn lease(&self, ttl: Duration) -> Result<Lease> {
        check_ttl(ttl)?;
        let id = self.session.backend.open_lease(&self.name, ttl).await?;
        let period = ttl / RENEWALS_PER_TTL;
        let session = Arc::downgrade(&self.session);
        Ok(Lease {
            set: self.clone(),
            id,
            renewals: tokio::spawn(renew(session, self.name.clone(), id, period)),
        })
    }
}

impl Lease {
    /// Like [`Set::claim`], but the new keys are unfinished, and keep their payloads.
    pub async fn claim(&self, keys: impl IntoIterator<Item: AsWork>) -> Result<Vec<Claimed>> {
        let mut list = KeyList::to_claim(keys);
        list.lease = Some(self.id);
        self.set.claim_list(list).await
    }

    /// Takes up to `limit` reclaimable keys. Each goes to exactly one caller.
    /// Like a claim, a call that failed or was cancelled is safe to repeat.
    pub async fn reclaim(&self, limit: usize) -> Result<Vec<Work>> {
        let limit = check_limit(limit)?;
        let Set { session, name, .. } = &self.set;
        let digest = || self.set.digest(format_args!("reclaim {} {limit}", self.id));
        let send = |tries: Arc<Tries>| async move {
            let key = &tries.idempotency_key;
            session.backend.reclaim(name, self.id, limit, key).await
        };
        session.unanswered.run(digest, send).await
    }

    /// Counts a failed attempt at those of the keys that this lease holds, and counts those keys.
    /// They are reclaimable again at once, unless the failure says otherwise or they have had all
    /// their attempts. A [`Work`] counts only if its key still has its version.
    pub async fn fail(
        &self,
        keys: impl IntoIterator<Item: AsWork>,
        failure: Failure,
    ) -> Result<Counted> {
        self.fail_list(KeyList::to_report(keys), failure.resolve(Duration::ZERO))
            .await
    }

    /// Ends the lease now. Its unfinished keys can be reclaimed at once, and lose no attempt.
    pub async fn release(self) -> Result<()> {
        self.end().await
    }

    pub(super) async fn end(&self) -> Result<()> {
        let Set { session, name, .. } = &self.set;
        session.backend.release_lease(name, self.id).await
    }

    pub(super) async fn fail_list(
        &self,
        mut list: KeyList,
        failure: model::Failure,
    ) -> Result<Counted> {
        list.lease = Some(self.id);
        list.failure = Some(failure);
        let request: SendPart<_> = |backend, set, part| backend.fail(set, part);
        Ok(self.set.send(list, request).await?.counted())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewals.abort();
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({})", self.id)
    }
}

/// The session is weak, so that a task which is about to be aborted does not keep a folder locked.
async fn renew(session: Weak<Session>, set: Arc<str>, lease: LeaseId, period: Duration) {
    let mut last_try = Instant::now();
    loop {
        sleep_until(last_try + period).await;
        last_try = Instant::now();
        let Some(session) = session.upgrade() else {
            return;
        };
        // The timeout leaves time for another try if a connection hangs.
        let renewed = timeout(period, session.backend.renew_lease(&set, lease)).await;
        if let Ok(Err(Error::LeaseLapsed | Error::UnknownSet(_))) = renewed {
            return;
        }
    }
}
