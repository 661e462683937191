//! One set as its clients see it: numbered keys, and requests about them.

use std::collections::BTreeSet;
use std::sync::Arc;

use firstseen::Result;
use firstseen::internals::engine::{Engine, KeySet};
use firstseen::internals::model::{KeyBatch, SetChange, Versions};
use serde_json::json;

use crate::model::Key;
use crate::plan::Plan;
use crate::server::Connection;

/// Keys are spread over this many prefixes.
pub const HOSTS: Key = 7;

#[derive(Clone)]
pub struct Set {
    pub name: String,
    padding: usize,
}

impl Set {
    pub fn new(name: String, plan: Plan) -> Self {
        let padding = plan.key_padding;
        Self { name, padding }
    }

    pub fn prefix(&self, host: Key) -> String {
        format!("https://host{host}.example/")
    }

    pub fn spell(&self, key: Key) -> String {
        let padding = "p".repeat(self.padding);
        format!("{}{}/{key}/{padding}", self.prefix(key % HOSTS), self.name)
    }

    /// The key of this set that `bytes` end with, if any.
    pub fn key_in(&self, bytes: &[u8]) -> Option<Key> {
        let text = String::from_utf8_lossy(bytes);
        let (_, rest) = text.split_once(&format!(".example/{}/", self.name))?;
        rest.split_once('/')?.0.parse().ok()
    }

    pub fn keys_in(&self, store_keys: &[Vec<u8>]) -> BTreeSet<Key> {
        store_keys
            .iter()
            .filter_map(|bytes| self.key_in(bytes))
            .collect()
    }

    /// Creates the set, or changes its filter.
    pub fn put(&self, server: &Connection, filter: &str) -> Result<()> {
        let change = json!({"keys": "bytes", "filter": filter, "capacity": 500});
        let change: SetChange = serde_json::from_value(change).unwrap();
        let name = self.name.clone();
        server.call(|engine| async move { engine.put_set(&name, change, true).await })?;
        Ok(())
    }

    pub fn call<T: Send + 'static, F: Future<Output = Result<T>>>(
        &self,
        server: &Connection,
        request: impl FnOnce(Arc<dyn KeySet>) -> F + Send + 'static,
    ) -> Result<T> {
        let name = self.name.clone();
        server.call(|engine| async move { request(engine.set(&name).await?).await })
    }

    pub fn call_with_keys<T: Send + 'static, F: Future<Output = Result<T>>>(
        &self,
        server: &Connection,
        keys: &[Key],
        version: Option<u8>,
        request: impl FnOnce(Arc<dyn KeySet>, Arc<KeyBatch>) -> F + Send + 'static,
    ) -> Result<T> {
        let keys = Vec::from_iter(keys.iter().map(|&key| self.spell(key)));
        self.call(server, move |set| {
            let mut batch = KeyBatch::of_stored(set.rules(), keys.iter());
            if let Some(version) = version {
                let mut versions = Versions::default();
                for _ in &keys {
                    versions.push(Some(&version.to_string()));
                }
                batch.set_versions(versions);
            }
            request(set, Arc::new(batch))
        })
    }
}
