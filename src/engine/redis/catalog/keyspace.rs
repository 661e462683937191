//! The keys of the store that belong to one set.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::record::{self, Catalog, Edit};
use crate::Result;
use crate::engine::redis::net::ScriptCall;
use crate::engine::redis::store::client::Consistency::{self, Primary, Replicated};
use crate::engine::redis::store::client::{CALL_KEYS, RedisStore};
use crate::engine::redis::store::codec;
use crate::engine::redis::store::layout::Tag;
use crate::engine::redis::store::scripts::Script;

/// In the order in which state.lua takes them.
const KEY_STRUCTURES: [&str; 6] = ["state", "rows", "expiry", "unfinished", "held", "holders"];
const LEASE_STRUCTURES: [&str; 5] = ["leases", "receipts", "receipt-index", "deadlines", "ended"];

/// The part of a batch that one call takes to one partition.
pub struct Piece {
    pub partition: usize,
    /// The indexes of its keys in the batch.
    pub indexes: Vec<usize>,
}

/// Pairs each answer in the replies to some pieces with its key's index. Fails unless every key has
/// one answer, so that a missing one cannot pass for "duplicate".
pub fn by_index<T>(
    pieces: &[Piece],
    replies: Vec<Vec<T>>,
) -> Result<impl Iterator<Item = (usize, T)>> {
    debug_assert_eq!(pieces.len(), replies.len(), "each piece has one reply");
    for (piece, reply) in pieces.iter().zip(&replies) {
        if reply.len() != piece.indexes.len() {
            return Err(codec::damaged());
        }
    }
    let answered = pieces.iter().zip(replies);
    Ok(answered.flat_map(|(piece, reply)| piece.indexes.iter().copied().zip(reply)))
}

pub struct Keyspace {
    pub store: Arc<RedisStore>,
    /// The set's id.
    pub id: u64,
    partitions: Vec<PartitionKeys>,
    /// The partition with the set's leases and its saved filter.
    home: usize,
}

struct PartitionKeys {
    tag: Tag,
    /// The names of the partition's structures. The first is its `state`.
    keys: Vec<String>,
}

impl Keyspace {
    pub fn new(store: &Arc<RedisStore>, tags: &[Tag], id: u64) -> Self {
        let home = (id % tags.len() as u64) as usize;
        let partition = |(number, tag): (usize, &Tag)| {
            let of_leases: &[&str] = if number == home {
                &LEASE_STRUCTURES
            } else {
                &[]
            };
            let names = KEY_STRUCTURES.iter().chain(of_leases);
            PartitionKeys {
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

    pub fn slot_of(&self, partition: usize) -> u16 {
        self.partitions[partition].tag.slot
    }

    /// Groups keys, each given as its index and its hash, into pieces that fit one call. A
    /// partition's keys keep their order.
    pub fn split(&self, keys: impl Iterator<Item = (usize, u64)>) -> Vec<Piece> {
        let mut filling = vec![Vec::new(); self.partitions()];
        let mut pieces = Vec::new();
        for (index, hash) in keys {
            let partition = (hash % filling.len() as u64) as usize;
            filling[partition].push(index);
            if filling[partition].len() == CALL_KEYS {
                let indexes = std::mem::take(&mut filling[partition]);
                pieces.push(Piece { partition, indexes });
            }
        }
        for (partition, indexes) in filling.into_iter().enumerate() {
            if !indexes.is_empty() {
                pieces.push(Piece { partition, indexes });
            }
        }
        pieces
    }

    pub fn keys_call(&self, partition: usize, op: &str, consistency: Consistency) -> ScriptCall {
        let PartitionKeys { tag, keys } = &self.partitions[partition];
        self.store.call(Script::Keys, tag, keys, op, consistency)
    }

    pub fn work_call(&self, partition: usize, op: &str, consistency: Consistency) -> ScriptCall {
        let PartitionKeys { tag, keys } = &self.partitions[partition];
        self.store.call(Script::Work, tag, keys, op, consistency)
    }

    pub fn leases_call(&self, op: &str, consistency: Consistency) -> ScriptCall {
        let PartitionKeys { tag, keys } = &self.partitions[self.home];
        self.store.call(Script::Leases, tag, keys, op, consistency)
    }

    /// A call of keyspace.lua, whose keys are the partition's `state` and then `others`.
    fn keyspace_call(
        &self,
        partition: usize,
        op: &str,
        others: &[String],
        consistency: Consistency,
    ) -> ScriptCall {
        let PartitionKeys { tag, keys } = &self.partitions[partition];
        let keys = [&keys[..1], others].concat();
        self.store
            .call(Script::Keyspace, tag, &keys, op, consistency)
    }

    /// Sends one call to each partition.
    async fn everywhere(&self, call: impl Fn(usize) -> ScriptCall) -> Result<()> {
        let sending = (0..self.partitions()).map(|partition| self.store.send(call(partition)));
        try_join_all(sending).await?;
        Ok(())
    }

    /// Gives each partition its first fence. Do this before the set is served: a partition of a
    /// listed set that has no fence is taken to have lost its data.
    pub async fn create(&self) -> Result<()> {
        let create = |partition| {
            let fence = self.store.unique();
            self.keyspace_call(partition, "create", &[], Replicated)
                .with(fence)
        };
        self.everywhere(create).await
    }

    /// Deletes all of the set's keys. The store frees the memory in the background.
    pub async fn clear(&self) -> Result<()> {
        let close = |partition| self.keyspace_call(partition, "close", &[], Primary);
        self.everywhere(close).await?;
        self.erase_chunks().await?;
        let unlink = |partition: usize| {
            let keys = &self.partitions[partition].keys;
            self.keyspace_call(partition, "unlink", keys, Replicated)
        };
        self.everywhere(unlink).await
    }

    /// The key of one chunk of the saved filter.
    fn chunk_key(&self, number: u32) -> String {
        let tag = &self.partitions[self.home].tag;
        key(tag, self.id, &format!("filter:{number}"))
    }

    pub async fn save_chunk(&self, number: u32, bits: &[u8]) -> Result<()> {
        let key = [self.chunk_key(number)];
        let save = self.keyspace_call(self.home, "save_chunk", &key, Primary);
        self.store.ask(save.with((number, bits))).await
    }

    /// Returns no bytes for a number past the last chunk.
    pub async fn load_chunk(&self, number: u32) -> Result<Vec<u8>> {
        let key = [self.chunk_key(number)];
        let load = self.keyspace_call(self.home, "load_chunk", &key, Primary);
        self.store.ask(load).await
    }

    pub async fn erase_chunks(&self) -> Result<()> {
        let count = self.keyspace_call(self.home, "chunks", &[], Primary);
        let chunks: u32 = self.store.ask(count).await?;
        let keys: Vec<_> = (0..chunks).map(|number| self.chunk_key(number)).collect();
        for keys in keys.chunks(CALL_KEYS) {
            let unlink = self.keyspace_call(self.home, "unlink", keys, Primary);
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
    let probe = |partition| keyspace.keyspace_call(partition, "probe", &[], Replicated);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_must_answer_each_key_of_its_piece() {
        let pieces = [Piece {
            partition: 0,
            indexes: vec![4, 1],
        }];
        let pair = |reply: &[u8]| by_index(&pieces, vec![reply.to_vec()]).map(Vec::from_iter);
        assert_eq!(pair(b"ab"), Ok(vec![(4, b'a'), (1, b'b')]));
        assert_eq!(pair(b"a"), Err(codec::damaged()));
        assert_eq!(pair(b"abc"), Err(codec::damaged()));
    }
}
