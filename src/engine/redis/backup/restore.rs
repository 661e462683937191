//! Fills an empty store from a backup. The catalog names the restore until it has finished, and no
//! server serves such a store.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use redis::Value;

use crate::engine::Restorer;
use crate::engine::redis::adopt;
use crate::engine::redis::catalog::keyspace::{self, Keyspace};
use crate::engine::redis::catalog::record::{self, Catalog, CatalogSnapshot, Edit, ListedSet};
use crate::engine::redis::catalog::store_replicas::ReplicaCounter;
use crate::engine::redis::net::ScriptCall;
use crate::engine::redis::options::RedisOptions;
use crate::engine::redis::store::client::Consistency::Replicated;
use crate::engine::redis::store::client::RedisStore;
use crate::engine::redis::store::codec::{self, Candidate, Described, Receipt};
use crate::engine::redis::store::layout::{FORMAT, Tag};
use crate::model::{KeyRules, LeaseId, Record, RetryId, SetSettings};
use crate::util::millis;
use crate::{Error, Result};

/// The `ttl` of every lease during a restore, so that none lapses. `finish` gives each its own.
const WHILE_RESTORING: Duration = Duration::from_secs(365 * 86_400);

/// Refuses a store with firstseen's data, unless that is what an unfinished restore left.
pub async fn restore_into(url: &str, options: RedisOptions) -> Result<Box<dyn Restorer>> {
    let store = Arc::new(RedisStore::connect(url, &options).await?);
    let name = store.unique().to_string();
    record_restore(&store, &name, &options).await?;

    let snapshot = CatalogSnapshot::of(&store).await?;
    let begun = Catalog::served(&store, &snapshot).await?;
    let tags = Tag::of_partitions(begun.partitions);
    ReplicaCounter::start(store.clone(), &tags, options.replicas).await?;
    let catalog = Catalog::read(&store, None).await?;
    keyspace::empty_trash(&store, &tags, &catalog).await?;
    Ok(Box::new(RedisRestorer {
        store,
        tags,
        replicas: options.replicas,
        name,
        sets: Vec::new(),
    }))
}

/// Records the restore in the catalog. Any sets of an unfinished restore go to the trash.
async fn record_restore(store: &RedisStore, name: &str, options: &RedisOptions) -> Result<()> {
    let snapshot = CatalogSnapshot::of(store).await?;
    let mut id = store.unique().to_string();
    let mut edits = Vec::new();
    if let Some(unfinished) = &snapshot.catalog
        && unfinished.restore.is_some()
    {
        unfinished.check_partitions(options.partitions)?;
        id.clone_from(&unfinished.id);
        edits.push(Edit::meta("format", FORMAT));
        edits.extend(unfinished.sets.values().flat_map(Edit::discard));
    } else if snapshot.is_vacant() {
        edits = adopt::first_edits(store, options).await?;
    } else {
        return Err(Error::Conflict(
            "the store already holds firstseen's data: restore into an empty one".into(),
        ));
    }

    let id = store.id.get_or_init(|| options.id.clone().unwrap_or(id));
    edits.extend([Edit::meta("id", id), Edit::meta("restore", name)]);
    edits.extend(Edit::vouch());
    if !record::commit(store, snapshot.catalog.as_deref(), &edits).await? {
        return Err(overtaken());
    }
    Ok(())
}

fn overtaken() -> Error {
    Error::Conflict("another firstseen took the store over during the restore".into())
}

struct RedisRestorer {
    store: Arc<RedisStore>,
    tags: Vec<Tag>,
    /// The operator's number of replicas.
    replicas: Option<u32>,
    /// The name of this restore in the catalog.
    name: String,
    sets: Vec<RestoredSet>,
}

struct RestoredSet {
    keyspace: Keyspace,
    rules: KeyRules,
    leases: Vec<(LeaseId, Duration)>,
}

