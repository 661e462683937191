//! Keeps the recorded number of the store's replicas true. Any of them may be promoted, so one that
//! is in step must be waited for. The number never falls by itself: a replica that has dropped out
//! may still be promoted.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::catalog::{self, Catalog, Edit, Reading};
use super::keyspace::Keyspace;
use super::layout::Tag;
use super::net::{Primary, RequiredReplicas};
use super::store::{Consistency, RedisStore, Script};
use crate::Result;
use crate::engine::StoreReplicas;

pub const COUNT_EVERY: Duration = Duration::from_secs(2);

/// An operator's number holds for as long as a process that was given it keeps saying so.
const HOLD: Duration = COUNT_EVERY.saturating_mul(3);

pub struct ReplicaCounter {
    store: Arc<RedisStore>,
    partitions: Vec<Tag>,
    /// The operator's number.
    given: Option<u32>,
    /// Each primary that holds our keys, and how many of its replicas were last found in step.
    counts: Mutex<Vec<(Primary, u32)>>,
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
        counter.count().await;
        if let Some(given) = given {
            catalog::hold_replicas(&counter.store, Some(HOLD)).await?;
            while !counter.impose(given).await? {}
        } else {
            while !counter.raise().await? {}
        }
        Ok(counter)
    }

    /// Call it every `COUNT_EVERY`. If another change to the catalog comes first, the next call
    /// makes up for it.
    pub async fn update(&self, catalog: &Catalog) -> Result<()> {
        let Some(given) = self.given else {
            return self.raise_from(catalog).await.map(drop);
        };
        // While the store was out of reach, a process without the setting may have raised it.
        let was_held = catalog::hold_replicas(&self.store, Some(HOLD)).await?;
        if !was_held && catalog.replicas.least >= given {
            while !self.impose(given).await? {}
        }
        Ok(())
    }

    pub async fn count(&self) {
        let (store, catalog) = (&self.store, Tag::catalog());
        let mut primaries = Vec::<(Primary, &Tag)>::new();
        for tag in self.partitions.iter().chain([&catalog]) {
            let primary = store.router.primary_of(tag.slot);
            let is_new = |primary: &Primary| primaries.iter().all(|known| known.0 != *primary);
            primaries.extend(primary.filter(is_new).map(|primary| (primary, tag)));
        }
        let counting = primaries.into_iter().map(async |(primary, tag)| {
            let write = store.call(Script::Keyspace, tag, &[], "beat", Consistency::Primary);
            let in_step = store.router.replicas_in_step(&primary, write).await;
            (primary, in_step)
        });
        let counts = join_all(counting).await;
        *self.counts.lock() = counts;
    }

    pub fn stats(&self) -> Vec<StoreReplicas> {
        let (required, counts) = (self.store.router.required(), self.counts.lock());
        let of_primary = |(primary, in_step): &(Primary, u32)| StoreReplicas {
            primary: primary.address.to_string(),
            required: required.of(primary),
            in_step: *in_step,
        };
        counts.iter().map(of_primary).collect()
    }

    /// The recorded numbers may be impossible to meet, so this read does not wait for replicas.
    async fn catalog(&self) -> Result<Arc<Catalog>> {
        Catalog::served(&self.store, &Reading::of(&self.store).await?).await
    }

    /// False if another change to the catalog came first.
    async fn impose(&self, count: u32) -> Result<bool> {
        let (catalog, required) = (self.catalog().await?, RequiredReplicas::each(count));
        if count > catalog.replicas.least {
            // A number that cannot be met would stop every running replica.
            self.store.router.require(&required);
            (Keyspace::new(&self.store, &self.partitions, 0).probe()).await?;
        }
        self.record(&catalog, &required).await
    }

    async fn raise(&self) -> Result<bool> {
        self.raise_from(&*self.catalog().await?).await
    }

    async fn raise_from(&self, catalog: &Catalog) -> Result<bool> {
        let required = catalog.replicas.raised_to(&self.counts.lock());
        if required == catalog.replicas || catalog::hold_replicas(&self.store, None).await? {
            return Ok(true);
        }
        self.record(catalog, &required).await
    }

    async fn record(&self, catalog: &Catalog, required: &RequiredReplicas) -> Result<bool> {
        if *required == catalog.replicas {
            return Ok(true);
        }
        let done = catalog::commit(&self.store, Some(catalog), &Edit::replicas(required)).await?;
        if done {
            tracing::info!("answers now wait for {required}");
        }
        Ok(done)
    }
}
