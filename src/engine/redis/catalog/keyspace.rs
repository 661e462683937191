//! The keys of the store that belong to one set.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::record::{self, Catalog, Edit};
use crate::Result;
use crate::engine::redis::net::ScriptCall;
use crate::engine::redis::store::layout::Tag;
use crate::engine::redis::store::scripts::Consistency::{self, Primary, Replicated};
use crate::engine::redis::store::scripts::{CALL_KEYS, RedisStore, Script};

/// In the order in which state.lua takes them.
const KEY_STRUCTURES: [&str; 6] = ["state", "rows", "expiry", "unfinished", "held", "holders"];
const LEASE_STRUCTURES: [&str; 5] = ["leases", "receipts", "receipt-index", "deadlines", "ended"];

/// A partition, and the indexes of the keys that one call takes there.
pub type Piece = (usize, Vec<usize>);

/// Pairs each answer in the replies to some pieces with its key's index.
pub fn by_index<T>(pieces: &[Piece], replies: Vec<Vec<T>>) -> impl Iterator<Item = (usize, T)> {
    let indexes = pieces.iter().map(|(_, indexes)| indexes.iter().copied());
    indexes
        .zip(replies)
        .flat_map(|(indexes, reply)| indexes.zip(reply))
}

pub struct Keyspace {
    pub store: Arc<RedisStore>,
    pub id: u64,
    partitions: Vec<Partition>,
    /// The partition with the set's leases and its saved filter.
    home: usize,
}

struct Partition {
    tag: Tag,
    keys: Vec<String>,
}

impl Keyspace {
    pub fn new(store: &Arc<RedisStore>, tags: &[Tag], id: u64) -> Self {
        let home = (id % tags.len() as u64) as usize;
        let partition = |(number, tag): (usize, &Tag)| {
            let of_leases = LEASE_STRUCTURES.iter().filter(|_| number == home);
            let names = KEY_STRUCTURES.iter().chain(of_leases);
            Partition {
                tag: tag.clone(),
                keys: names.map(|name| key(tag, id, name)).collect(),
            }
        };
        Self {
            store: store.clone(),
            id,
            partitions: tags.iter().enumerate().map(partition).collect(),
            home,
        }
    }

    pub fn partitions(&self) -> usize {
        self.partitions.len()
    }

    /// Groups items by the partition of their hash, in order, and in pieces that fit one call.
    pub fn split(&self, items: impl Iterator<Item = (usize, u64)>) -> Vec<Piece> {
        let mut filling = vec![Vec::new(); self.partitions()];
        let mut pieces = Vec::new();
        for (item, hash) in items {
            let partition = (hash % filling.len() as u64) as usize;
            filling[partition].push(item);
            if filling[partition].len() == CALL_KEYS {
                pieces.push((partition, std::mem::take(&mut filling[partition])));
            }
        }
        let rest = filling.into_iter().enumerate();
        pieces.extend(rest.filter(|(_, items)| !items.is_empty()));
        pieces
    }

    pub fn keys_call(&self, partition: usize, op: &str, consistency: Consistency) -> ScriptCall {
        let Partition { tag, keys } = &self.partitions[partition];
        self.store.call(Script::Keys, tag, keys, op, consistency)
    }

    pub fn work_call(&self, partition: usize, op: &str, consistency: Consistency) -> ScriptCall {
        let Partition { tag, keys } = &self.partitions[partition];
        self.store.call(Script::Work, tag, keys, op, consistency)
    }

    pub fn leases_call(&self, op: &str, consistency: Consistency) -> ScriptCall {
        let Partition { tag, keys } = &self.partitions[self.home];
        self.store.call(Script::Leases, tag, keys, op, consistency)
    }

    fn call(
        &self,
        partition: usize,
        op: &str,
        others: &[String],
        consistency: Consistency,
    ) -> ScriptCall {
        let Partition { tag, keys } = &self.partitions[partition];
        let keys = [&keys[..1], others].concat();
        self.store
            .call(Script::Keyspace, tag, &keys, op, consistency)
    }

    async fn everywhere(&self, call: impl Fn(usize) -> ScriptCall) -> Result<()> {
        let sending = (0..self.partitions()).map(|partition| self.store.send(call(partition)));
        try_join_all(sending).await.map(drop)
    }

    /// Comes before the set is listed, so a listed set without a fence has lost data.
    pub async fn create(&self) -> Result<()> {
        let create = |partition| self.call(partition, "create", &[], Replicated);
        (self.everywhere(|partition| create(partition).with(self.store.unique()))).await
    }

    /// Deletes all of the set's keys. The store frees the memory in the background.
    pub async fn clear(&self) -> Result<()> {
        (self.everywhere(|partition| self.call(partition, "close", &[], Primary))).await?;
        self.erase_chunks().await?;
        self.everywhere(|partition| {
            let keys = &self.partitions[partition].keys;
            self.call(partition, "unlink", keys, Replicated)
        })
        .await
    }

    fn chunk_key(&self, number: u32) -> String {
        let tag = &self.partitions[self.home].tag;
        key(tag, self.id, &format!("filter:{number}"))
    }

    pub async fn save_chunk(&self, number: u32, bits: &[u8]) -> Result<()> {
        let key = [self.chunk_key(number)];
        let save = self.call(self.home, "save_chunk", &key, Primary);
        self.store.ask(save.with((number, bits))).await
    }

    /// Empty past the last chunk.
    pub async fn load_chunk(&self, number: u32) -> Result<Vec<u8>> {
        let key = [self.chunk_key(number)];
        let load = self.call(self.home, "load_chunk", &key, Primary);
        self.store.ask(load).await
    }

    pub async fn erase_chunks(&self) -> Result<()> {
        let count = self.call(self.home, "chunks", &[], Primary);
        let chunks: u32 = self.store.ask(count).await?;
        let keys: Vec<_> = (0..chunks).map(|number| self.chunk_key(number)).collect();
        for keys in keys.chunks(CALL_KEYS) {
            let unlink = self.call(self.home, "unlink", keys, Primary);
            self.store.send(unlink).await?;
        }
        Ok(())
    }
}

fn key(tag: &Tag, id: u64, name: &str) -> String {
    tag.key(&format!("{id:016x}:{name}"))
}

/// Fails unless every partition takes a write and passes it to its replicas.
pub async fn probe(store: &Arc<RedisStore>, tags: &[Tag]) -> Result<()> {
    // A probe writes only the scratch key, so any set id will do.
    let keyspace = Keyspace::new(store, tags, 0);
    let probe = |partition| keyspace.call(partition, "probe", &[], Replicated);
    keyspace.everywhere(probe).await
}

/// Clears the deleted sets. If another change to the catalog comes first, they stay on its list and
/// are cleared again.
pub async fn empty_trash(store: &Arc<RedisStore>, tags: &[Tag], catalog: &Catalog) -> Result<()> {
    if catalog.trash.is_empty() {
        return Ok(());
    }
    for &id in &catalog.trash {
        Keyspace::new(store, tags, id).clear().await?;
    }
    let edits: Vec<_> = catalog.trash.iter().copied().map(Edit::cleared).collect();
    record::commit(store, Some(catalog), &edits).await?;
    Ok(())
}
