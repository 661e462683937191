//! What a set needs of a folder or a server: each call is one request.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use xxhash_rust::xxh3::Xxh3Default;

use super::keys::Key;
use super::work::{AsWork, SetAside, Work};
use crate::Result;
use crate::engine::{Params, Verdict};
use crate::model::{Failure, HostCount, KeyState, LeaseId, Rejected, SetChange, SetInfo, Versions};
use crate::service::{ByPosition, Selection};

#[async_trait]
pub trait Backend: Send + Sync {
    async fn set(&self, set: &str) -> Result<SetInfo>;
    async fn put_set(&self, set: &str, change: SetChange) -> Result<SetInfo>;
    async fn delete_set(&self, set: &str) -> Result<()>;
    async fn params(&self, set: &str) -> Result<Params>;
    async fn count(&self, set: &str, prefix: &str) -> Result<u64>;
    async fn hosts(&self, set: &str, limit: NonZeroU64) -> Result<Vec<HostCount>>;
    async fn export(
        &self,
        set: &str,
        prefix: Option<&str>,
        state: Option<KeyState>,
    ) -> Result<BoxStream<'static, Result<Key>>>;

    async fn claim(&self, set: &str, part: Part) -> Result<PartAnswer<ByPosition<Verdict>>>;
    async fn add(&self, set: &str, part: Part) -> Result<PartAnswer<u64>>;
    async fn check(&self, set: &str, part: Part) -> Result<PartAnswer<ByPosition<bool>>>;
    async fn remove(&self, set: &str, part: Part) -> Result<PartAnswer<u64>>;
    async fn ack(&self, set: &str, part: Part) -> Result<PartAnswer<u64>>;
    async fn fail(&self, set: &str, part: Part) -> Result<PartAnswer<u64>>;
    async fn requeue(&self, set: &str, part: Part) -> Result<PartAnswer<u64>>;
    async fn requeue_selected(&self, set: &str, selection: &Selection) -> Result<u64>;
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
    async fn set_aside(&self, set: &str, from: Vec<u8>, limit: NonZeroU64) -> Result<Page>;
}

/// One page of the keys that are set aside.
pub struct Page {
    pub keys: Vec<SetAside>,
    /// Where the next page starts, unless this is the last.
    pub next: Option<Vec<u8>>,
}

/// The answer to the keys of one request. Positions count from the start of the part.
pub struct PartAnswer<T> {
    pub value: T,
    pub rejected: Vec<Rejected>,
}

/// The keys of one call, and the options that are sent with them.
#[derive(Default)]
pub struct KeyList {
    /// All keys, one after another.
    bytes: Vec<u8>,
    /// Where each key ends in `bytes`.
    ends: Vec<usize>,
    /// JSON text for each key, or empty if none has any.
    payloads: Vec<Option<Box<str>>>,
    versions: Option<Versions>,
    pub ttl: Option<Duration>,
    pub lease: Option<LeaseId>,
    pub queue: bool,
    pub failure: Option<Failure>,
}

impl KeyList {
    /// A list of plain keys.
    pub fn of(keys: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        Self::to_report(keys)
    }

    /// A list with the keys' payloads and versions.
    pub fn to_claim(keys: impl IntoIterator<Item: AsWork>) -> Self {
        let mut list = Self::default();
        for key in keys {
            let (key, work) = key.parts();
            if let Some(payload) = work.and_then(|work| work.payload.clone()) {
                list.payloads.resize(list.count(), None);
                list.payloads.push(Some(payload));
            }
            list.push(key, work);
        }

        if !list.payloads.is_empty() {
            list.payloads.resize(list.count(), None);
        }
        if let Some(versions) = &list.versions
            && (0..versions.positions()).all(|at| versions.get(at).is_none())
        {
            list.versions = None;
        }
        list
    }

    /// A list with the versions that an acknowledgement or a failure is about.
    pub fn to_report(keys: impl IntoIterator<Item: AsWork>) -> Self {
        let mut list = Self::default();
        for key in keys {
            let (key, work) = key.parts();
            list.push(key, work);
        }
        list
    }

    fn push(&mut self, key: &[u8], work: Option<&Work>) {
        self.bytes.extend_from_slice(key);
        self.ends.push(self.bytes.len());
        if let Some(work) = work {
            self.versions
                .get_or_insert_default()
                .push(work.version.as_deref());
        }
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    fn key(&self, index: usize) -> &[u8] {
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        &self.bytes[start..self.ends[index]]
    }

    /// The bytes of a key, its payload and its version.
    pub fn size_of(&self, index: usize) -> usize {
        let payload = self.payloads.get(index).and_then(Option::as_deref);
        let version = self.versions.as_ref().and_then(|all| all.get(index));
        self.key(index).len() + payload.map_or(0, str::len) + version.map_or(0, str::len)
    }

    /// A hash that is equal for lists that make the same claims.
    pub fn digest(&self) -> u128 {
        let mut hasher = Xxh3Default::new();
        let versions = self.versions.as_ref().map(Versions::digest);
        let keys = (&self.bytes, &self.ends, &self.payloads, versions);
        std::hash::Hash::hash(&(keys, self.ttl, self.lease, self.queue), &mut hasher);
        hasher.digest128()
    }
}

/// As much of a list as goes in one request.
#[derive(Clone)]
pub struct Part {
    pub list: Arc<KeyList>,
    pub range: Range<usize>,
    pub idempotency_key: Option<String>,
    /// Whether any try of this part may have been carried out. Only the client sets it, since only a
    /// server's limits can change between two tries.
    #[cfg_attr(
        not(feature = "client"),
        expect(dead_code, reason = "only a client loses answers")
    )]
    pub may_have_landed: Arc<AtomicBool>,
}

impl Part {
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.range.clone().map(|index| self.list.key(index))
    }

    /// JSON text for each key.
    pub fn payloads(&self) -> Option<&[Option<Box<str>>]> {
        let payloads = &self.list.payloads;
        debug_assert!(
            payloads.is_empty() || payloads.len() == self.list.count(),
            "a list has a payload slot for every key or for none"
        );
        payloads.get(self.range.clone())
    }

    pub fn versions(&self) -> Option<impl Iterator<Item = Option<&str>>> {
        let versions = self.list.versions.as_ref()?;
        Some(self.range.clone().map(|index| versions.get(index)))
    }
}
