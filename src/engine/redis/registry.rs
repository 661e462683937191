//! This replica's view of the catalog, with an open set for each that it lists.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::catalog::record::Catalog;
use super::context::Context;
use super::set::RedisSet;
use crate::{Error, Result};

/// A request may use a view of this age. Whoever changes or deletes a set waits this long before
/// answering, so every later request sees the change, at any replica.
pub const VIEW_LIFE: Duration = Duration::from_millis(200);

pub struct CatalogView {
    pub catalog: Arc<Catalog>,
    pub sets: BTreeMap<String, Arc<RedisSet>>,
    /// When the read was sent.
    read_at: Instant,
}

pub struct Registry {
    context: Arc<Context>,
    view: RwLock<Arc<CatalogView>>,
    renewing: Mutex<()>,
}

impl Registry {
    pub async fn open(context: Arc<Context>) -> Result<Self> {
        let view = read(&context, None).await?;
        Ok(Self {
            context,
            view: RwLock::new(view),
            renewing: Mutex::default(),
        })
    }

    pub fn last(&self) -> Arc<CatalogView> {
        self.view.read().clone()
    }

    /// A view that is good enough for a request that has just come.
    pub async fn recent(&self) -> Result<Arc<CatalogView>> {
        let view = self.last();
        let age = view.read_at.elapsed();
        if age >= VIEW_LIFE {
            return self.current().await;
        }
        // One request renews the view early, so that under load the others never wait for it.
        if age >= VIEW_LIFE / 2
            && let Ok(_renewing) = self.renewing.try_lock()
        {
            return self.renew().await;
        }
        Ok(view)
    }

    /// A view that was read after this call began. Callers that wait together share one read.
    pub async fn current(&self) -> Result<Arc<CatalogView>> {
        let asked_at = Instant::now();
        let patience = self.context.store.router.timeout() / 2;
        let _renewing = timeout(patience, self.renewing.lock())
            .await
            .map_err(|_| Error::Unavailable("the store did not list its sets in time".into()))?;
        match self.last() {
            view if view.read_at >= asked_at => Ok(view),
            _ => self.renew().await,
        }
    }

    async fn renew(&self) -> Result<Arc<CatalogView>> {
        let view = read(&self.context, Some(&self.last())).await?;
        *self.view.write() = view.clone();
        Ok(view)
    }
}

async fn read(context: &Arc<Context>, last: Option<&CatalogView>) -> Result<Arc<CatalogView>> {
    let read_at = Instant::now();
    let catalog = Catalog::read(&context.store, last.map(|view| &view.catalog)).await?;
    catalog.check_restored()?;
    catalog.check_partitions(Some(context.tags.len() as u16))?;

    let mut sets = last.map(|view| view.sets.clone()).unwrap_or_default();
    if last.is_none_or(|view| !Arc::ptr_eq(&view.catalog, &catalog)) {
        sets.retain(|name, set| {
            let listed =
                (catalog.sets.get(name)).filter(|listed| listed.id == set.partitions.keyspace.id);
            match listed {
                Some(listed) => set.change(&listed.settings),
                None => set.retire(),
            }
            listed.is_some()
        });
        for (name, listed) in &catalog.sets {
            if !sets.contains_key(name) {
                sets.insert(name.clone(), RedisSet::open(context, listed).await);
            }
        }
    }
    Ok(Arc::new(CatalogView {
        catalog,
        sets,
        read_at,
    }))
}