#[async_trait]
impl Restorer for RedisRestorer {
    async fn write(&mut self, records: Vec<Record>) -> Result<()> {
        let mut keys = Vec::new();
        for record in records {
            match record {
                Record::Set(settings) => {
                    self.write_keys(std::mem::take(&mut keys)).await?;
                    self.add_set(settings).await?;
                }
                Record::Lease(id, ttl) => {
                    let set = self.last_set()?;
                    set.leases.push((id, ttl));
                    set.open_lease(id, WHILE_RESTORING).await?;
                }
                Record::Receipt(lease, retry_id, keys) => {
                    self.last_set()?.add_receipt(lease, retry_id, keys).await?;
                }
                Record::Key(key, row, unfinished) => keys.push(Described {
                    key,
                    row: codec::row(&row),
                    entry: unfinished.as_ref().map(codec::entry).unwrap_or_default(),
                }),
            }
        }
        self.write_keys(keys).await
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        for set in &self.sets {
            let opening = set.leases.iter().map(|&(id, ttl)| set.open_lease(id, ttl));
            try_join_all(opening).await?;
        }

        // A replica that attached during the restore must have all of the data too, so count the
        // replicas again, and wait for them in every partition.
        ReplicaCounter::start(self.store.clone(), &self.tags, self.replicas).await?;
        Catalog::read(&self.store, None).await?;
        keyspace::probe(&self.store, &self.tags).await?;
        self.commit(Edit::meta("restore", "")).await
    }
}

impl RedisRestorer {
    fn last_set(&mut self) -> Result<&mut RestoredSet> {
        let no_set = || Error::Invalid("the backup does not begin with a set".into());
        self.sets.last_mut().ok_or_else(no_set)
    }

    /// Applies the edit, unless the catalog no longer names this restore.
    async fn commit(&self, edit: Edit) -> Result<()> {
        let catalog = Catalog::read(&self.store, None).await?;
        if catalog.restore.as_ref() != Some(&self.name) {
            return Err(overtaken());
        }
        if !record::commit(&self.store, Some(&catalog), &[edit]).await? {
            return Err(overtaken());
        }
        // This read waits until the replicas have the edit.
        Catalog::read(&self.store, None).await?;
        Ok(())
    }

    async fn add_set(&mut self, settings: SetSettings) -> Result<()> {
        let id = self.store.unique();
        let rules = settings.rules.clone();
        self.commit(Edit::list(&ListedSet { id, settings })?)
            .await?;
        let keyspace = Keyspace::new(&self.store, &self.tags, id);
        keyspace.create().await?;
        self.sets.push(RestoredSet {
            keyspace,
            rules,
            leases: Vec::new(),
        });
        Ok(())
    }

    async fn write_keys(&mut self, keys: Vec<Described>) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let set = &*self.last_set()?;
        let hashes = keys.iter().map(|described| set.rules.hash(&described.key));
        let pieces = set.keyspace.split(hashes.enumerate());
        let writing = pieces.iter().map(|piece| {
            let mut call = set
                .keyspace
                .keys_call(piece.partition, "restore", Replicated);
            for &index in &piece.indexes {
                let Described { key, row, entry } = &keys[index];
                call = call.with((key, row, entry));
            }
            set.send(call)
        });
        try_join_all(writing).await?;
        Ok(())
    }
}

impl RestoredSet {
    /// Fails if state.lua reports, with a string, that the partition is not whole.
    async fn send(&self, call: ScriptCall) -> Result<()> {
        match self.keyspace.store.send(call).await?.value {
            Value::BulkString(loss) => Err(Error::Unavailable(format!(
                "the store lost data during the restore, or another restore began ({}): run it again",
                loss.escape_ascii()
            ))),
            _ => Ok(()),
        }
    }

    async fn open_lease(&self, id: LeaseId, ttl: Duration) -> Result<()> {
        let open = self.keyspace.leases_call("open", Replicated);
        self.send(open.with((id.to_string(), millis(ttl)))).await
    }

    async fn add_receipt(
        &self,
        lease: LeaseId,
        retry_id: RetryId,
        keys: Vec<Vec<u8>>,
    ) -> Result<()> {
        let candidate = |sent: Vec<u8>| Candidate {
            turn: None,
            key: self.rules.stored_form(&sent).into(),
            spelling: Some(sent),
        };
        let receipt = Receipt {
            sealed: true,
            candidates: keys.into_iter().map(candidate).collect(),
        };
        let swap = self.keyspace.leases_call("swap_receipt", Replicated);
        let arguments = (lease.to_string(), retry_id.0.get(), "", receipt.encode());
        self.send(swap.with(arguments)).await
    }
}
