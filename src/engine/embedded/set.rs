//! The contract's operations on one set.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::handle::EmbeddedSet;
use super::reclaim::{Reclaimer, reclaim};
use super::removal::{self, Which};
use super::screen::{Need, Owner};
use super::writer::Grouping;
use super::{claim, expiry, leases, reads};
use crate::Result;
use crate::engine::{Chunks, Claim, Entry, KeySet, Params, SetCounters};
use crate::lsm::Snapshot;
use crate::model::key::{KeyBatch, KeyRules, RetryId};
use crate::model::set::SetSettings;
use crate::model::{LeaseId, UnfinishedKey};

impl EmbeddedSet {
    /// A snapshot in which the set is whole: its rows are cleared only after it is marked deleted.
    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        let snapshot = self.core.store.snapshot();
        self.set.check_exists().map(|()| snapshot)
    }
}

#[async_trait]
impl KeySet for EmbeddedSet {
    fn rules(&self) -> &KeyRules {
        &self.set.rules
    }

    fn settings(&self) -> SetSettings {
        self.set.settings()
    }

    fn counters(&self) -> &SetCounters {
        &self.set.counters
    }

    async fn claim(&self, keys: Arc<KeyBatch>, terms: Claim) -> Result<Vec<bool>> {
        let lease = terms.lease;
        let outcome = claim::claim(self, keys, terms).await;
        match lease {
            Some(lease) => leases::settle_lapse(self, lease, outcome).await,
            None => outcome,
        }
    }

    async fn check(&self, keys: Arc<KeyBatch>) -> Result<Vec<bool>> {
        let screen = self.screen(&keys, Need::Owner).await?;
        Ok(screen
            .owners
            .iter()
            .map(|&owner| owner != Owner::Nobody)
            .collect())
    }

    async fn maybe(&self, keys: Arc<KeyBatch>) -> Result<Vec<bool>> {
        self.set.check_exists()?;
        Ok(self
            .set
            .filter
            .contains(keys.hashes())
            .unwrap_or_else(|| vec![true; keys.len()]))
    }

    async fn lookup(&self, keys: Arc<KeyBatch>) -> Result<Vec<Option<Entry>>> {
        self.blocking(move |handle| {
            let (snapshot, now) = (handle.snapshot()?, handle.core.now());
            (0..keys.len())
                .map(|i| reads::entry(&*snapshot, &handle.set, keys.key(i), now))
                .collect()
        })
        .await
    }

    async fn remove(&self, keys: Arc<KeyBatch>) -> Result<u64> {
        removal::remove(self, keys).await
    }

    async fn remove_prefix(&self, prefix: Vec<u8>) -> Result<u64> {
        self.blocking(move |handle| removal::remove_scanned(handle, &prefix, Which::All, || Ok(())))
            .await
    }

    async fn open_lease(&self, ttl: Duration) -> Result<LeaseId> {
        let id = LeaseId::random()?;
        self.write(Grouping::Grouped, 0, move |txn, set| {
            leases::open(txn, set, id, ttl);
            Ok(id)
        })
        .await
    }

    async fn renew_lease(&self, lease: LeaseId) -> Result<Duration> {
        leases::settle_lapse(self, lease, leases::renew(self, lease)).await
    }

    async fn release_lease(&self, lease: LeaseId) -> Result<()> {
        leases::release(self, lease).await
    }

    async fn ack(&self, keys: Arc<KeyBatch>) -> Result<u64> {
        leases::ack(self, keys).await
    }

    async fn reclaim(
        &self,
        lease: LeaseId,
        limit: usize,
        retry_id: Option<RetryId>,
    ) -> Result<Vec<UnfinishedKey>> {
        let outcome = reclaim(
            self,
            Reclaimer {
                lease,
                limit,
                retry_id,
            },
        )
        .await;
        leases::settle_lapse(self, lease, outcome).await
    }

    async fn set_aside(&self, limit: usize) -> Result<Vec<UnfinishedKey>> {
        self.blocking(move |h| reads::set_aside(&*h.snapshot()?, h.set.id, limit, h.core.now()))
            .await
    }

    async fn params(&self) -> Result<Params> {
        self.set.check_exists()?;
        let (counts, now) = (self.set.counts(), self.core.now());
        let count = match counts.expiring {
            0 => counts.rows.saturating_sub(counts.expired),
            _ => {
                self.blocking(move |h| expiry::live_count(&*h.snapshot()?, h.set.id, now))
                    .await?
            }
        };
        Ok(Params {
            keys: self.set.rules.kind,
            count,
            filter: self.set.filter.stats(counts.rows),
            traffic: self.set.counters.traffic(),
            leases: self.set.leases.lock().stats(now),
            sole_writer: None,
        })
    }

    async fn rebuild(&self) -> Result<()> {
        self.set
            .check_exists()
            .map(|()| self.set.filter.request_rebuild())
    }

    async fn export(&self) -> Result<Chunks<Vec<u8>>> {
        self.blocking(|h| Ok(reads::export(&*h.snapshot()?, h.set.id, h.core.now())))
            .await
    }
}
