//! What the store records about itself and its sets. Every change is a compare-and-swap on the
//! catalog's revision.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::Value;
use serde::{Deserialize, Serialize};

use crate::engine::redis::net::{RequiredReplicas, ScriptCall};
use crate::engine::redis::store::client::Consistency::{self, Primary, Replicated};
use crate::engine::redis::store::client::{RedisStore, parse};
use crate::engine::redis::store::codec;
use crate::engine::redis::store::layout::{ALL_KEYS, FORMAT, MAX_PARTITIONS, Tag};
use crate::engine::redis::store::scripts::Script;
use crate::model::SetSettings;
use crate::util::{Millis, millis};
use crate::{Error, Result};

/// For this long after a server has taken an empty store for a new one, any server that knew earlier
/// data may still mark the store as having lost it. An older store is more likely another
/// deployment's.
const OPEN_TO_MARKS: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Catalog {
    revision: String,
    /// The random id of the store's data.
    pub id: String,
    pub format: u32,
    pub partitions: u16,
    pub replicas: RequiredReplicas,
    /// When a server took the empty store for a new one, unless an operator has vouched for that.
    pub begun: Option<Millis>,
    /// The name of the restore that is filling the store, if one is.
    pub restore: Option<String>,
    pub sets: BTreeMap<String, ListedSet>,
    /// The ids of deleted sets whose keys may still be there.
    pub trash: Vec<u64>,
}

/// A set as the catalog lists it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListedSet {
    /// Never reused, so a deleted set's keys cannot show in a new set of the same name.
    pub id: u64,
    pub settings: SetSettings,
}

/// What the catalog's node holds at one moment.
pub struct CatalogSnapshot {
    pub catalog: Option<Arc<Catalog>>,
    /// The id of the data that the store is marked as having lost.
    pub lost: Option<String>,
    /// By the store's clock.
    pub now: Millis,
    /// Whether the store's replicas are known to have this revision.
    confirmed: bool,
}

/// A field of the catalog to set. An empty value deletes the field.
pub struct Edit {
    hash: CatalogHash,
    field: String,
    value: String,
}

/// One of the catalog's hashes, numbered by its position in the `KEYS` of catalog.lua.
#[derive(Clone, Copy)]
enum CatalogHash {
    Meta = 2,
    Sets,
    Trash,
    Lost,
}

impl Edit {
    fn set(hash: CatalogHash, field: impl ToString, value: impl ToString) -> Self {
        Self {
            hash,
            field: field.to_string(),
            value: value.to_string(),
        }
    }

    fn delete(hash: CatalogHash, field: impl ToString) -> Self {
        Self::set(hash, field, "")
    }

    pub fn meta(field: &str, value: impl ToString) -> Self {
        Self::set(CatalogHash::Meta, field, value)
    }

    /// Adds a set to the list, or replaces its settings.
    pub fn list(set: &ListedSet) -> Result<Self> {
        let json = serde_json::to_string(set).map_err(|e| Error::Invalid(e.to_string()))?;
        Ok(Self::set(CatalogHash::Sets, &set.settings.name, json))
    }

    /// Moves a set from the list to the trash.
    pub fn discard(set: &ListedSet) -> [Self; 2] {
        [
            Self::delete(CatalogHash::Sets, &set.settings.name),
            Self::set(CatalogHash::Trash, set.id, "1"),
        ]
    }

    /// Takes a set whose keys are gone out of the trash.
    pub fn cleared(id: u64) -> Self {
        Self::delete(CatalogHash::Trash, id)
    }

    pub fn replicas(required: &RequiredReplicas) -> [Self; 2] {
        let more: Vec<String> = required
            .more
            .iter()
            .map(|(node, count)| format!("{node}={count}"))
            .collect();
        [
            Self::meta("replicas", required.least),
            Self::meta("more-replicas", more.join(" ")),
        ]
    }

    /// Records that the operator knows of any loss, so that the store is not marked, now or later.
    pub fn vouch() -> [Self; 2] {
        [
            Self::delete(CatalogHash::Lost, "id"),
            Self::delete(CatalogHash::Meta, "begun"),
        ]
    }
}

