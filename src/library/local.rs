//! The backend of a `Store`, which calls the service directly.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};

use super::backend::{Backend, Page, Part, PartAnswer};
use super::keys::Key;
use super::work::{SetAside, Work};
use crate::engine::{Params, Verdict};
use crate::model::{
    Ending, HostCount, KeyKind, KeyState, LeaseId, SetChange, SetInfo, UnfinishedKey, integer,
};
use crate::service::{
    Answer, BatchSpec, ByPosition, Extras, KeySource, KeysRequest, Role, Selection, Service,
    SetService,
};
use crate::{Error, Result};

pub struct LocalBackend {
    pub service: Service,
    /// Another process may have the folder by then, so even reads would be stale.
    pub closed: AtomicBool,
}

impl LocalBackend {
    fn service(&self) -> Result<&Service> {
        if self.closed.load(Ordering::SeqCst) {
            return Err(Error::Invalid("the store has been closed".into()));
        }
        Ok(&self.service)
    }

    async fn find(&self, set: &str) -> Result<SetService<'_>> {
        self.service()?.set(Role::Admin, set).await
    }
}

#[async_trait]
impl Backend for LocalBackend {
    async fn set(&self, set: &str) -> Result<SetInfo> {
        Ok(self.find(set).await?.info())
    }

    async fn put_set(&self, set: &str, change: SetChange) -> Result<SetInfo> {
        Ok(self.service()?.put_set(Role::Admin, set, change).await?.1)
    }

    async fn delete_set(&self, set: &str) -> Result<()> {
        self.service()?.delete_set(Role::Admin, set).await
    }

    async fn params(&self, set: &str) -> Result<Params> {
        self.find(set).await?.params().await
    }

    async fn count(&self, set: &str, prefix: &str) -> Result<u64> {
        let count = self.find(set).await?.count(Some(prefix)).await;
        count.map_err(as_a_client_hears)
    }

    async fn hosts(&self, set: &str, limit: NonZeroU64) -> Result<Vec<HostCount>> {
        Ok(self.find(set).await?.hosts(Some(limit)).await?.0)
    }

    async fn export(
        &self,
        set: &str,
        prefix: Option<&str>,
        state: Option<KeyState>,
    ) -> Result<BoxStream<'static, Result<Key>>> {
        let set = self.find(set).await?;
        let kind = set.key_kind();
        let each = move |keys: Vec<_>| stream::iter(keys).map(move |key| Ok(as_sent(kind, key)));
        let chunks = set.export(prefix, state).await.map_err(as_a_client_hears)?;
        Ok(chunks.map_ok(each).try_flatten().boxed())
    }

    async fn claim(&self, set: &str, mut part: Part) -> PartAnswer<ByPosition<Verdict>> {
        let (set, key) = (self.find(set).await?, part.idempotency_key.take());
        set.claim(part, key.as_deref().map(str::as_bytes))
            .await
            .map(unpack)
    }

    async fn add(&self, set: &str, mut part: Part) -> PartAnswer<u64> {
        let (set, key) = (self.find(set).await?, part.idempotency_key.take());
        set.add(part, key.as_deref().map(str::as_bytes))
            .await
            .map(unpack)
    }

    async fn check(&self, set: &str, part: Part) -> PartAnswer<ByPosition<bool>> {
        self.find(set).await?.check(part).await.map(unpack)
    }

    async fn remove(&self, set: &str, part: Part) -> PartAnswer<u64> {
        self.find(set).await?.remove(part).await.map(unpack)
    }

    async fn ack(&self, set: &str, part: Part) -> PartAnswer<u64> {
        self.find(set).await?.ack(part).await.map(unpack)
    }

    async fn fail(&self, set: &str, part: Part) -> PartAnswer<u64> {
        self.find(set).await?.fail(part).await.map(unpack)
    }

    async fn requeue(&self, set: &str, part: Part) -> PartAnswer<u64> {
        self.find(set).await?.requeue(part).await.map(unpack)
    }

    async fn requeue_selected(&self, set: &str, selection: &Selection) -> Result<u64> {
        self.find(set).await?.requeue_selected(selection).await
    }

    async fn remove_prefix(&self, set: &str, prefix: &str) -> Result<u64> {
        let removed = self.find(set).await?.remove_prefix(prefix).await;
        removed.map_err(as_a_client_hears)
    }

    async fn open_lease(&self, set: &str, ttl: Duration) -> Result<LeaseId> {
        self.find(set).await?.open_lease(Some(ttl)).await
    }

    async fn renew_lease(&self, set: &str, lease: LeaseId) -> Result<()> {
        self.find(set).await?.renew_lease(lease).await.map(drop)
    }

    async fn release_lease(&self, set: &str, lease: LeaseId) -> Result<()> {
        self.find(set)
            .await?
            .end_lease(lease, Ending::Released)
            .await
    }

    async fn reclaim(
        &self,
        set: &str,
        lease: LeaseId,
        limit: NonZeroU64,
        idempotency_key: &str,
    ) -> Result<Vec<Work>> {
        let (set, key) = (self.find(set).await?, idempotency_key.as_bytes());
        let (keys, _permit) = set.reclaim(lease, Some(limit), Some(key)).await?;
        Ok(keys
            .into_iter()
            .map(|key| work(set.key_kind(), key))
            .collect())
    }

    async fn set_aside(&self, set: &str, from: Vec<u8>, limit: NonZeroU64) -> Result<Page> {
        let set = self.find(set).await?;
        let (page, _permit) = set.set_aside(from, Some(limit)).await?;
        let keys = page.keys.into_iter().map(|mut key| SetAside {
            attempts: key.attempts,
            reason: key.reason.take().map(String::from),
            work: work(set.key_kind(), key),
        });
        Ok((keys.collect(), page.next))
    }
}

