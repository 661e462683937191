//! What the store records about itself and its sets. Every change is a compare-and-swap on the
//! catalog's revision.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use redis::Value;
use serde::{Deserialize, Serialize};

use super::layout::{ALL_KEYS, FORMAT, MAX_PARTITIONS, Tag};
use super::net::ScriptCall;
use super::store::{
    Consistency::{self, Primary, Replicated},
    RedisStore, Script, parse,
};
use super::{RedisOptions, codec};
use crate::model::SetSettings;
use crate::{Error, Result};

#[derive(Debug)]
pub struct Catalog {
    revision: String,
    pub format: u32,
    pub partitions: u16,
    pub replicas: u32,
    /// Names the restore that is filling the store.
    pub restore: Option<String>,
    pub sets: BTreeMap<String, Listed>,
    /// The ids of deleted sets whose keys may still be there.
    pub trash: Vec<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listed {
    /// Never reused, so a deleted set's keys cannot show in a new set of the same name.
    pub id: u64,
    pub settings: SetSettings,
}

/// A field to set or, with an empty value, to delete.
pub struct Edit(Hash, String, String);

/// The position among the script's keys.
#[derive(Clone, Copy)]
enum Hash {
    Meta = 2,
    Sets,
    Trash,
}

impl Edit {
    pub fn meta(field: &str, value: impl ToString) -> Self {
        Self(Hash::Meta, field.into(), value.to_string())
    }

    pub fn list(set: &Listed) -> Result<Self> {
        let json = serde_json::to_string(set).map_err(|e| Error::Invalid(e.to_string()))?;
        Ok(Self(Hash::Sets, set.settings.name.clone(), json))
    }

    pub fn discard(set: &Listed) -> [Self; 2] {
        [
            Self(Hash::Sets, set.settings.name.clone(), String::new()),
            Self(Hash::Trash, set.id.to_string(), "1".into()),
        ]
    }

    pub fn cleared(id: u64) -> Self {
        Self(Hash::Trash, id.to_string(), String::new())
    }
}

fn call(store: &RedisStore, op: &str, consistency: Consistency) -> ScriptCall {
    let tag = Tag::catalog();
    let keys = ["meta", "sets", "trash"].map(|name| tag.key(name));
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

/// The edits that initialise an empty store.
pub async fn first_edits(store: &RedisStore, options: &RedisOptions) -> Result<Vec<Edit>> {
    // The catalog is written before any other key, so a racing first start is not taken for a loss.
    if let Some(node) = store.router.holder_of(ALL_KEYS).await?
        && Catalog::peek(store).await?.is_none()
    {
        return Err(Error::Unavailable(format!(
            "the store has lost its list of sets, though its node at {node} still has keys: \
             bring back the node that held the list, or delete {ALL_KEYS} on every node and \
             restore a backup"
        )));
    }
    let usual = if store.router.is_cluster() { 64 } else { 1 };
    let partitions = options.partitions.unwrap_or(usual);
    if !(1..=MAX_PARTITIONS).contains(&partitions) {
        let why = format!("--store-partitions must be from 1 to {MAX_PARTITIONS}");
        return Err(Error::Invalid(why));
    }
    let replicas = match options.replicas {
        Some(replicas) => replicas,
        None => replicas_found(store).await?,
    };
    Ok(vec![
        Edit::meta("format", FORMAT),
        Edit::meta("id", store.unique()),
        Edit::meta("partitions", partitions),
        Edit::meta("replicas", replicas),
    ])
}

async fn replicas_found(store: &RedisStore) -> Result<u32> {
    let counts = store.router.replica_counts().await?;
    let least = counts.iter().copied().min().unwrap_or(0);
    if least == 0 && counts.iter().any(|&count| count > 0) {
        return Err(Error::Invalid(
            "some of the store's primaries have replicas and some have none: give each one, or \
             say with --store-replicas how many to wait for"
                .into(),
        ));
    }
    Ok(least)
}

fn lost() -> Error {
    Error::Unavailable(
        "the store has lost the data that this firstseen was serving: bring the data back or \
         restore a backup, then restart firstseen"
            .into(),
    )
}

impl Catalog {
    /// The catalog of a store that is in use, as its replicas have it too.
    pub async fn read(store: &RedisStore, known: Option<&Arc<Self>>) -> Result<Arc<Self>> {
        let mut consistency = Primary;
        loop {
            let (catalog, confirmed) = Self::fetch(store, known, consistency)
                .await?
                .ok_or_else(lost)?;
            let waited_for = store.replicas.swap(catalog.replicas, Relaxed);
            if confirmed || catalog.replicas == 0 {
                return Ok(catalog);
            }
            if consistency == Replicated && waited_for >= catalog.replicas {
                // Spares later readers the wait, so they can start while replicas are short.
                let confirm = call(store, "confirm", Primary).with(&catalog.revision);
                store.send(confirm).await?;
                return Ok(catalog);
            }
            consistency = Replicated;
        }
    }

    /// The primary's catalog, if it has one, without waiting for its replicas. Writes nothing.
    pub async fn peek(store: &RedisStore) -> Result<Option<Arc<Self>>> {
        let found = Self::fetch(store, None, Primary).await?;
        Ok(found.map(|(catalog, _)| catalog))
    }

    /// Also says whether the replicas are known to have this revision.
    async fn fetch(
        store: &RedisStore,
        known: Option<&Arc<Self>>,
        consistency: Consistency,
    ) -> Result<Option<(Arc<Self>, bool)>> {
        let read = call(store, "read", consistency).with(known.map_or("", |known| &known.revision));
        let (meta, sets, trash): (HashMap<String, String>, Value, Value) = store.ask(read).await?;
        if meta.is_empty() {
            return Ok(None);
        }
        let field = |name: &str| meta.get(name).ok_or_else(codec::damaged);
        let number = |name| field(name)?.parse::<u32>().map_err(|_| codec::damaged());
        let format = number("format")?;
        if format > FORMAT {
            return Err(Error::Unavailable(format!(
                "the store's data is in format {format}, and this firstseen reads format \
                 {FORMAT}: run a newer firstseen"
            )));
        }
        let id = field("id")?;
        if store.id.get_or_init(|| id.clone()) != id {
            return Err(lost());
        }
        let revision = field("revision")?;
        let confirmed = meta.get("confirmed") == Some(revision);
        if let Some(known) = known.filter(|known| known.revision == *revision) {
            return Ok(Some((known.clone(), confirmed)));
        }

        let listed = |(name, json): (String, String)| match serde_json::from_str(&json) {
            Ok(listed) => Ok((name, listed)),
            Err(_) => Err(codec::damaged()),
        };
        let sets = parse::<HashMap<String, String>>(sets)?.into_iter();
        let partitions = u16::try_from(number("partitions")?).ok();
        let catalog = Self {
            revision: revision.clone(),
            format,
            partitions: (partitions.filter(|count| (1..=MAX_PARTITIONS).contains(count)))
                .ok_or_else(codec::damaged)?,
            replicas: number("replicas")?,
            restore: meta.get("restore").cloned(),
            sets: sets.map(listed).collect::<Result<_>>()?,
            trash: parse::<HashMap<u64, u8>>(trash)?.into_keys().collect(),
        };
        Ok(Some((Arc::new(catalog), confirmed)))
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