fn call(store: &RedisStore, op: &str, consistency: Consistency) -> ScriptCall {
    let tag = Tag::catalog();
    let keys = ["meta", "sets", "trash", "lost"].map(|name| tag.key(name));
    store.call(Script::Catalog, &tag, &keys, op, consistency)
}

/// Applies the edits if the catalog is still `from`, and returns whether it did. Nobody acts on the
/// edits before [`Catalog::read`] has seen them reach the store's replicas.
pub async fn commit(store: &RedisStore, from: Option<&Catalog>, edits: &[Edit]) -> Result<bool> {
    let revision = from.map_or("", |catalog| &catalog.revision);
    let mut commit = call(store, "commit", Primary).with((revision, store.unique()));
    for Edit { hash, field, value } in edits {
        commit = commit.with((*hash as u32, field, value));
    }
    store.ask(commit).await
}

/// Returns whether a server holds the number of replicas where an operator set it. With a `span`,
/// also holds it for that long from now.
pub async fn hold_replicas(store: &RedisStore, span: Option<Duration>) -> Result<bool> {
    let hold = call(store, "hold", Primary).with(span.map(millis));
    store.ask(hold).await
}

/// Marks the store as having lost the data with this id, so that no server starts on it. Every
/// read that finds the data gone tries again, so a failure here needs no report of its own.
pub async fn mark_lost(store: &RedisStore, id: &str) {
    if store.is_replaced.load(Relaxed) {
        return;
    }
    let mark = call(store, "mark", Primary).with((id, millis(OPEN_TO_MARKS)));
    let marked: Result<bool> = store.ask(mark).await;
    if marked == Ok(false) {
        store.is_replaced.store(true, Relaxed);
    }
}

pub fn lost_data(id: &str) -> Error {
    Error::Unavailable(format!(
        "the store has lost its data, so every old key would be new again: bring the data back, \
         or delete what is left of {ALL_KEYS} and either restore a backup or start firstseen with \
         --store-start-afresh {id}"
    ))
}

pub fn lost_list() -> Error {
    Error::Unavailable(format!(
        "the store has lost its list of sets, but still has other keys: bring back the node that \
         held the list, or delete {ALL_KEYS} on every node and then restore a backup"
    ))
}

impl CatalogSnapshot {
    /// Reads the primary's state, whichever data it holds. This writes nothing, and does not wait for
    /// replicas.
    pub async fn of(store: &RedisStore) -> Result<Self> {
        Self::fetch(store, None, Primary).await
    }

    /// Whether a new catalog would replace nothing: there is none, or only one that a server began
    /// before it learned of the loss.
    pub fn is_vacant(&self) -> bool {
        match &self.catalog {
            None => true,
            Some(catalog) => self.lost.is_some() && catalog.sets.is_empty(),
        }
    }

    /// The sets are sent and parsed only if the revision differs from that of `known`.
    async fn fetch(
        store: &RedisStore,
        known: Option<&Arc<Catalog>>,
        consistency: Consistency,
    ) -> Result<Self> {
        type Fields = (Millis, bool, String, HashMap<String, String>, Value, Value);
        let known_revision = known.map_or("", |known| &known.revision);
        let read = call(store, "read", consistency).with(known_revision);
        let (now, is_whole, lost_id, meta, sets, trash): Fields = store.ask(read).await?;

        let revision = meta.get("revision");
        let catalog = if meta.is_empty() {
            None
        } else if let Some(known) = known
            && Some(&known.revision) == revision
        {
            Some(known.clone())
        } else {
            Some(Arc::new(Catalog::parse(&meta, sets, trash)?))
        };
        if !is_whole {
            return Err(lost_list());
        }

        // The mark is void once the data has come back.
        let is_marked = !lost_id.is_empty() && Some(&lost_id) != meta.get("id");
        Ok(Self {
            catalog,
            lost: if is_marked { Some(lost_id) } else { None },
            now,
            confirmed: meta.get("confirmed") == revision,
        })
    }
}

