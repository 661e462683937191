//! The store as a whole: connecting to it, and creating, changing and deleting its sets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::backup::dump;
use super::catalog::keyspace::{self, Keyspace};
use super::catalog::record::{Edit, ListedSet};
use super::catalog::store_replicas::ReplicaCounter;
use super::context::Context;
use super::options::RedisOptions;
use super::partitions::status;
use super::registry::{CatalogView, Registry, VIEW_LIFE};
use super::store::layout::Tag;
use super::store::scripts::RedisStore;
use super::{adopt, catalog, filter, maintenance};
use crate::engine::limits::{check_set_fits, first_filter};
use crate::engine::{Chunks, Engine, EngineOptions, EngineStats, KeySet, Put};
use crate::filter::MemoryBudget;
use crate::model::{Record, SetChange, SetSettings};
use crate::{Error, Result};

pub struct RedisEngine {
    context: Arc<Context>,
    registry: Arc<Registry>,
    /// One change at a time, so that two new sets cannot count on the same free memory.
    changing: Mutex<()>,
    maintenance: JoinHandle<()>,
}

impl RedisEngine {
    /// Fails on a store that is unsafe, in a newer format, not wholly restored, or has lost its data.
    pub async fn connect(url: &str, redis: RedisOptions, options: EngineOptions) -> Result<Self> {
        let store = Arc::new(RedisStore::connect(url, &redis).await?);
        let catalog = adopt::adopt(&store, &redis).await?;
        let (store_id, partitions) = (&catalog.id, catalog.partitions);
        let tags = Tag::of_partitions(partitions);
        let replica_counter = ReplicaCounter::start(store.clone(), &tags, redis.replicas).await?;
        let context = Arc::new(Context {
            store,
            tags,
            replica_counter,
            budget: MemoryBudget::new(options.total_filter_memory),
            options,
            failed_commits: AtomicU64::new(0),
        });
        let registry = Arc::new(Registry::open(context.clone()).await?);
        let required = context.store.router.required();
        tracing::info!(
            store_id,
            partitions,
            "connected to the shared store; answers wait for {required}"
        );
        Ok(Self {
            maintenance: tokio::spawn(maintenance::run(context.clone(), registry.clone())),
            context,
            registry,
            changing: Mutex::default(),
        })
    }

    /// Whether the edits were applied; false if another replica changed the catalog first.
    async fn commit(&self, view: &CatalogView, edits: &[Edit]) -> Result<bool> {
        let done = catalog::record::commit(&self.context.store, Some(&view.catalog), edits).await?;
        self.registry.current().await?;
        Ok(done)
    }

    async fn create(&self, view: &CatalogView, settings: SetSettings) -> Result<bool> {
        let Context { store, budget, .. } = &*self.context;
        let present = view.catalog.sets.values().map(|set| &set.settings.rules);
        check_set_fits(&settings, present, self.context.options.max_sets)?;
        // Only to refuse a filter that does not fit.
        first_filter(&settings, budget)?;
        let id = store.unique();
        let keyspace = Keyspace::new(store, &self.context.tags, id);
        if let Err(why) = keyspace.create().await {
            // Nothing lists it, so nobody else would clear it.
            let _ = keyspace.clear().await;
            return Err(why);
        }
        let listing = Edit::list(&ListedSet { id, settings })?;
        let created = self.commit(view, &[listing]).await?;
        if !created {
            keyspace.clear().await?;
        }
        Ok(created)
    }
}

#[async_trait]
impl Engine for RedisEngine {
    async fn set(&self, name: &str) -> Result<Arc<dyn KeySet>> {
        let mut view = self.registry.recent().await?;
        if !view.sets.contains_key(name) {
            view = self.registry.current().await?;
        }
        match view.sets.get(name) {
            Some(set) => Ok(set.clone()),
            None => Err(Error::UnknownSet(name.into())),
        }
    }

