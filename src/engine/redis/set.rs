//! One set's side of the engine's contract.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use parking_lot::RwLock;

use super::catalog::Listed;
use super::context::Context;
use super::partitions::Partitions;
use super::scan::{Form, KeyScan};
use super::store::Consistency::{Primary, Replicated};
use super::{keys, leases, rebuild, reclaim, saved_filter, status};
use crate::Result;
use crate::engine::{Chunks, Claim, Entry, KeySet, Params, SetCounters};
use crate::model::{KeyBatch, KeyRules, LeaseId, Reclaim, SetSettings, UnfinishedKey};
use crate::util::millis;

pub struct RedisSet {
    pub partitions: Arc<Partitions>,
    settings: RwLock<SetSettings>,
}

impl RedisSet {
    /// Gets a filter without a scan where that is possible. Otherwise maintenance will start one.
    pub async fn open(context: &Arc<Context>, listed: &Listed) -> Arc<Self> {
        let partitions = Arc::new(Partitions::new(context, listed));
        if rebuild::complete_if_empty(&partitions).await == Ok(false)
            && let Err(why) = saved_filter::start_loading_filter(partitions.clone()).await
        {
            tracing::debug!(set = partitions.name, "{why}");
        }
        let settings = RwLock::new(listed.settings.clone());
        Arc::new(Self {
            partitions,
            settings,
        })
    }

    pub fn change(&self, settings: &SetSettings) {
        self.partitions.mirror.filter.set_spec(settings.filter);
        self.settings.write().clone_from(settings);
    }

    /// Gives the filter's memory back, whoever still holds the set.
    pub fn retire(&self) {
        self.partitions.filter_task.stop();
        self.partitions.mirror.filter.invalidate();
    }
}

#[async_trait]
impl KeySet for RedisSet {
    fn rules(&self) -> &KeyRules {
        &self.partitions.mirror.rules
    }

    fn settings(&self) -> SetSettings {
        self.settings.read().clone()
    }

    fn counters(&self) -> &SetCounters {
        &self.partitions.mirror.counters
    }

    async fn claim(&self, keys: Arc<KeyBatch>, mut claim: Claim) -> Result<Vec<bool>> {
        claim.ttl = claim.ttl.or(self.settings.read().ttl.map(|span| span.0));
        let partitions = &self.partitions;
        partitions.context.store.admit()?;
        // If the lease lapses after this, the keys name a lapsed holder and so are reclaimable.
        if let Some(lease) = claim.lease {
            leases::ttl(partitions, "ttl", lease, Primary).await?;
        }
        let claiming = keys::claim(partitions, &keys, &claim);
        partitions.context.timed(claiming).await
    }

    async fn check(&self, keys: Arc<KeyBatch>) -> Result<Vec<bool>> {
        keys::check(&self.partitions, &keys).await
    }

    async fn maybe(&self, keys: Arc<KeyBatch>) -> Result<Vec<bool>> {
        keys::maybe(&self.partitions, &keys).await
    }

    async fn lookup(&self, keys: Arc<KeyBatch>) -> Result<Vec<Option<Entry>>> {
        keys::lookup(&self.partitions, &keys).await
    }

    async fn remove(&self, keys: Arc<KeyBatch>) -> Result<u64> {
        let commit = keys::remove(&self.partitions, &keys);
        self.partitions.context.timed(commit).await
    }

    async fn remove_prefix(&self, prefix: Vec<u8>) -> Result<u64> {
        keys::remove_prefix(&self.partitions, prefix).await
    }

    async fn open_lease(&self, ttl: Duration) -> Result<LeaseId> {
        let lease = LeaseId::random()?;
        let arguments = (lease.to_string(), millis(ttl));
        let open = self.partitions.ask_leases("open", arguments, Replicated);
        let () = open.await?;
        Ok(lease)
    }

    async fn renew_lease(&self, lease: LeaseId) -> Result<Duration> {
        leases::ttl(&self.partitions, "renew", lease, Replicated).await
    }

    async fn release_lease(&self, lease: LeaseId) -> Result<()> {
        let id = lease.to_string();
        self.partitions.ask_leases("release", id, Replicated).await
    }

    async fn ack(&self, keys: Arc<KeyBatch>) -> Result<u64> {
        let commit = keys::ack(&self.partitions, &keys);
        self.partitions.context.timed(commit).await
    }

    async fn reclaim(&self, terms: Reclaim) -> Result<Vec<UnfinishedKey>> {
        reclaim::reclaim(&self.partitions, terms).await
    }

    async fn set_aside(&self, limit: usize) -> Result<Vec<UnfinishedKey>> {
        reclaim::set_aside(&self.partitions, limit).await
    }

    async fn params(&self) -> Result<Params> {
        let status = status::after_sweep(&self.partitions).await?;
        let live = leases::live(&self.partitions, Primary).await?;
        let mirror = &self.partitions.mirror;
        let sole_writer = mirror.unseen_write().is_none();
        let mut filter = mirror.filter.stats(status.rows());
        // While others write, no rebuild is about to start.
        filter.rebuilding =
            self.partitions.filter_task.is_busy() || (filter.rebuilding && sole_writer);
        Ok(Params {
            keys: self.rules().kind,
            count: status.rows(),
            filter,
            traffic: mirror.counters.traffic(),
            leases: status.lease_stats(&live),
            sole_writer: Some(sole_writer),
        })
    }

    async fn rebuild(&self) -> Result<()> {
        self.partitions.mirror.filter.request_rebuild();
        rebuild::start_rebuild(&self.partitions);
        Ok(())
    }

    async fn export(&self) -> Result<Chunks<Vec<u8>>> {
        let scan = KeyScan::new(self.partitions.clone(), Form::Live, Vec::new());
        Ok(scan.chunks().boxed())
    }
}
