//! What the store records about itself and its sets. Every change is a compare-and-swap on the
//! catalog's revision.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::Value;
use serde::{Deserialize, Serialize};

use crate::engine::redis::net::{RequiredReplicas, ScriptCall};
use crate::engine::redis::store::codec;
use crate::engine::redis::store::layout::{ALL_KEYS, FORMAT, MAX_PARTITIONS, Tag};
use crate::engine::redis::store::scripts::Consistency::{self, Primary, Replicated};
use crate::engine::redis::store::scripts::{RedisStore, Script, parse};
use crate::model::SetSettings;
use crate::util::{Millis, millis};
use crate::{Error, Result};

/// For this long after a replica has taken an empty store for a new one, any replica that knew
/// earlier data may still mark it. An older store is more likely another deployment's.
const OPEN_TO_MARKS: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Catalog {
    revision: String,
    pub id: String,
    pub format: u32,
    pub partitions: u16,
    pub replicas: RequiredReplicas,
    /// When a replica took the empty store for a new one, unless an operator has vouched for that.
    pub begun: Option<Millis>,
    /// Names the restore that is filling the store.
    pub restore: Option<String>,
    pub sets: BTreeMap<String, ListedSet>,
    /// The ids of deleted sets whose keys may still be there.
    pub trash: Vec<u64>,
}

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

/// A field to set or, with an empty value, to delete.
pub struct Edit(CatalogHash, String, String);

/// The position among the script's keys.
#[derive(Clone, Copy)]
enum CatalogHash {
    Meta = 2,
    Sets,
    Trash,
    Lost,
}

impl Edit {
    pub fn meta(field: &str, value: impl ToString) -> Self {
        Self(CatalogHash::Meta, field.into(), value.to_string())
    }

    pub fn list(set: &ListedSet) -> Result<Self> {
        let json = serde_json::to_string(set).map_err(|e| Error::Invalid(e.to_string()))?;
        Ok(Self(CatalogHash::Sets, set.settings.name.clone(), json))
    }

    pub fn discard(set: &ListedSet) -> [Self; 2] {
        [
            Self(CatalogHash::Sets, set.settings.name.clone(), String::new()),
            Self(CatalogHash::Trash, set.id.to_string(), "1".into()),
        ]
    }

    pub fn cleared(id: u64) -> Self {
        Self(CatalogHash::Trash, id.to_string(), String::new())
    }

    pub fn replicas(required: &RequiredReplicas) -> [Self; 2] {
        let more = (required.more.iter()).map(|(node, count)| format!("{node}={count}"));
        [
            Self::meta("replicas", required.least),
            Self::meta("more-replicas", Vec::from_iter(more).join(" ")),
        ]
    }

    /// The operator knows of any loss, so the store is not marked, now or later.
    pub fn vouch() -> [Self; 2] {
        [
            Self(CatalogHash::Lost, "id".into(), String::new()),
            Self::meta("begun", ""),
        ]
    }
}

fn call(store: &RedisStore, op: &str, consistency: Consistency) -> ScriptCall {
    let tag = Tag::catalog();
    let keys = ["meta", "sets", "trash", "lost"].map(|name| tag.key(name));
    store.call(Script::Catalog, &tag, &keys, op, consistency)
}

/// Applies the edits if the catalog is still `from`. Nobody acts on them before [`Catalog::read`]
/// has seen them reach the store's replicas.
pub async fn commit(store: &RedisStore, from: Option<&Catalog>, edits: &[Edit]) -> Result<bool> {
    let revision = from.map_or("", |catalog| &catalog.revision);
    let mut commit = call(store, "commit", Primary).with((revision, store.unique()));
    for Edit(hash, field, value) in edits {
        commit = commit.with((*hash as u32, field, value));
    }
    store.ask(commit).await
}

/// Returns whether the number of replicas is held where an operator set it, and then holds it for
/// `span` from now.
pub async fn hold_replicas(store: &RedisStore, span: Option<Duration>) -> Result<bool> {
    let hold = call(store, "hold", Primary).with(span.map(millis));
    store.ask(hold).await
}

