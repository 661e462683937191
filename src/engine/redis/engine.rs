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
use super::catalog::record::{self, Edit, ListedSet};
use super::catalog::store_replicas::ReplicaCounter;
use super::context::Context;
use super::filter::saved::save_filter;
use super::options::RedisOptions;
use super::partitions::status;
use super::registry::{CatalogView, Registry, VIEW_LIFE};
use super::store::client::RedisStore;
use super::store::layout::Tag;
use super::{adopt, maintenance};
use crate::engine::limits::{check_set_fits, first_filter};
use crate::engine::{Chunks, Engine, EngineOptions, EngineStats, KeySet, Put};
use crate::filter::MemoryBudget;
use crate::model::{Record, SetChange, SetSettings};
use crate::{Error, Result};

pub struct RedisEngine {
    context: Arc<Context>,
    registry: Arc<Registry>,
    /// Held while a set is created or changed, so that two sets cannot count on the same free memory.
    changing: Mutex<()>,
    maintenance: JoinHandle<()>,
}

impl RedisEngine {
    /// Fails on a store that is unsafe, in a newer format, not wholly restored, or has lost its data.
    pub async fn connect(url: &str, redis: RedisOptions, options: EngineOptions) -> Result<Self> {
        let store = Arc::new(RedisStore::connect(url, &redis).await?);
        let catalog = adopt::adopt(&store, &redis).await?;
        let tags = Tag::of_partitions(catalog.partitions);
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
            store_id = catalog.id,
            partitions = catalog.partitions,
            "connected to the shared store; answers wait for {required}"
        );
        Ok(Self {
            maintenance: tokio::spawn(maintenance::run(context.clone(), registry.clone())),
            context,
            registry,
            changing: Mutex::default(),
        })
    }

    /// Applies the edits and renews the view. Returns false if another change to the catalog came
    /// first.
    async fn commit(&self, view: &CatalogView, edits: &[Edit]) -> Result<bool> {
        let done = record::commit(&self.context.store, Some(&view.catalog), edits).await?;
        self.registry.current().await?;
        Ok(done)
    }

    /// Returns false if another change to the catalog came first.
    async fn create(&self, view: &CatalogView, settings: SetSettings) -> Result<bool> {
        let Context { store, budget, .. } = &*self.context;
        let present = view.catalog.sets.values().map(|set| &set.settings.rules);
        check_set_fits(&settings, present, self.context.options.max_sets)?;
        // This only refuses a filter that does not fit. The set gets its filter when it is opened.
        first_filter(&settings, budget)?;

        let id = store.unique();
        let keyspace = Keyspace::new(store, &self.context.tags, id);
        if let Err(why) = keyspace.create().await {
            // The catalog does not list these keys, so no maintenance would clear them.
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

            let settings = change.apply(&listed.settings)?;
            if settings == listed.settings {
                return Ok(Put::Unchanged);
            }
            if !may_change {
                return Ok(Put::Refused);
            }
            let filter = &set.partitions.mirror.filter;
            filter.check_spec(settings.filter_spec())?;
            let listing = Edit::list(&ListedSet {
                id: listed.id,
                settings,
            })?;
            if self.commit(&view, &[listing]).await? {
                drop(changing);
                // Wait until no server can still use a view from before the change.
                sleep(VIEW_LIFE).await;
                return Ok(Put::Changed);
            }
        }
    }

    async fn delete_set(&self, name: &str) -> Result<()> {
        loop {
            let view = self.registry.current().await?;
            let Some(listed) = view.catalog.sets.get(name) else {
                return Err(Error::UnknownSet(name.into()));
            };
            if self.commit(&view, &Edit::discard(listed)).await? {
                // If this fails or is dropped, any server's maintenance clears the keys.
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
        // Refuse now if a partition is lost or out of reach, instead of cutting the stream short.
        for set in &sets {
            status::read(&set.partitions).await?;
        }
        let records = stream::iter(sets)
            .flat_map(|set| dump::records(set.settings(), set.partitions.clone()));
        let until_failure = records.scan(false, |has_failed, chunk| {
            if *has_failed {
                return std::future::ready(None);
            }
            *has_failed = chunk.is_err();
            std::future::ready(Some(chunk))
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

    /// Succeeds even if a filter cannot be saved, which only costs the next start a scan.
    async fn close(&self) -> Result<()> {
        self.maintenance.abort();
        let view = self.registry.last();
        for set in view.sets.values() {
            set.partitions.filter_task.stop();
        }
        // Saving reads the store, and so also marks a store that has just been emptied.
        for set in view.sets.values() {
            match save_filter(set.partitions.clone()).await {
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