impl KeySource for Part {
    type Error = Error;

    fn size(&self) -> (usize, usize) {
        let sizes = self.range.clone().map(|index| self.list.size_of(index));
        (sizes.sum(), self.range.len())
    }

    fn extras(&self) -> Extras {
        Extras {
            is_unfinished: self.list.queue || self.list.lease.is_some(),
            has_versions: self.versions().is_some(),
        }
    }

    fn read(&self, spec: BatchSpec<'_>) -> Result<KeysRequest> {
        let mut builder = spec.builder();
        for key in self.keys() {
            if !spec.refuses_next(&mut builder) {
                builder.push(key);
            }
        }
        let failure = self.list.failure.as_ref();
        Ok(KeysRequest {
            keys: builder.finish(),
            ttl: self.list.ttl,
            lease: self.list.lease.map(|id| id.to_string()),
            queue: self.list.queue,
            payloads: self.payloads().map(Vec::from),
            versions: self.versions().map(FromIterator::from_iter),
            reason: failure.and_then(|failure| failure.reason.clone()),
            retry_after: failure
                .and_then(|failure| failure.retry_after)
                .unwrap_or_default(),
            no_retry: failure.is_some_and(|failure| failure.retry_after.is_none()),
            ..KeysRequest::default()
        })
    }
}

fn as_a_client_hears(error: Error) -> Error {
    match error {
        Error::AmbiguousPrefix => Error::Invalid(error.to_string()),
        _ => error,
    }
}

fn unpack<T>(answer: Answer<T>) -> (T, Vec<crate::Rejected>) {
    (answer.value, answer.keys.rejected().to_vec())
}

fn as_sent(kind: KeyKind, stored: Vec<u8>) -> Key {
    match (kind, integer::from_stored(&stored)) {
        (KeyKind::Integer, Some(number)) => Key(number.to_string().into()),
        _ => Key(stored),
    }
}

fn work(kind: KeyKind, unfinished: UnfinishedKey) -> Work {
    Work {
        key: as_sent(kind, unfinished.key),
        version: unfinished.version.map(String::from),
        payload: unfinished.payload,
    }
}
