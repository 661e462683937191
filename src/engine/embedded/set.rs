//! The contract's operations on one set.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::handle::Handle;
use super::reclaim::{Reclaim, reclaim};
use super::removal::{self, Which};
use super::screen::{Need, Owner};
use super::writer::Turn;
use super::{claim, expiry, leases, reads};
use crate::Result;
use crate::engine::{Chunks, Claim, Entry, KeySet, Params};
use crate::lsm::View;
use crate::model::key::{KeyBatch, KeyRules, Token};
use crate::model::set::SetSettings;
use crate::model::{LeaseId, Work};

impl Handle {
    /// A view in which the set is whole: its rows are cleared only after it is marked deleted.
    fn view(&self) -> Result<Box<dyn View>> {
        let view = self.core.store.view();
        self.set.check_exists().map(|()| view)
    }
}

#[async_trait]
impl KeySet for Handle {
    fn rules(&self) -> &KeyRules {
        &self.set.rules
    }

    fn settings(&self) -> SetSettings {
        self.set.settings()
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
            let (view, now) = (handle.view()?, handle.core.now());
            (0..keys.len())
                .map(|i| reads::entry(&*view, &handle.set, keys.key(i), now))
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
        self.write(Turn::Shared, 0, move |txn, set| {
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
        token: Option<Token>,
    ) -> Result<Vec<Work>> {
        let outcome = reclaim(
            self,
            Reclaim {
                lease,
                limit,
                token,
            },
        )
        .await;
        leases::settle_lapse(self, lease, outcome).await
    }

    async fn set_aside(&self, limit: usize) -> Result<Vec<Work>> {
        self.blocking(move |h| reads::set_aside(&*h.view()?, h.set.id, limit, h.core.now()))
            .await
    }

    async fn params(&self) -> Result<Params> {
        self.set.check_exists()?;
        let (tally, now) = (self.set.tally(), self.core.now());
        let count = match tally.expiring {
            0 => tally.rows.saturating_sub(tally.expired),
            _ => {
                self.blocking(move |h| expiry::live_count(&*h.view()?, h.set.id, now))
                    .await?
            }
        };
        Ok(Params {
            keys: self.set.rules.kind,
            count,
            filter: self.set.filter.stats(tally.rows),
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
        self.blocking(|h| Ok(reads::export(&*h.view()?, h.set.id, h.core.now())))
            .await
    }
}
