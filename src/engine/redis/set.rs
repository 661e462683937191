//! [`KeySet`] for a set in a shared store. Most methods only call `keys`, `work` or `partitions`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use parking_lot::RwLock;

use super::catalog::record::ListedSet;
use super::context::Context;
use super::filter::{rebuild, saved};
use super::keys;
use super::partitions::handle::Partitions;
use super::partitions::scan::{KeyScan, ScanForm};
use super::partitions::{leases, status, sweep};
use super::store::client::Consistency::{Primary, Replicated};
use super::work::{outcomes, reclaim, refill, set_aside};
use crate::Result;
use crate::engine::limits::too_many_leases;
use crate::engine::{Chunks, Claim, Entry, KeySet, Params, SetAsidePage, SetCounters, Verdict};
use crate::model::{
    Ending, Failure, KeyBatch, KeyRules, KeyState, LeaseId, Reclaim, SetSettings, UnfinishedKey,
};
use crate::util::millis;

pub struct RedisSet {
    pub partitions: Arc<Partitions>,
    settings: RwLock<SetSettings>,
}

impl RedisSet {
    /// Opens a set, even if its partitions cannot be reached. The filter is completed without a scan
    /// if the set is empty or has a saved filter. Otherwise maintenance starts a scan later.
    pub async fn open(context: &Arc<Context>, listed: &ListedSet) -> Arc<Self> {
        let partitions = Arc::new(Partitions::new(context, listed));
        if let Ok(status) = status::read(&partitions).await {
            if status.rows() == 0 {
                rebuild::complete_empty(&partitions);
            } else if let Err(why) = saved::start_loading_filter(partitions.clone()).await {
                tracing::debug!(set = partitions.name, "{why}");
            }
            // Maintenance does this too, but a worker's first reclaim may come before it.
            let _ = refill::end_stray_leases(&partitions, &status).await;
        }
        let settings = RwLock::new(listed.settings.clone());
        Arc::new(Self {
            partitions,
            settings,
        })
    }

    /// Takes on the settings that the catalog now lists.
    pub fn change(&self, settings: &SetSettings) {
        let filter = &self.partitions.mirror.filter;
        filter.set_spec(settings.filter_spec());
        self.settings.write().clone_from(settings);
    }

    /// Frees the filter of a deleted set, even if requests still hold the set.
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

    async fn claim(&self, keys: Arc<KeyBatch>, mut claim: Claim) -> Result<Vec<Verdict>> {
        claim.ttl = claim.ttl.or(self.settings.read().ttl.map(|span| span.0));
        let partitions = &self.partitions;
        partitions.context.admit()?;
        // If the lease lapses after this, the keys name a lapsed holder, and maintenance queues them.
        if let Some(lease) = claim.lease() {
            leases::check_live(partitions, lease).await?;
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
        let max_leases = self.partitions.context.options.max_leases;
        let arguments = (lease.to_string(), millis(ttl), max_leases);
        let granted_ttl: u64 = self
            .partitions
            .ask_leases("open", arguments, Replicated)
            .await?;
        if granted_ttl == 0 {
            return Err(too_many_leases(max_leases));
        }
        Ok(lease)
    }

    async fn renew_lease(&self, lease: LeaseId) -> Result<Duration> {
        leases::renew(&self.partitions, lease).await
    }

    async fn end_lease(&self, lease: LeaseId, ending: Ending) -> Result<()> {
        let arguments = (lease.to_string(), ending as u8);
        let deleted: u64 = self
            .partitions
            .ask_leases("finish", arguments, Replicated)
            .await?;
        // Nothing is deleted if the lease had ended before.
        if deleted > 0 {
            // The lease has ended whether or not this works. Maintenance moves the keys that are left.
            let _ = refill::step(&self.partitions).await;
        }
        Ok(())
    }

    async fn ack(&self, keys: Arc<KeyBatch>) -> Result<u64> {
        let commit = outcomes::ack(&self.partitions, &keys);
        self.partitions.context.timed(commit).await
    }

    async fn fail(&self, keys: Arc<KeyBatch>, lease: LeaseId, failure: Failure) -> Result<u64> {
        let commit = outcomes::fail(&self.partitions, &keys, lease, failure);
        self.partitions.context.timed(commit).await
    }

    async fn requeue(&self, keys: Arc<KeyBatch>) -> Result<u64> {
        let commit = outcomes::requeue(&self.partitions, &keys);
        self.partitions.context.timed(commit).await
    }

    async fn reclaim(&self, request: Reclaim) -> Result<Vec<UnfinishedKey>> {
        reclaim::reclaim(&self.partitions, request).await
    }

    async fn set_aside(&self, from: Vec<u8>, limit: usize) -> Result<SetAsidePage> {
        set_aside::page(&self.partitions, &from, limit).await
    }

    async fn params(&self) -> Result<Params> {
        let status = sweep::status_after_sweep(&self.partitions).await?;
        let leases = leases::list(&self.partitions, Primary).await?;
        let mirror = &self.partitions.mirror;
        let sole_writer = mirror.unseen_write().is_none();
        let mut filter = mirror.filter.stats(status.rows());
        // A rebuild that the filter wants does not start while other servers write.
        filter.rebuilding =
            self.partitions.filter_task.is_busy() || (filter.rebuilding && sole_writer);
        Ok(Params {
            keys: self.rules().kind,
            count: status.rows(),
            filter,
            traffic: mirror.counters.traffic(),
            leases: status.lease_stats(&leases),
            sole_writer: Some(sole_writer),
            damage: Vec::new(),
        })
    }

    async fn rebuild(&self) -> Result<()> {
        self.partitions.mirror.filter.request_rebuild();
        rebuild::start_rebuild(&self.partitions);
        Ok(())
    }

    async fn export(&self, prefix: Vec<u8>, state: Option<KeyState>) -> Result<Chunks<Vec<u8>>> {
        // Refuse now if a partition is lost or out of reach, instead of cutting the stream short.
        status::read(&self.partitions).await?;
        let form = state.map_or(ScanForm::Live, ScanForm::InState);
        let scan = KeyScan::new(self.partitions.clone(), form, prefix);
        Ok(scan.chunks().boxed())
    }

    fn scan(&self, prefix: Vec<u8>) -> Chunks<Vec<u8>> {
        let scan = KeyScan::new(self.partitions.clone(), ScanForm::Live, prefix);
        scan.chunks().boxed()
    }

    fn scratch_dir(&self) -> PathBuf {
        std::env::temp_dir()
    }
}