/// Marks the store as having lost the data with this id, so that no replica starts on it. Every
/// read that finds the data gone tries again, so a failure here needs no report of its own.
pub async fn mark_lost(store: &RedisStore, id: &str) {
    if !store.is_replaced.load(Relaxed) {
        let mark = call(store, "mark", Primary).with((id, millis(OPEN_TO_MARKS)));
        if store.ask(mark).await == Ok(false) {
            store.is_replaced.store(true, Relaxed);
        }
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
    /// The primary's state, whichever data it holds, without waiting for its replicas. Writes nothing.
    pub async fn of(store: &RedisStore) -> Result<Self> {
        Self::fetch(store, None, Primary).await
    }

    /// Whether a new catalog would replace nothing: there is none, or only one that a replica began
    /// before it learned of the loss.
    pub fn is_vacant(&self) -> bool {
        (self.catalog.as_ref()).is_none_or(|catalog| self.lost.is_some() && catalog.sets.is_empty())
    }

    async fn fetch(
        store: &RedisStore,
        known: Option<&Arc<Catalog>>,
        consistency: Consistency,
    ) -> Result<Self> {
        type Fields = (Millis, bool, String, HashMap<String, String>, Value, Value);
        let read = call(store, "read", consistency).with(known.map_or("", |known| &known.revision));
        let (now, is_whole, lost, meta, sets, trash): Fields = store.ask(read).await?;
        let revision = meta.get("revision");
        let catalog = match known {
            _ if meta.is_empty() => None,
            Some(known) if Some(&known.revision) == revision => Some(known.clone()),
            _ => Some(Arc::new(Catalog::parse(&meta, sets, trash)?)),
        };
        if !is_whole {
            return Err(lost_list());
        }
        Ok(Self {
            catalog,
            // The mark is void once the data has come back.
            lost: Some(lost).filter(|id| !id.is_empty() && Some(id) != meta.get("id")),
            now,
            confirmed: meta.get("confirmed") == revision,
        })
    }
}

impl Catalog {
    /// The catalog that this process serves, as the store's replicas have it too.
    pub async fn read(store: &RedisStore, known: Option<&Arc<Self>>) -> Result<Arc<Self>> {
        let mut consistency = Primary;
        loop {
            let snapshot = CatalogSnapshot::fetch(store, known, consistency).await?;
            let catalog = Self::served(store, &snapshot).await?;
            let has_changed = store.router.require(&catalog.replicas);
            if snapshot.confirmed || !catalog.replicas.any() {
                return Ok(catalog);
            }
            if consistency == Replicated && !has_changed {
                // Spares later readers the wait, so they can start while replicas are short.
                let confirm = call(store, "confirm", Primary).with(&catalog.revision);
                store.send(confirm).await?;
                return Ok(catalog);
            }
            consistency = Replicated;
        }
    }

    /// Fails, and marks the store, if the snapshot shows that this process's data is gone.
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
        let listed = |(name, json): (String, String)| match serde_json::from_str(&json) {
            Ok(listed) => Ok((name, listed)),
            Err(_) => Err(codec::damaged()),
        };
        let node_and_count = |text: &str| {
            let (node, count) = text.split_once('=')?;
            Some((node.to_owned(), count.parse().ok()?))
        };
        let more = meta.get("more-replicas").into_iter();
        let more = more.flat_map(|list| list.split(' ')).map(node_and_count);
        let sets = parse::<HashMap<String, String>>(sets)?.into_iter();
        let partitions = u16::try_from(number("partitions")?).ok();
        Ok(Self {
            revision: field("revision")?.clone(),
            id: field("id")?.clone(),
            format,
            partitions: (partitions.filter(|count| (1..=MAX_PARTITIONS).contains(count)))
                .ok_or_else(codec::damaged)?,
            replicas: RequiredReplicas {
                least: number("replicas")?,
                more: more.collect::<Option<_>>().ok_or_else(codec::damaged)?,
            },
            begun: meta.get("begun").and_then(|time| time.parse().ok()),
            restore: meta.get("restore").cloned(),
            sets: sets.map(listed).collect::<Result<_>>()?,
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
