//! Keeps the recorded number of the store's replicas true. Any of them may be promoted, so one that
//! is in step must be waited for. So must one that has dropped out, for as long as it could be
//! promoted.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::keyspace::Keyspace;
use super::record::{self, Catalog, CatalogSnapshot, Edit};
use crate::Result;
use crate::engine::StoreReplicas;
use crate::engine::redis::net::{PrimaryNode, ReplicaCount, RequiredReplicas};
use crate::engine::redis::store::layout::Tag;
use crate::engine::redis::store::scripts::{Consistency, RedisStore, Script};

pub const COUNT_EVERY: Duration = Duration::from_secs(2);

/// An operator's number holds for as long as a process that was given it keeps saying so.
const HOLD: Duration = COUNT_EVERY.saturating_mul(3);

/// Fails if `given` is a higher number that cannot be met, which would stop every running process.
pub async fn check_met(store: &Arc<RedisStore>, catalog: &Catalog, given: u32) -> Result<()> {
    if given <= catalog.replicas.least {
        return Ok(());
    }
    store.router.require(&RequiredReplicas::each(given));
    let partitions = Tag::of_partitions(catalog.partitions);
    Keyspace::new(store, &partitions, 0).probe().await
}

pub struct ReplicaCounter {
    store: Arc<RedisStore>,
    partitions: Vec<Tag>,
    /// The operator's number.
    given: Option<u32>,
    /// Each primary that holds our keys, and its last count unless that failed.
    counts: Mutex<Vec<(PrimaryNode, Option<ReplicaCount>)>>,
}

impl ReplicaCounter {
    /// Records the operator's number, or else the replicas that are in step.
    pub async fn start(store: Arc<RedisStore>, tags: &[Tag], given: Option<u32>) -> Result<Self> {
        let counter = Self {
            store,
            partitions: tags.to_vec(),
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

    /// Call it every `COUNT_EVERY`. If another change to the catalog comes first, the next call makes
    /// up for it.
    pub async fn update(&self) -> Result<()> {
        let counted = self.count().await;
        let catalog = self.catalog().await?;
        catalog.check_restored()?;
        match self.given {
            Some(given) => self.insist(&catalog, given).await?,
            None => _ = self.follow(&catalog).await?,
        }
        counted
    }

    async fn count(&self) -> Result<()> {
        let (store, catalog) = (&self.store, Tag::catalog());
        let mut primaries = Vec::<(PrimaryNode, &Tag)>::new();
        for tag in self.partitions.iter().chain([&catalog]) {
            let primary = store.router.primary_of(tag.slot);
            let is_new = |primary: &PrimaryNode| primaries.iter().all(|known| known.0 != *primary);
            primaries.extend(primary.filter(is_new).map(|primary| (primary, tag)));
        }
        let counting = primaries.iter().map(|(primary, tag)| {
            let write = store.call(Script::Keyspace, tag, &[], "beat", Consistency::Primary);
            store.router.count_replicas(primary, write)
        });
        let counts = join_all(counting).await;
        let failure = counts
            .iter()
            .find_map(|count| count.as_ref().err().cloned());
        let primaries = primaries.into_iter().map(|(primary, _)| primary);
        *self.counts.lock() = primaries.zip(counts.into_iter().map(Result::ok)).collect();
        failure.map_or(Ok(()), Err)
    }

    pub fn stats(&self) -> Vec<StoreReplicas> {
        let (required, counts) = (self.store.router.required(), self.counts.lock());
        let of_primary = |(primary, count): &(PrimaryNode, Option<ReplicaCount>)| StoreReplicas {
            primary: primary.address.to_string(),
            required: required.of(primary),
            in_step: count.as_ref().map_or(0, |count| count.in_step),
        };
        counts.iter().map(of_primary).collect()
    }

    /// Whether a primary has a replica in step that answers do not wait for.
    pub fn has_unawaited(&self) -> bool {
        self.given.is_some() && (self.stats().iter()).any(|found| found.in_step > found.required)
    }

    /// The recorded numbers may be impossible to meet, so this read does not wait for replicas.
    async fn catalog(&self) -> Result<Arc<Catalog>> {
        Catalog::served(&self.store, &CatalogSnapshot::of(&self.store).await?).await
    }

    /// A process that starts with a number overrules the others.
    async fn impose(&self, catalog: &Catalog, given: u32) -> Result<bool> {
        check_met(&self.store, catalog, given).await?;
        record::hold_replicas(&self.store, Some(HOLD)).await?;
        self.record(catalog, &RequiredReplicas::each(given)).await
    }

    /// Holds the operator's number, and brings it back once nobody holds another.
    async fn insist(&self, catalog: &Catalog, given: u32) -> Result<()> {
        let required = RequiredReplicas::each(given);
        if catalog.replicas != required {
            let is_met = self.stats().iter().all(|found| found.in_step >= given);
            if (given > catalog.replicas.least && !is_met) || self.is_held().await? {
                return Ok(());
            }
            self.record(catalog, &required).await?;
        }
        record::hold_replicas(&self.store, Some(HOLD))
            .await
            .map(drop)
    }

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

    /// False if another change to the catalog came first.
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
