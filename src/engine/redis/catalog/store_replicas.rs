//! Keeps the catalog's numbers of required replicas up to date. Any replica may be promoted, so
//! answers must wait for every replica that is in step. They must also wait for one that has dropped
//! out, for as long as it could be promoted.
//!
//! An operator can give a number instead (`--store-replicas`). The server that was given it then
//! *holds* it in the catalog, and other servers leave it alone.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::keyspace;
use super::record::{self, Catalog, CatalogSnapshot, Edit};
use crate::Result;
use crate::engine::StoreReplicas;
use crate::engine::redis::net::{CountedPrimary, RequiredReplicas};
use crate::engine::redis::store::client::{Consistency, RedisStore};
use crate::engine::redis::store::layout::Tag;
use crate::engine::redis::store::scripts::Script;

pub const COUNT_EVERY: Duration = Duration::from_secs(2);

/// A hold on the operator's number ends after this long, unless the server renews it.
const HOLD: Duration = COUNT_EVERY.saturating_mul(3);

/// Fails if `given` is above the recorded number and cannot be met. Recording it would stop every
/// running server.
pub async fn check_met(store: &Arc<RedisStore>, catalog: &Catalog, given: u32) -> Result<()> {
    if given <= catalog.replicas.least {
        return Ok(());
    }
    store.router.require(&RequiredReplicas::each(given));
    keyspace::probe(store, &Tag::of_partitions(catalog.partitions)).await
}

pub struct ReplicaCounter {
    store: Arc<RedisStore>,
    /// The tag of each partition.
    tags: Vec<Tag>,
    /// The operator's number.
    given: Option<u32>,
    /// The last count of each primary that holds firstseen's keys.
    counts: Mutex<Vec<CountedPrimary>>,
}

impl ReplicaCounter {
    /// Records the operator's number, or else the replicas that are in step.
    pub async fn start(store: Arc<RedisStore>, tags: &[Tag], given: Option<u32>) -> Result<Self> {
        let counter = Self {
            store,
            tags: tags.to_vec(),
            given,
            counts: Mutex::default(),
        };
        // A primary that is down must not keep the others from being served.
        let _ = counter.count().await;
        loop {
            let catalog = counter.catalog().await?;
            let is_recorded = match given {
                Some(given) => counter.impose(&catalog, given).await?,
                None => counter.follow(&catalog).await?,
            };
            if is_recorded {
                return Ok(counter);
            }
        }
    }

    /// Counts again and records the result. Call this every `COUNT_EVERY`: if another change to the
    /// catalog comes first, the next call records the result instead.
    pub async fn update(&self) -> Result<()> {
        let counted = self.count().await;
        let catalog = self.catalog().await?;
        catalog.check_restored()?;
        match self.given {
            Some(given) => self.insist(&catalog, given).await?,
            None => {
                self.follow(&catalog).await?;
            }
        }
        counted
    }

    /// Counts the replicas of every primary. Keeps the counts that succeeded, even if it fails.
    async fn count(&self) -> Result<()> {
        let store = &self.store;
        let catalog_tag = Tag::catalog();

        // Each primary gets one trial write, in a slot that it owns.
        let mut primaries = Vec::new();
        let mut trial_tags = Vec::new();
        for tag in self.tags.iter().chain([&catalog_tag]) {
            if let Some(primary) = store.router.primary_of(tag.slot)
                && !primaries.contains(&primary)
            {
                primaries.push(primary);
                trial_tags.push(tag);
            }
        }
        let counting = primaries.iter().zip(trial_tags).map(|(primary, tag)| {
            let write = store.call(Script::Keyspace, tag, &[], "beat", Consistency::Primary);
            store.router.count_replicas(primary, write)
        });
        let results = join_all(counting).await;

        let mut outcome = Ok(());
        let mut counts = Vec::new();
        for (primary, result) in primaries.into_iter().zip(results) {
            if outcome.is_ok()
                && let Err(why) = &result
            {
                outcome = Err(why.clone());
            }
            counts.push(CountedPrimary {
                primary,
                count: result.ok(),
            });
        }
        *self.counts.lock() = counts;
        outcome
    }

    pub fn stats(&self) -> Vec<StoreReplicas> {
        let required = self.store.router.required();
        let of_primary = |counted: &CountedPrimary| StoreReplicas {
            primary: counted.primary.address.to_string(),
            required: required.of(&counted.primary),
            in_step: counted.in_step(),
        };
        self.counts.lock().iter().map(of_primary).collect()
    }

    /// Whether the operator's number leaves out a replica that is in step.
    pub fn has_unawaited(&self) -> bool {
        self.given.is_some()
            && self
                .stats()
                .iter()
                .any(|found| found.in_step > found.required)
    }

    /// Reads the catalog without waiting for replicas, as the recorded numbers may be impossible to
    /// meet.
    async fn catalog(&self) -> Result<Arc<Catalog>> {
        let snapshot = CatalogSnapshot::of(&self.store).await?;
        Catalog::served(&self.store, &snapshot).await
    }

    /// Records and holds the operator's number at start-up, even if another server holds its own.
    /// Returns false if another change to the catalog came first.
    async fn impose(&self, catalog: &Catalog, given: u32) -> Result<bool> {
        check_met(&self.store, catalog, given).await?;
        record::hold_replicas(&self.store, Some(HOLD)).await?;
        self.record(catalog, &RequiredReplicas::each(given)).await
    }

    /// Renews the hold on the operator's number. If the catalog has another, the operator's is
    /// recorded again once it can be met and no server holds the other.
    async fn insist(&self, catalog: &Catalog, given: u32) -> Result<()> {
        let required = RequiredReplicas::each(given);
        if catalog.replicas != required {
            let is_met = self.stats().iter().all(|found| found.in_step >= given);
            if (given > catalog.replicas.least && !is_met) || self.is_held().await? {
                return Ok(());
            }
            self.record(catalog, &required).await?;
        }
        record::hold_replicas(&self.store, Some(HOLD)).await?;
        Ok(())
    }

    /// Records the numbers that follow from the last count, unless a server holds an operator's
    /// number. Returns false if another change to the catalog came first.
    async fn follow(&self, catalog: &Catalog) -> Result<bool> {
        let required = catalog.replicas.following(&self.counts.lock());
        if required == catalog.replicas || self.is_held().await? {
            return Ok(true);
        }
        self.record(catalog, &required).await
    }

    async fn is_held(&self) -> Result<bool> {
        record::hold_replicas(&self.store, None).await
    }

    /// Returns false if another change to the catalog came first.
    async fn record(&self, catalog: &Catalog, required: &RequiredReplicas) -> Result<bool> {
        if *required == catalog.replicas {
            return Ok(true);
        }
        let done = record::commit(&self.store, Some(catalog), &Edit::replicas(required)).await?;
        if done {
            tracing::info!("answers now wait for {required}");
        }
        Ok(done)
    }
}
