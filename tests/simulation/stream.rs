//! An export or a backup that is read slowly, and must still show one instant.

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;

use firstseen::Result;
use firstseen::internals::engine::{Chunks, Engine};
use firstseen::internals::model::Record;
use futures_util::{StreamExt, TryStreamExt};

use crate::machine::uptime;
use crate::model::{Key, Model};
use crate::server::Connection;
use crate::set::Set;

pub struct Stream {
    /// Only the server may drop this.
    chunks: ManuallyDrop<Chunks<Vec<u8>>>,
    read: BTreeSet<Key>,
    certain: BTreeSet<Key>,
    possible: BTreeSet<Key>,
}

pub enum Progress {
    Reading(Stream),
    Ended { keys: u64 },
}

impl Stream {
    pub fn begin(server: &Connection, set: &Set, model: &Model, is_backup: bool) -> Result<Self> {
        let since = uptime();
        let chunks = if is_backup {
            let records = server.call(|engine| async move { engine.dump().await })?;
            records.map_ok(keys_of).boxed()
        } else {
            set.call(
                server,
                |set| async move { set.export(Vec::new(), None).await },
            )?
        };
        Ok(Self {
            chunks: ManuallyDrop::new(chunks),
            read: BTreeSet::new(),
            certain: BTreeSet::from_iter(model.certain(since, |_| true)),
            possible: BTreeSet::from_iter(model.possible()),
        })
    }

    pub fn read_chunk(mut self, server: &Connection, set: &Set) -> Result<Progress> {
        let chunks = self.chunks;
        let next = server.call(|_| async move {
            let mut chunks = ManuallyDrop::into_inner(chunks);
            let chunk = chunks.try_next().await?;
            Ok(chunk.map(|chunk| (chunk, ManuallyDrop::new(chunks))))
        })?;
        let Some((chunk, chunks)) = next else {
            let missing = self.certain.difference(&self.read).next();
            assert_eq!(missing, None, "a stream lacks a key");
            let keys = self.read.len() as u64;
            return Ok(Progress::Ended { keys });
        };
        for key in chunk.iter().filter_map(|key| set.key_in(key)) {
            assert!(self.read.insert(key), "a stream has {key} twice");
            assert!(self.possible.contains(&key), "a stream has {key}");
        }
        self.chunks = chunks;
        Ok(Progress::Reading(self))
    }
}

fn keys_of(records: Vec<Record>) -> Vec<Vec<u8>> {
    let key_of = |record| match record {
        Record::Key(key, ..) => Some(key),
        _ => None,
    };
    records.into_iter().filter_map(key_of).collect()
}
