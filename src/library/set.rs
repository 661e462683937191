//! The public `Set`, and the session that the sets of one store or client share.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::BoxStream;
use xxhash_rust::xxh3::xxh3_128;

use super::backend::{Backend, KeyList};
use super::keys::{Claimed, Counted, Key};
use super::parts::{self, ListAnswer, PART_KEYS, SendPart};
use super::unanswered::Unanswered;
use super::work::{AsWork, SetAside};
use crate::engine::{Params, Verdict};
use crate::model::{HostCount, KeyKind, KeyState, Rejected, SetChange, SetInfo, check_name};
use crate::service::Selection;
use crate::util::Span;
use crate::{Error, Result};

/// What all sets of one store or one client share.
pub struct Session<B: ?Sized = dyn Backend> {
    pub(super) unanswered: Unanswered,
    pub backend: B,
}

impl<B: Backend + 'static> Session<B> {
    pub fn new(backend: B) -> Arc<Self> {
        let unanswered = Unanswered::default();
        Arc::new(Self {
            unanswered,
            backend,
        })
    }

    pub async fn set(self: &Arc<Self>, name: &str) -> Result<Set> {
        check_name(name)?;
        let info = self.backend.set(name).await?;
        Ok(self.handle(name, info))
    }

    pub async fn put_set(self: &Arc<Self>, name: &str, change: SetChange) -> Result<Set> {
        check_name(name)?;
        if let Some(Some(Span(ttl))) = change.ttl {
            check_ttl(ttl)?;
        }
        // JSON would carry such a number as `null`, which leaves the rate as it is.
        if change.fpr.is_some_and(|rate| !rate.0.is_finite()) {
            return Err(Error::Invalid("`fpr` is not a finite number".into()));
        }
        let info = self.backend.put_set(name, change).await?;
        Ok(self.handle(name, info))
    }

    pub async fn delete_set(&self, name: &str) -> Result<()> {
        check_name(name)?;
        self.backend.delete_set(name).await
    }

    fn handle(self: &Arc<Self>, name: &str, info: SetInfo) -> Set {
        Set {
            session: self.clone(),
            name: name.into(),
            kind: info.keys,
            ttl: None,
        }
    }
}

/// A named set of keys, in a [`Store`](crate::Store) or on a server.
///
/// Clones are cheap, and any number of tasks may use a set at once. A key is anything that gives
/// bytes, such as `&str` or `String`; in an integer set, it is the number's decimal digits. Pass a
/// [`Work`](crate::Work) to send a version or a payload with it.
///
/// # Failures
///
/// A claim that returns an error, or whose future is dropped, may have stored some of its keys.
/// Repeat each such call, with the same keys in the same order: the repeats hear "new" for every
/// key that those calls took. This holds within one `Store` or `Client` and its clones, for the
/// last 10,000 such calls. To outlive the process, claim under a [`Lease`](crate::Lease). The keys
/// of a call that is not repeated then stay with that lease until it ends.
#[derive(Clone)]
pub struct Set {
    pub(super) session: Arc<Session>,
    pub(super) name: Arc<str>,
    kind: KeyKind,
    ttl: Option<Duration>,
}

impl Set {
    /// Claims keys, and gives one answer for each key sent, in order. A key that is repeated in the
    /// list is new at its first position only.
    pub async fn claim(&self, keys: impl IntoIterator<Item: AsWork>) -> Result<Vec<Claimed>> {
        self.claim_list(KeyList::to_claim(keys)).await
    }

    /// Like [`claim`](Self::claim), but the new keys wait, with their payloads, for whichever
    /// worker reclaims them.
    pub async fn queue(&self, keys: impl IntoIterator<Item: AsWork>) -> Result<Vec<Claimed>> {
        self.queue_list(KeyList::to_claim(keys)).await
    }

    /// Claims keys, and counts the new ones.
    pub async fn add(&self, keys: impl IntoIterator<Item: AsWork>) -> Result<Counted> {
        let request: SendPart<_> = |backend, set, part| backend.add(set, part);
        let list = KeyList::to_claim(keys);
        Ok(self.send_claim("add", list, request).await?.counted())
    }

