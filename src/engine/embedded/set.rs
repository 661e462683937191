//! Implements `KeySet` for the embedded engine, mostly by calling `keys` and `work`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::background::expiry;
use super::handle::EmbeddedSet;
use super::keys::{check, claim, listing, removal};
use super::schema::Counts;
use super::state::damage;
use super::work::reclaim::reclaim;
use super::work::{leases, outcomes, refill};
use super::write::room::Demand;
use super::write::writer::Grouping;
use crate::engine::{
    Chunks, Claim, Entry, KeySet, LeaseStats, Params, SetAsidePage, SetCounters, Verdict,
};
use crate::lsm::Purpose;
use crate::model::{
    Ending, Failure, KeyBatch, KeyRules, KeyState, LeaseId, Reclaim, SetSettings, UnfinishedKey,
};
use crate::util::Millis;
use crate::{Error, Result};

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

    async fn claim(&self, keys: Arc<KeyBatch>, claim: Claim) -> Result<Vec<Verdict>> {
        let lease = claim.lease();
        let outcome = claim::claim(self, keys, claim).await;
        match lease {
            Some(lease) => leases::record_lapse(self, lease, outcome).await,
            None => outcome,
        }
    }

    async fn check(&self, keys: Arc<KeyBatch>) -> Result<Vec<bool>> {
        check::check(self, keys).await
    }

    async fn maybe(&self, keys: Arc<KeyBatch>) -> Result<Vec<bool>> {
        self.set.check_exists()?;
        let maybe = self.set.filter.contains(keys.hashes());
        Ok(maybe.unwrap_or_else(|| vec![true; keys.len()]))
    }

    async fn lookup(&self, keys: Arc<KeyBatch>) -> Result<Vec<Option<Entry>>> {
        self.blocking(move |handle| {
            let reader = handle.reader()?;
            let entry = |index| reader.entry(&handle.set.holders, keys.key(index));
            (0..keys.len()).map(entry).collect()
        })
        .await
    }

    async fn remove(&self, keys: Arc<KeyBatch>) -> Result<u64> {
        removal::remove(self, keys).await
    }

    async fn remove_prefix(&self, prefix: Vec<u8>) -> Result<u64> {
        self.blocking(move |handle| removal::remove_prefix(handle, &prefix))
            .await
    }

    async fn open_lease(&self, ttl: Duration) -> Result<LeaseId> {
        leases::take_quota(&self.engine)?;
        let id = LeaseId::random()?;
        // A worker needs a lease to drain the queue.
        let demand = Demand::Room(Purpose::Move, 0);
        self.write(Grouping::Grouped, demand, move |txn, set| {
            leases::open(txn, set, id, ttl);
            Ok(id)
        })
        .await
    }

    async fn renew_lease(&self, lease: LeaseId) -> Result<Duration> {
        leases::record_lapse(self, lease, leases::renew(self, lease)).await
    }

    async fn end_lease(&self, lease: LeaseId, ending: Ending) -> Result<()> {
        if leases::end(self, lease, ending).await? {
            // The lease has ended whether or not this works. Maintenance moves the keys that are
            // left.
            let _ = self.with_queue(refill::step_ahead).await;
        }
        Ok(())
    }

    async fn ack(&self, keys: Arc<KeyBatch>) -> Result<u64> {
        outcomes::ack(self, keys).await
    }

    async fn fail(&self, keys: Arc<KeyBatch>, lease: LeaseId, failure: Failure) -> Result<u64> {
        let failed = self.blocking(move |handle| outcomes::fail(handle, &keys, lease, failure));
        match leases::record_lapse(self, lease, failed.await).await {
            Err(Error::LeaseLapsed) => Ok(0),
            failed => failed,
        }
    }

    async fn requeue(&self, keys: Arc<KeyBatch>) -> Result<u64> {
        self.blocking(move |handle| outcomes::requeue(handle, &keys))
            .await
    }

    async fn reclaim(&self, request: Reclaim) -> Result<Vec<UnfinishedKey>> {
        let work = self.with_queue(move |handle, queue| reclaim(handle, queue, request));
        leases::record_lapse(self, request.lease, work.await).await
    }

    async fn set_aside(&self, from: Vec<u8>, limit: usize) -> Result<SetAsidePage> {
        let list = move |handle: &Self| handle.reader()?.set_aside(&from, limit);
        self.blocking(list).await
    }

    async fn params(&self) -> Result<Params> {
        self.set.check_exists()?;
        let counts = self.set.counts();
        let now = self.engine.now();
        let count = count_live_keys(self, counts, now).await?;
        let leases = lease_stats(self, now).await?;
        let mut filter = self.set.filter.stats(counts.rows);
        // No rebuild starts while some of the set's rows cannot be read.
        if damage::check_rows(&self.engine, self.set.id).is_err() {
            filter.rebuilding = false;
        }
        Ok(Params {
            keys: self.set.rules.kind,
            count,
            filter,
            damage: damage::of_set(&self.engine, self.set.id),
            traffic: self.set.counters.traffic(),
            leases,
            sole_writer: None,
        })
    }

    async fn rebuild(&self) -> Result<()> {
        self.set.filter.request_rebuild();
        self.set.check_exists()
    }

    async fn export(&self, prefix: Vec<u8>, state: Option<KeyState>) -> Result<Chunks<Vec<u8>>> {
        self.blocking(move |handle| listing::export(handle, &prefix, state))
            .await
    }

    fn scan(&self, prefix: Vec<u8>) -> Chunks<Vec<u8>> {
        listing::scan(self.clone(), &prefix)
    }

    fn scratch_dir(&self) -> PathBuf {
        self.engine.store.dir()
    }
}

async fn count_live_keys(handle: &EmbeddedSet, counts: Counts, now: Millis) -> Result<u64> {
    if counts.may_have_due(now) {
        let count = |handle: &EmbeddedSet| expiry::live_count(&handle.reader()?);
        return handle.blocking(count).await;
    }
    Ok(counts.rows.saturating_sub(counts.expired))
}

/// Counts as reclaimable the delayed keys that are due, although no refill has moved them yet.
async fn lease_stats(handle: &EmbeddedSet, now: Millis) -> Result<LeaseStats> {
    let (mut stats, due_head) = {
        let holders = handle.set.holders.lock();
        (holders.stats(now), handle.set.queue.due_head(&holders, now))
    };
    if let Some(head) = due_head {
        let count_due = move |handle: &EmbeddedSet| handle.reader()?.count_due(&head);
        let due = handle.blocking(count_due).await?;
        // The two counts are from different moments.
        stats.reclaimable = stats.unfinished.min(stats.reclaimable + due);
    }
    Ok(stats)
}