    async fn sets(&self) -> Result<Vec<Arc<dyn KeySet>>> {
        let view = self.registry.current().await?;
        Ok(view.sets.values().map(|set| set.clone() as _).collect())
    }

    async fn put_set(&self, name: &str, change: SetChange, may_change: bool) -> Result<Put> {
        let changing = self.changing.lock().await;
        loop {
            let view = self.registry.current().await?;
            let (Some(listed), Some(set)) = (view.catalog.sets.get(name), view.sets.get(name))
            else {
                if self.create(&view, change.create(name)?).await? {
                    return Ok(Put::Created);
                }
                continue;
            };
            let (id, settings) = (listed.id, change.apply(&listed.settings)?);
            if settings == listed.settings {
                return Ok(Put::Unchanged);
            }
            if !may_change {
                return Ok(Put::Refused);
            }
            set.partitions
                .mirror
                .filter
                .check_spec(settings.filter_spec())?;
            let listing = Edit::list(&ListedSet { id, settings })?;
            if self.commit(&view, &[listing]).await? {
                drop(changing);
                sleep(VIEW_LIFE).await;
                return Ok(Put::Changed);
            }
        }
    }

    async fn delete_set(&self, name: &str) -> Result<()> {
        loop {
            let view = self.registry.current().await?;
            let listed = view.catalog.sets.get(name);
            let listed = listed.ok_or_else(|| Error::UnknownSet(name.into()))?;
            if self.commit(&view, &Edit::discard(listed)).await? {
                // If this fails or is dropped, any replica's maintenance clears the keys.
                let Context { store, tags, .. } = &*self.context;
                let _ = Keyspace::new(store, tags, listed.id).clear().await;
                sleep(VIEW_LIFE).await;
                return Ok(());
            }
        }
    }

    async fn dump(&self) -> Result<Chunks<Record>> {
        let view = self.registry.current().await?;
        let sets: Vec<_> = view.sets.values().cloned().collect();
        // A partition that is lost or out of reach is a refusal, not a stream that is cut short.
        for set in &sets {
            status::read(&set.partitions).await?;
        }
        let records = stream::iter(sets)
            .flat_map(|set| dump::records(set.settings(), set.partitions.clone()));
        let until_failure = records.scan(false, |failed, chunk| {
            let go_on = !std::mem::replace(failed, chunk.is_err());
            std::future::ready(go_on.then_some(chunk))
        });
        Ok(until_failure.boxed())
    }

    async fn ready(&self) -> Result<()> {
        let Context { store, tags, .. } = &*self.context;
        self.registry.recent().await?;
        keyspace::probe(store, tags).await
    }

    fn stats(&self) -> EngineStats {
        let Context { store, budget, .. } = &*self.context;
        EngineStats {
            queued_jobs: store.queued_calls.load(Relaxed),
            queued_bytes: store.queued_bytes.load(Relaxed),
            failed_commits: self.context.failed_commits.load(Relaxed),
            sets: self.registry.last().sets.len() as u64,
            filter_bytes: budget.used(),
            filter_limit_bytes: budget.limit(),
            store_replicas: self.context.replica_counter.stats(),
            ..EngineStats::default()
        }
    }

    /// A filter that cannot be saved costs the next start a scan, and is no failure.
    async fn close(&self) -> Result<()> {
        self.maintenance.abort();
        let view = self.registry.last();
        view.sets
            .values()
            .for_each(|set| set.partitions.filter_task.stop());
        // This reads the store, and so also marks one that has just been emptied.
        for set in view.sets.values() {
            match filter::saved::save_filter(set.partitions.clone()).await {
                Ok(()) | Err(Error::UnknownSet(_)) => {}
                Err(why) => {
                    tracing::warn!("not every filter was saved: {why}");
                    break;
                }
            }
        }
        Ok(())
    }
}

impl Drop for RedisEngine {
    fn drop(&mut self) {
        self.maintenance.abort();
    }
}
