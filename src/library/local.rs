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
    SetService, SourceSize,
};
use crate::{Error, Result};

pub struct LocalBackend {
    service: Service,
    /// Every call fails after `close`. Another process may have the folder by then, so even reads
    /// would be stale.
    closed: AtomicBool,
}

impl LocalBackend {
    pub fn new(service: Service) -> Self {
        Self {
            service,
            closed: AtomicBool::new(false),
        }
    }

    pub async fn close(&self) -> Result<()> {
        self.closed.store(true, Ordering::SeqCst);
        self.service.close().await
    }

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
        let (_, info) = self.service()?.put_set(Role::Admin, set, change).await?;
        Ok(info)
    }

    async fn delete_set(&self, set: &str) -> Result<()> {
        self.service()?.delete_set(Role::Admin, set).await
    }

    async fn params(&self, set: &str) -> Result<Params> {
        self.find(set).await?.params().await
    }

    async fn count(&self, set: &str, prefix: &str) -> Result<u64> {
        let count = self.find(set).await?.count(Some(prefix)).await;
        count.map_err(as_public_error)
    }

    async fn hosts(&self, set: &str, limit: NonZeroU64) -> Result<Vec<HostCount>> {
        let (hosts, _permit) = self.find(set).await?.hosts(Some(limit)).await?;
        Ok(hosts)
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
        let chunks = set.export(prefix, state).await.map_err(as_public_error)?;
        Ok(chunks.map_ok(each).try_flatten().boxed())
    }

    async fn claim(&self, set: &str, mut part: Part) -> Result<PartAnswer<ByPosition<Verdict>>> {
        let set = self.find(set).await?;
        let idempotency_key = part.idempotency_key.take();
        set.claim(part, idempotency_key.as_deref().map(str::as_bytes))
            .await
            .map(part_answer)
    }

    async fn add(&self, set: &str, mut part: Part) -> Result<PartAnswer<u64>> {
        let set = self.find(set).await?;
        let idempotency_key = part.idempotency_key.take();
        set.add(part, idempotency_key.as_deref().map(str::as_bytes))
            .await
            .map(part_answer)
    }

    async fn check(&self, set: &str, part: Part) -> Result<PartAnswer<ByPosition<bool>>> {
        self.find(set).await?.check(part).await.map(part_answer)
    }

    async fn remove(&self, set: &str, part: Part) -> Result<PartAnswer<u64>> {
        self.find(set).await?.remove(part).await.map(part_answer)
    }

    async fn ack(&self, set: &str, part: Part) -> Result<PartAnswer<u64>> {
        self.find(set).await?.ack(part).await.map(part_answer)
    }

    async fn fail(&self, set: &str, part: Part) -> Result<PartAnswer<u64>> {
        self.find(set).await?.fail(part).await.map(part_answer)
    }

    async fn requeue(&self, set: &str, part: Part) -> Result<PartAnswer<u64>> {
        self.find(set).await?.requeue(part).await.map(part_answer)
    }

    async fn requeue_selected(&self, set: &str, selection: &Selection) -> Result<u64> {
        self.find(set).await?.requeue_selected(selection).await
    }

    async fn remove_prefix(&self, set: &str, prefix: &str) -> Result<u64> {
        let removed = self.find(set).await?.remove_prefix(prefix).await;
        removed.map_err(as_public_error)
    }

    async fn open_lease(&self, set: &str, ttl: Duration) -> Result<LeaseId> {
        self.find(set).await?.open_lease(Some(ttl)).await
    }

    async fn renew_lease(&self, set: &str, lease: LeaseId) -> Result<()> {
        self.find(set).await?.renew_lease(lease).await?;
        Ok(())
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
        let set = self.find(set).await?;
        let idempotency_key = Some(idempotency_key.as_bytes());
        let (keys, _permit) = set.reclaim(lease, Some(limit), idempotency_key).await?;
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
        Ok(Page {
            keys: keys.collect(),
            next: page.next,
        })
    }
}

impl KeySource for Part {
    type Error = Error;

    fn size(&self) -> SourceSize {
        let sizes = self.range.clone().map(|index| self.list.size_of(index));
        SourceSize {
            bytes: sizes.sum(),
            keys: self.range.len(),
        }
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

        let mut request = KeysRequest {
            keys: builder.finish(),
            ttl: self.list.ttl,
            lease: self.list.lease.map(|id| id.to_string()),
            queue: self.list.queue,
            payloads: self.payloads().map(Vec::from),
            versions: self.versions().map(FromIterator::from_iter),
            ..KeysRequest::default()
        };
        if let Some(failure) = &self.list.failure {
            request.reason = failure.reason.clone();
            match failure.retry_after {
                Some(delay) => request.retry_after = delay,
                None => request.no_retry = true,
            }
        }
        Ok(request)
    }
}

/// Replaces the hidden variant with the one that a client gets for the same prefix.
fn as_public_error(error: Error) -> Error {
    match error {
        Error::AmbiguousPrefix => Error::Invalid(error.to_string()),
        _ => error,
    }
}

fn part_answer<T>(answer: Answer<T>) -> PartAnswer<T> {
    PartAnswer {
        value: answer.value,
        rejected: answer.keys.rejected().to_vec(),
    }
}

/// A stored key as a program spells it, which for an integer is its decimal digits.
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
