//! What a set needs of a folder or a server: each call is one request.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use serde::Serialize;
use xxhash_rust::xxh3::Xxh3Default;

use super::keys::{Key, Work};
use crate::engine::Params;
use crate::model::{LeaseId, Rejected, SetChange, SetInfo};
use crate::service::ByPosition;
use crate::{Error, Result};

#[async_trait]
pub trait Backend: Send + Sync {
    async fn set(&self, set: &str) -> Result<SetInfo>;
    async fn put_set(&self, set: &str, change: SetChange) -> Result<SetInfo>;
    async fn delete_set(&self, set: &str) -> Result<()>;
    async fn params(&self, set: &str) -> Result<Params>;
    async fn export(&self, set: &str) -> Result<BoxStream<'static, Result<Key>>>;

    async fn claim(&self, set: &str, part: Part) -> PartAnswer<ByPosition<bool>>;
    async fn add(&self, set: &str, part: Part) -> PartAnswer<u64>;
    async fn check(&self, set: &str, part: Part) -> PartAnswer<ByPosition<bool>>;
    async fn remove(&self, set: &str, part: Part) -> PartAnswer<u64>;
    async fn ack(&self, set: &str, part: Part) -> PartAnswer<u64>;
    async fn remove_prefix(&self, set: &str, prefix: &str) -> Result<u64>;

    async fn open_lease(&self, set: &str, ttl: Duration) -> Result<LeaseId>;
    async fn renew_lease(&self, set: &str, lease: LeaseId) -> Result<()>;
    async fn release_lease(&self, set: &str, lease: LeaseId) -> Result<()>;
    async fn reclaim(
        &self,
        set: &str,
        lease: LeaseId,
        limit: NonZeroU64,
        idempotency_key: &str,
    ) -> Result<Vec<Work>>;
    async fn set_aside(&self, set: &str, limit: NonZeroU64) -> Result<Vec<Work>>;
}

/// Positions count from the start of the part.
pub type PartAnswer<T> = Result<(T, Vec<Rejected>)>;

/// The keys of one call, and the terms on which they are claimed.
#[derive(Default)]
pub struct KeyList {
    bytes: Vec<u8>,
    ends: Vec<usize>,
    /// JSON text for each key, or empty.
    payloads: Vec<Box<str>>,
    pub ttl: Option<Duration>,
    pub lease: Option<LeaseId>,
}

impl KeyList {
    pub fn of(keys: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let mut list = Self::default();
        keys.into_iter().for_each(|key| list.push(key.as_ref()));
        list
    }

    pub fn with_payloads(
        pairs: impl IntoIterator<Item = (impl AsRef<[u8]>, impl Serialize)>,
    ) -> Result<Self> {
        let mut list = Self::default();
        for (index, (key, payload)) in pairs.into_iter().enumerate() {
            let json = serde_json::to_string(&payload).map_err(|why| {
                Error::Invalid(format!(
                    "the payload at {index} cannot be written as JSON: {why}"
                ))
            })?;
            list.push(key.as_ref());
            list.payloads.push(json.into());
        }
        Ok(list)
    }

    fn push(&mut self, key: &[u8]) {
        self.bytes.extend_from_slice(key);
        self.ends.push(self.bytes.len());
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    fn key(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start..self.ends[index]]
    }

    /// The bytes of a key and its payload.
    pub fn size_of(&self, index: usize) -> usize {
        self.key(index).len() + self.payloads.get(index).map_or(0, |json| json.len())
    }

    /// Equal for lists that make the same requests.
    pub fn digest(&self) -> u128 {
        let mut hasher = Xxh3Default::new();
        let Self {
            bytes,
            ends,
            payloads,
            ttl,
            lease,
        } = self;
        std::hash::Hash::hash(&(bytes, ends, payloads, ttl, lease), &mut hasher);
        hasher.digest128()
    }
}

/// As much of a list as goes in one request.
#[derive(Clone)]
pub struct Part {
    pub list: Arc<KeyList>,
    pub range: Range<usize>,
    pub idempotency_key: Option<String>,
}

impl Part {
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.range.clone().map(|index| self.list.key(index))
    }

    /// JSON text for each key, with `None` for `null`.
    pub fn payloads(&self) -> Option<impl Iterator<Item = Option<&str>>> {
        let payloads = self.list.payloads.get(self.range.clone())?;
        let unless_null = payloads
            .iter()
            .map(|json| Some(&**json).filter(|json| *json != "null"));
        (!payloads.is_empty()).then_some(unless_null)
    }
}
