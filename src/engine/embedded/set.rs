//! The contract's operations on one set.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::handle::EmbeddedSet;
use super::reclaim::reclaim;
use super::removal::{self, Which};
use super::screen::{Need, Owner};
use super::writer::Grouping;
use super::{claim, expiry, leases};
use crate::Result;
use crate::engine::{Chunks, Claim, Entry, KeySet, Params, SetCounters};
use crate::model::{KeyBatch, KeyRules, LeaseId, Reclaim, SetSettings, UnfinishedKey};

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
        let owners = self.screen(&keys, Need::Owner).await?.owners;
        Ok(owners.iter().map(|&owner| owner != Owner::Nobody).collect())
    }

    async fn maybe(&self, keys: Arc<KeyBatch>) -> Result<Vec<bool>> {
        self.set.check_exists()?;
        let maybe = self.set.filter.contains(keys.hashes());
        Ok(maybe.unwrap_or_else(|| vec![true; keys.len()]))
    }

    async fn lookup(&self, keys: Arc<KeyBatch>) -> Result<Vec<Option<Entry>>> {
        self.blocking(move |handle| {
            let reader = handle.reader()?;
            let entry = |index| reader.entry(&handle.set.leases, keys.key(index));
            (0..keys.len()).map(entry).collect()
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

    async fn reclaim(&self, terms: Reclaim) -> Result<Vec<UnfinishedKey>> {
        leases::settle_lapse(self, terms.lease, reclaim(self, terms).await).await
    }

    async fn set_aside(&self, limit: usize) -> Result<Vec<UnfinishedKey>> {
        let list = move |handle: &Self| handle.reader()?.set_aside(limit);
        self.blocking(list).await
    }

    async fn params(&self) -> Result<Params> {
        self.set.check_exists()?;
        let (counts, now) = (self.set.counts(), self.core.now());
        let live_count = |handle: &Self| expiry::live_count(&handle.reader()?);
        let count = match counts.expiring {
            0 => counts.rows.saturating_sub(counts.expired),
            _ => self.blocking(live_count).await?,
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
        self.set.filter.request_rebuild();
        self.set.check_exists()
    }

    async fn export(&self) -> Result<Chunks<Vec<u8>>> {
        self.blocking(|handle| Ok(handle.reader()?.export())).await
    }
}