    /// Says for each key sent whether it is stored. It is exact, and changes nothing.
    pub async fn check(
        &self,
        keys: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<Vec<Result<bool, Rejected>>> {
        let request: SendPart<_> = |backend, set, part| backend.check(set, part);
        self.send(KeyList::of(keys), request).await?.by_position()
    }

    /// Forgets keys, so that they are new again, and counts those that were stored.
    pub async fn remove(&self, keys: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Counted> {
        let request: SendPart<_> = |backend, set, part| backend.remove(set, part);
        Ok(self.send(KeyList::of(keys), request).await?.counted())
    }

    /// Forgets every key under a prefix, and counts them. A server wants its admin token for this.
    pub async fn remove_prefix(&self, prefix: &str) -> Result<u64> {
        self.session.backend.remove_prefix(&self.name, prefix).await
    }

    /// Finishes keys, whoever holds them now, and counts those that were unfinished. A
    /// [`Work`](crate::Work) counts only if its key still has its version.
    pub async fn ack(&self, keys: impl IntoIterator<Item: AsWork>) -> Result<Counted> {
        let request: SendPart<_> = |backend, set, part| backend.ack(set, part);
        Ok(self
            .send(KeyList::to_report(keys), request)
            .await?
            .counted())
    }

    /// Lists up to `limit` keys that are set aside; `usize::MAX` lists all. A server wants its
    /// admin token for this.
    pub async fn set_aside(&self, limit: usize) -> Result<Vec<SetAside>> {
        check_limit(limit)?;
        let backend = &self.session.backend;
        let mut all = Vec::new();
        let mut from = Vec::new();
        while all.len() < limit {
            let wanted = check_limit(PART_KEYS.min(limit - all.len()))?;
            let page = backend.set_aside(&self.name, from, wanted).await?;
            all.extend(page.keys);
            match page.next {
                Some(next) => from = next,
                None => break,
            }
        }
        Ok(all)
    }

    /// Makes those of the keys that are set aside reclaimable again, with their payloads and with
    /// no attempts, and counts them.
    pub async fn requeue(&self, keys: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Counted> {
        let request: SendPart<_> = |backend, set, part| backend.requeue(set, part);
        Ok(self.send(KeyList::of(keys), request).await?.counted())
    }

    /// Requeues the keys that were set aside for any of these reasons, and counts them.
    pub async fn requeue_reasons(
        &self,
        reasons: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<u64> {
        // The empty reason selects the keys that have none.
        let reason = |text: &str| match text {
            "" => None,
            text => Some(text.into()),
        };
        let reasons = reasons.into_iter().map(|text| reason(text.as_ref()));
        let selection = Selection::Reasons(reasons.collect());
        self.session
            .backend
            .requeue_selected(&self.name, &selection)
            .await
    }

    /// Requeues every key that is set aside, and counts them.
    pub async fn requeue_all(&self) -> Result<u64> {
        self.session
            .backend
            .requeue_selected(&self.name, &Selection::All)
            .await
    }

    /// Streams every key, URLs in their canonical form. The list is whole only if the stream ends
    /// without an error. A server wants its admin token for this.
    pub async fn export(&self) -> Result<BoxStream<'static, Result<Key>>> {
        self.export_matching(None, None).await
    }

    /// Like [`export`](Self::export), but only the keys under a prefix, in a state, or both.
    pub async fn export_matching(
        &self,
        prefix: Option<&str>,
        state: Option<KeyState>,
    ) -> Result<BoxStream<'static, Result<Key>>> {
        self.session.backend.export(&self.name, prefix, state).await
    }

    /// Counts the keys that [`remove_prefix`](Self::remove_prefix) would forget. A server wants its
    /// admin token for this.
    pub async fn count(&self, prefix: &str) -> Result<u64> {
        self.session.backend.count(&self.name, prefix).await
    }

    /// The `limit` hosts with the most keys, largest first. It reads the whole set. A server wants
    /// its admin token for this.
    pub async fn hosts(&self, limit: usize) -> Result<Vec<HostCount>> {
        let limit = check_limit(limit)?;
        self.session.backend.hosts(&self.name, limit).await
    }

    /// The number of keys, the number that are unfinished, and the state of the filter.
    pub async fn params(&self) -> Result<Params> {
        self.session.backend.params(&self.name).await
    }

    /// The same set, through which claimed keys are forgotten after `ttl`, whatever the set's own.
    pub fn with_ttl(&self, ttl: Duration) -> Self {
        Self {
            ttl: Some(ttl),
            ..self.clone()
        }
    }

    /// What makes two of its keys equal.
    pub fn key_kind(&self) -> KeyKind {
        self.kind
    }

    pub(super) async fn claim_list(&self, list: KeyList) -> Result<Vec<Claimed>> {
        let request: SendPart<_> = |backend, set, part| backend.claim(set, part);
        let answers = self
            .send_claim("claim", list, request)
            .await?
            .by_position()?;
        let claimed = answers.into_iter().map(|answer| match answer {
            Ok(Verdict::New) => Claimed::New,
            Ok(Verdict::Changed) => Claimed::Changed,
            Ok(Verdict::Duplicate) => Claimed::Duplicate,
            Err(rejected) => Claimed::Rejected(rejected),
        });
        Ok(claimed.collect())
    }

    pub(super) async fn queue_list(&self, mut list: KeyList) -> Result<Vec<Claimed>> {
        list.queue = true;
        self.claim_list(list).await
    }

    /// Sends a list that needs no idempotency key.
    pub(super) async fn send<T>(
        &self,
        list: KeyList,
        request: SendPart<T>,
    ) -> Result<ListAnswer<T>> {
        let backend = &self.session.backend;
        parts::send(backend, &self.name, list.into(), None, request).await
    }

    /// Identifies a call on this set, to [`Unanswered`].
    pub(super) fn digest(&self, call: fmt::Arguments<'_>) -> u128 {
        xxh3_128(format!("{} {call}", self.name).as_bytes())
    }

    /// Sends a list whose answer must survive a failure: a repeat of the call becomes its retry.
    async fn send_claim<T>(
        &self,
        operation: &str,
        mut list: KeyList,
        request: SendPart<T>,
    ) -> Result<ListAnswer<T>> {
        list.ttl = self.ttl.map(check_ttl).transpose()?;
        let list = Arc::new(list);
        let digest = || self.digest(format_args!("{operation} {}", list.digest()));
        let backend = &self.session.backend;
        let send = |tries| parts::send(backend, &self.name, list.clone(), Some(tries), request);
        self.session.unanswered.run(digest, send).await
    }
}

impl fmt::Debug for Set {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Set").field(&self.name).finish()
    }
}

pub(super) fn check_ttl(ttl: Duration) -> Result<Duration> {
    if !Span::RANGE.contains(&ttl) {
        return Err(Error::Invalid(format!(
            "a `ttl` is from 1 ms to 100 years, not {ttl:?}"
        )));
    }
    Ok(ttl)
}

pub(super) fn check_limit(limit: usize) -> Result<NonZeroU64> {
    NonZeroU64::new(limit as u64).ok_or_else(|| Error::Invalid("`limit` must be at least 1".into()))
}