impl Catalog {
    /// Reads the catalog that this server serves, and makes the router wait for the replicas that it
    /// requires. A revision that is not yet confirmed is read again, waiting for those replicas.
    pub async fn read(store: &RedisStore, known: Option<&Arc<Self>>) -> Result<Arc<Self>> {
        let mut consistency = Primary;
        loop {
            let snapshot = CatalogSnapshot::fetch(store, known, consistency).await?;
            let catalog = Self::served(store, &snapshot).await?;
            let requirement_changed = store.router.require(&catalog.replicas);
            if snapshot.confirmed || !catalog.replicas.any() {
                return Ok(catalog);
            }
            if consistency == Replicated && !requirement_changed {
                // Record the confirmation, so that later readers need not wait, and a server can
                // start while replicas are missing.
                let confirm = call(store, "confirm", Primary).with(&catalog.revision);
                store.send(confirm).await?;
                return Ok(catalog);
            }
            consistency = Replicated;
        }
    }

    /// The snapshot's catalog, if it is the one that this server serves. If that data is gone, this
    /// marks the store and fails.
    pub async fn served(store: &RedisStore, snapshot: &CatalogSnapshot) -> Result<Arc<Self>> {
        let id = store.id.get().expect("set before any set is opened");
        match (&snapshot.catalog, &snapshot.lost) {
            (_, Some(lost)) => Err(lost_data(lost)),
            (Some(catalog), None) if catalog.id == *id => {
                store.is_replaced.store(false, Relaxed);
                Ok(catalog.clone())
            }
            _ => {
                mark_lost(store, id).await;
                if !store.is_replaced.load(Relaxed) {
                    return Err(lost_data(id));
                }
                Err(Error::Unavailable(
                    "the store has lost the data that this firstseen was serving, and now holds \
                     other data: restart firstseen to serve that"
                        .into(),
                ))
            }
        }
    }

    fn parse(meta: &HashMap<String, String>, sets: Value, trash: Value) -> Result<Self> {
        let field = |name: &str| meta.get(name).ok_or_else(codec::damaged);
        let number = |name| field(name)?.parse::<u32>().map_err(|_| codec::damaged());
        let format = number("format")?;
        if format > FORMAT {
            return Err(Error::Unavailable(format!(
                "the store's data is in format {format}, and this firstseen reads format \
                 {FORMAT}: run a newer firstseen"
            )));
        }

        let partitions = match u16::try_from(number("partitions")?) {
            Ok(partitions @ 1..=MAX_PARTITIONS) => partitions,
            _ => return Err(codec::damaged()),
        };
        let mut more = BTreeMap::new();
        if let Some(list) = meta.get("more-replicas") {
            for item in list.split(' ') {
                let (node, count) = item.split_once('=').ok_or_else(codec::damaged)?;
                more.insert(
                    node.to_owned(),
                    count.parse().map_err(|_| codec::damaged())?,
                );
            }
        }
        let mut listed = BTreeMap::new();
        for (name, json) in parse::<HashMap<String, String>>(sets)? {
            let set = serde_json::from_str(&json).map_err(|_| codec::damaged())?;
            listed.insert(name, set);
        }
        Ok(Self {
            revision: field("revision")?.clone(),
            id: field("id")?.clone(),
            format,
            partitions,
            replicas: RequiredReplicas {
                least: number("replicas")?,
                more,
            },
            begun: meta.get("begun").and_then(|time| time.parse().ok()),
            restore: meta.get("restore").cloned(),
            sets: listed,
            trash: parse::<HashMap<u64, u8>>(trash)?.into_keys().collect(),
        })
    }

    pub fn check_partitions(&self, wanted: Option<u16>) -> Result<()> {
        match wanted {
            Some(wanted) if wanted != self.partitions => Err(Error::Unavailable(format!(
                "the store has {} partitions, not {wanted}: --store-partitions is fixed at first \
                 start, and changes only by a backup and a restore",
                self.partitions
            ))),
            _ => Ok(()),
        }
    }

    pub fn check_restored(&self) -> Result<()> {
        match self.restore {
            None => Ok(()),
            Some(_) => Err(Error::Unavailable(
                "a restore into the store has not finished: let it end, or run `firstseen restore` \
                 again"
                    .into(),
            )),
        }
    }
}
