//! Taking a store into use at start-up: an empty one is set up, an older one is upgraded, and one
//! that has lost its data is refused.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::catalog::record::{self, Catalog, CatalogSnapshot, Edit};
use super::catalog::store_replicas::check_met;
use super::net::RequiredReplicas;
use super::options::RedisOptions;
use super::registry::VIEW_LIFE;
use super::store::client::RedisStore;
use super::store::layout::{ALL_KEYS, FORMAT, MAX_PARTITIONS, Tag};
use crate::util::millis;
use crate::{Error, Result};

/// A new store and an emptied one look alike. Running servers read the catalog every `VIEW_LIFE`, so
/// nobody serves a new store until they have had this long to mark it as emptied. A server that is
/// still waiting on a dead connection marks it later, and only a pinned id covers the time until then.
const TIME_TO_OBJECT: Duration = VIEW_LIFE.saturating_mul(3);

/// The number of partitions on a cluster, unless the operator gives one.
const CLUSTER_PARTITIONS: u16 = 64;

/// Returns the catalog to serve. Other servers may be starting too, so the store is read again after
/// every change and every wait.
pub async fn adopt(store: &Arc<RedisStore>, options: &RedisOptions) -> Result<Arc<Catalog>> {
    let mut has_waited = false;
    loop {
        let snapshot = CatalogSnapshot::of(store).await?;
        check_id(store, &snapshot, options).await?;
        if let Some(lost) = &snapshot.lost
            && options.start_afresh.as_ref() != Some(lost)
        {
            return Err(record::lost_data(lost));
        }
        let (Some(catalog), None) = (&snapshot.catalog, &snapshot.lost) else {
            set_up(store, &snapshot, options).await?;
            continue;
        };

        catalog.check_restored()?;
        catalog.check_partitions(options.partitions)?;
        if catalog.format < FORMAT {
            upgrade(store, catalog, options).await?;
            continue;
        }
        let is_new = |begun| snapshot.now.saturating_sub(begun) < millis(TIME_TO_OBJECT);
        if catalog.begun.is_some_and(is_new) && !has_waited {
            sleep(TIME_TO_OBJECT).await;
            has_waited = true;
            continue;
        }
        store.id.get_or_init(|| catalog.id.clone());
        return Ok(catalog.clone());
    }
}

/// Writes a first catalog if the store is vacant, and removes the mark of a loss, which the operator
/// must have accepted. Does nothing if another change to the catalog comes first.
async fn set_up(
    store: &RedisStore,
    snapshot: &CatalogSnapshot,
    options: &RedisOptions,
) -> Result<()> {
    let mut edits = Vec::new();
    if snapshot.is_vacant() {
        edits = first_edits(store, options).await?;
        edits.push(Edit::meta("begun", snapshot.now));
    }
    let is_afresh = snapshot.lost.is_some();
    if is_afresh {
        edits.extend(Edit::vouch());
    }
    let committed = record::commit(store, snapshot.catalog.as_deref(), &edits).await?;
    if committed && is_afresh {
        tracing::warn!("starting afresh: the keys that the store has lost are new again");
    }
    Ok(())
}

/// Raises the store's format, and gives running servers time to notice.
async fn upgrade(store: &Arc<RedisStore>, catalog: &Catalog, options: &RedisOptions) -> Result<()> {
    // Servers of older releases refuse the store from now on, so if this start is going to fail for
    // lack of replicas, it must fail first.
    check_met(store, catalog, options.replicas.unwrap_or(0)).await?;
    tracing::info!("upgrading the store to format {FORMAT}");
    record::commit(store, Some(catalog), &[Edit::meta("format", FORMAT)]).await?;
    sleep(2 * VIEW_LIFE).await;
    Ok(())
}

/// Fails if the operator has pinned an id that the store does not have. An empty store is then also
/// marked as having lost that data.
async fn check_id(
    store: &RedisStore,
    snapshot: &CatalogSnapshot,
    options: &RedisOptions,
) -> Result<()> {
    let Some(wanted) = &options.id else {
        return Ok(());
    };
    let why = match &snapshot.catalog {
        Some(catalog) if catalog.id == *wanted => return Ok(()),
        Some(catalog) => format!(
            "`store_id` is {wanted}, but the store's id is {}: check its URL, or change `store_id` \
             if this is the data to serve",
            catalog.id
        ),
        None => {
            record::mark_lost(store, wanted).await;
            format!(
                "`store_id` is {wanted}, but the store is empty: check its URL, bring the data back \
                 or restore a backup. To begin with no keys, remove `store_id` from the \
                 configuration, start with --store-start-afresh {}, and pin the id that is then logged",
                snapshot.lost.as_ref().unwrap_or(wanted)
            )
        }
    };
    Err(Error::Unavailable(why))
}

/// The edits that set up a vacant store.
pub async fn first_edits(store: &RedisStore, options: &RedisOptions) -> Result<Vec<Edit>> {
    // The catalog is written before any other key, so a racing first start is not taken for a loss.
    let mark = Tag::catalog().key("lost");
    if store.router.has_key_like(ALL_KEYS, &mark).await?
        && CatalogSnapshot::of(store).await?.catalog.is_none()
    {
        return Err(record::lost_list());
    }

    let usual = if store.router.is_cluster() {
        CLUSTER_PARTITIONS
    } else {
        1
    };
    let partitions = options.partitions.unwrap_or(usual);
    if !(1..=MAX_PARTITIONS).contains(&partitions) {
        let why = format!("--store-partitions must be from 1 to {MAX_PARTITIONS}");
        return Err(Error::Invalid(why));
    }

    // If the operator's number is above the replicas found, it is recorded later, once it is met.
    let found = store.router.fewest_replicas().await?;
    let replicas = options.replicas.map_or(found, |given| given.min(found));
    let mut edits = vec![
        Edit::meta("format", FORMAT),
        Edit::meta("id", store.unique()),
        Edit::meta("partitions", partitions),
    ];
    edits.extend(Edit::replicas(&RequiredReplicas::each(replicas)));
    Ok(edits)
}
