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
use super::store::layout::{ALL_KEYS, FORMAT, MAX_PARTITIONS, Tag};
use super::store::scripts::RedisStore;
use crate::util::millis;
use crate::{Error, Result};

/// A new store and an emptied one look alike. Running replicas read the catalog every `VIEW_LIFE`,
/// so nobody serves a new store until they have had time to mark it. One that is still waiting on a
/// dead connection marks it later, and only a pinned id covers the time until then.
const TIME_TO_OBJECT: Duration = VIEW_LIFE.saturating_mul(3);

pub async fn adopt(store: &Arc<RedisStore>, options: &RedisOptions) -> Result<Arc<Catalog>> {
    let mut has_waited = false;
    loop {
        let snapshot = CatalogSnapshot::of(store).await?;
        check_id(store, &snapshot, options).await?;
        let is_afresh = match &snapshot.lost {
            Some(lost) if options.start_afresh.as_ref() != Some(lost) => {
                return Err(record::lost_data(lost));
            }
            lost => lost.is_some(),
        };
        let mut edits = Vec::new();
        if snapshot.is_vacant() {
            edits = first_edits(store, options).await?;
            edits.push(Edit::meta("begun", snapshot.now));
        }
        if is_afresh {
            edits.extend(Edit::vouch());
        }
        let Some(catalog) = snapshot.catalog.as_ref().filter(|_| edits.is_empty()) else {
            if record::commit(store, snapshot.catalog.as_deref(), &edits).await? && is_afresh {
                tracing::warn!("starting afresh: the keys that the store has lost are new again");
            }
            continue;
        };

        catalog.check_restored()?;
        catalog.check_partitions(options.partitions)?;
        let is_new = |begun| snapshot.now < begun + millis(TIME_TO_OBJECT);
        if catalog.format < FORMAT {
            // Older replicas refuse the store from now on, so a start that will fail must fail first.
            check_met(store, catalog, options.replicas.unwrap_or(0)).await?;
            tracing::info!("upgrading the store to format {FORMAT}");
            record::commit(store, Some(catalog), &[Edit::meta("format", FORMAT)]).await?;
            sleep(2 * VIEW_LIFE).await;
        } else if catalog.begun.is_some_and(is_new) && !has_waited {
            sleep(TIME_TO_OBJECT).await;
            has_waited = true;
        } else {
            store.id.get_or_init(|| catalog.id.clone());
            return Ok(catalog.clone());
        }
    }
}

async fn check_id(
    store: &RedisStore,
    snapshot: &CatalogSnapshot,
    options: &RedisOptions,
) -> Result<()> {
    let Some(wanted) = &options.id else {
        return Ok(());
    };
    Err(Error::Unavailable(match &snapshot.catalog {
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
    }))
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
    let usual = if store.router.is_cluster() { 64 } else { 1 };
    let partitions = options.partitions.unwrap_or(usual);
    if !(1..=MAX_PARTITIONS).contains(&partitions) {
        let why = format!("--store-partitions must be from 1 to {MAX_PARTITIONS}");
        return Err(Error::Invalid(why));
    }
    // A higher number is recorded later, once it has been met.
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
