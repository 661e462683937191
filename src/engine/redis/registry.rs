//! This server's view of the catalog, with an open set for each set that the catalog lists.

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
/// answering, so every later request sees the change, at any server.
pub const VIEW_LIFE: Duration = Duration::from_millis(200);

pub struct CatalogView {
    pub catalog: Arc<Catalog>,
    pub sets: BTreeMap<String, Arc<RedisSet>>,
    /// When the read of the catalog was sent.
    read_at: Instant,
}

pub struct Registry {
    context: Arc<Context>,
    view: RwLock<Arc<CatalogView>>,
    /// Held while the catalog is read and its new sets are opened.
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

    /// The latest view, however old it is.
    pub fn last(&self) -> Arc<CatalogView> {
        self.view.read().clone()
    }

    /// A view that is younger than `VIEW_LIFE`, as a request needs.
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
        let view = self.last();
        if view.read_at >= asked_at {
            return Ok(view);
        }
        self.renew().await
    }

    /// The caller holds `renewing`.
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
        update_sets(context, &mut sets, &catalog).await;
    }
    Ok(Arc::new(CatalogView {
        catalog,
        sets,
        read_at,
    }))
}

/// Changes, retires and opens sets, so that they match the catalog.
async fn update_sets(
    context: &Arc<Context>,
    sets: &mut BTreeMap<String, Arc<RedisSet>>,
    catalog: &Catalog,
) {
    sets.retain(|name, set| match catalog.sets.get(name) {
        Some(listed) if listed.id == set.partitions.keyspace.id => {
            set.change(&listed.settings);
            true
        }
        // The set is deleted, even if a new one has its name.
        _ => {
            set.retire();
            false
        }
    });
    for (name, listed) in &catalog.sets {
        if !sets.contains_key(name) {
            sets.insert(name.clone(), RedisSet::open(context, listed).await);
        }
    }
}
