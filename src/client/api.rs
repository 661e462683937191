//! Each of a set's calls as an HTTP request.

use std::io;
use std::num::NonZeroU64;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use http::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio_util::io::StreamReader;
use url::form_urlencoded;

use super::answers::{next_key, read_keys_answer};
use super::transport::{Request, Transport};
use crate::engine::{Params, Verdict};
use crate::library::backend::{Backend, Page, Part, PartAnswer};
use crate::library::{Key, SetAside, Work};
use crate::model::{HostCount, KeyKind, KeyState, LeaseId, SetChange, SetInfo};
use crate::service::{ByPosition, Selection};
use crate::util::Span;
use crate::wire::bodies::{
    Cursor, Failures, Hosts, KeyCount, KeysToSend, NewLease, Opened, ReclaimBody, Renewed, field,
};
use crate::wire::json;
use crate::wire::key::JsonKey;
use crate::{Error, Result};

#[async_trait]
impl Backend for Transport {
    async fn set(&self, set: &str) -> Result<SetInfo> {
        self.read(&self.send(request(Method::GET, set, "")).await?)
    }

    async fn put_set(&self, set: &str, change: SetChange) -> Result<SetInfo> {
        self.read(&self.send(with_body(Method::PUT, set, "", &change)).await?)
    }

    async fn delete_set(&self, set: &str) -> Result<()> {
        self.delete(set, "").await
    }

    async fn params(&self, set: &str) -> Result<Params> {
        self.read(&self.send(request(Method::GET, set, "/params")).await?)
    }

    async fn count(&self, set: &str, prefix: &str) -> Result<u64> {
        let path = with_query("/count", &[("prefix", Some(prefix))]);
        let answer = self.scan(request(Method::GET, set, &path)).await?;
        Ok(self.read::<KeyCount>(&answer)?.count)
    }

    async fn hosts(&self, set: &str, limit: NonZeroU64) -> Result<Vec<HostCount>> {
        let path = format!("/hosts?limit={limit}");
        let answer = self.scan(request(Method::GET, set, &path)).await?;
        Ok(self.read::<Hosts>(&answer)?.hosts)
    }

    async fn export(
        &self,
        set: &str,
        prefix: Option<&str>,
        state: Option<KeyState>,
    ) -> Result<BoxStream<'static, Result<Key>>> {
        let state = serde_json::json!(state);
        let path = with_query("/export", &[("prefix", prefix), ("state", state.as_str())]);
        // Only an export that leaves keys out can be silent for long.
        let scans = prefix.is_some() || state.is_string();
        let bytes = self.stream(Some(set), &path, scans).await?;
        let lines = StreamReader::new(bytes.map_err(io::Error::other));
        let keys = stream::try_unfold((lines, Vec::new()), |(mut lines, mut line)| async {
            let key = next_key(&mut lines, &mut line).await;
            let key =
                key.map_err(|why| Error::Unavailable(format!("the export was cut short: {why}")))?;
            Ok(key.map(|key| (key, (lines, line))))
        });
        Ok(keys.boxed())
    }

    async fn claim(&self, set: &str, part: Part) -> PartAnswer<ByPosition<Verdict>> {
        let answer = self.send_keys(set, "/check-and-add", &part).await?;
        let (new, rejected): (ByPosition<bool>, _) =
            self.expected(read_keys_answer(field::NEW, &answer))?;
        let mut changed = ByPosition::new();
        if part.versions().is_some() {
            changed = self.expected(read_keys_answer(field::CHANGED, &answer))?.0;
        }
        let verdict = |at: usize, is_new: bool| match changed.get(at) {
            _ if !is_new => Verdict::Duplicate,
            Some(Some(true)) => Verdict::Changed,
            _ => Verdict::New,
        };
        let verdicts = new.into_iter().enumerate();
        Ok((
            verdicts.map(|(at, new)| Some(verdict(at, new?))).collect(),
            rejected,
        ))
    }

    async fn add(&self, set: &str, part: Part) -> PartAnswer<u64> {
        self.post_keys(set, "/add", part, field::ADDED).await
    }

    async fn check(&self, set: &str, part: Part) -> PartAnswer<ByPosition<bool>> {
        self.post_keys(set, "/check", part, field::PRESENT).await
    }

    async fn remove(&self, set: &str, part: Part) -> PartAnswer<u64> {
        self.post_keys(set, "/remove", part, field::REMOVED).await
    }

    async fn ack(&self, set: &str, part: Part) -> PartAnswer<u64> {
        self.post_keys(set, "/ack", part, field::ACKED).await
    }

    async fn fail(&self, set: &str, part: Part) -> PartAnswer<u64> {
        self.post_keys(set, "/fail", part, field::FAILED).await
    }

    async fn requeue(&self, set: &str, part: Part) -> PartAnswer<u64> {
        self.post_keys(set, "/requeue", part, field::REQUEUED).await
    }

    async fn requeue_selected(&self, set: &str, selection: &Selection) -> Result<u64> {
        let mut body = KeysToSend::default();
        match selection {
            Selection::All => body.all = Some(true),
            Selection::Reasons(all) => {
                body.reasons = Some(all.iter().map(Option::as_deref).collect())
            }
        }
        self.post_selection(set, "/requeue", &body, field::REQUEUED)
            .await
    }

    async fn remove_prefix(&self, set: &str, prefix: &str) -> Result<u64> {
        let body = KeysToSend {
            prefix: Some(prefix),
            ..KeysToSend::default()
        };
        self.post_selection(set, "/remove", &body, field::REMOVED)
            .await
    }

    async fn open_lease(&self, set: &str, ttl: Duration) -> Result<LeaseId> {
        let body = NewLease {
            ttl: Some(Span(ttl)),
        };
        let answer = self
            .send(with_body(Method::POST, set, "/leases", &body))
            .await?;
        self.expected(self.read::<Opened>(&answer)?.lease.parse())
    }

    async fn renew_lease(&self, set: &str, lease: LeaseId) -> Result<()> {
        let path = format!("/leases/{lease}/renew");
        let answer = self
            .send(with_body(Method::POST, set, &path, &serde_json::Map::new()))
            .await?;
        self.read::<Renewed>(&answer).map(drop)
    }

    async fn release_lease(&self, set: &str, lease: LeaseId) -> Result<()> {
        self.delete(set, &format!("/leases/{lease}")).await
    }

    async fn reclaim(
        &self,
        set: &str,
        lease: LeaseId,
        limit: NonZeroU64,
        idempotency_key: &str,
    ) -> Result<Vec<Work>> {
        let (lease, limit) = (lease.to_string(), Some(limit));
        let request = Request {
            idempotency_key: Some(idempotency_key),
            ..with_body(Method::POST, set, "/reclaim", &ReclaimBody { lease, limit })
        };
        self.read_work(&self.send(request).await?)
    }

    async fn set_aside(&self, set: &str, from: Vec<u8>, limit: NonZeroU64) -> Result<Page> {
        let path = format!("/set-aside?limit={limit}&cursor={}", Cursor(from));
        let answer = self.send(request(Method::GET, set, &path)).await?;
        let (
            work,
            Failures {
                attempts,
                reasons,
                cursor,
            },
        ) = (self.read_work(&answer)?, self.read(&answer)?);
        self.check_lengths([work.len(), attempts.len(), reasons.len()])?;
        let keys = work.into_iter().zip(attempts).zip(reasons);
        let keys = keys.map(|((work, attempts), reason)| SetAside {
            work,
            attempts,
            reason: reason.map(String::from),
        });
        Ok((keys.collect(), cursor.map(|cursor| cursor.0)))
    }
}

impl Transport {
    #[cfg(feature = "cli")]
    pub async fn sets(&self) -> Result<Vec<SetInfo>> {
        let answer = self.send(Request::new(Method::GET, None, "/sets")).await?;
        Ok(self.read::<crate::wire::bodies::Sets>(&answer)?.sets)
    }

    async fn scan(&self, request: Request<'_>) -> Result<Bytes> {
        self.send(Request {
            scans: true,
            retries_damage: false,
            ..request
        })
        .await
    }

    async fn post_keys<T: DeserializeOwned>(
        &self,
        set: &str,
        path: &str,
        part: Part,
        field: &'static str,
    ) -> PartAnswer<T> {
        self.expected(read_keys_answer(
            field,
            &self.send_keys(set, path, &part).await?,
        ))
    }

    /// Sends a body that selects keys instead of listing them, and returns their count.
    async fn post_selection(
        &self,
        set: &str,
        path: &str,
        body: &KeysToSend<'_>,
        field: &'static str,
    ) -> Result<u64> {
        let answer = self.scan(with_body(Method::POST, set, path, body)).await?;
        Ok(self.expected(read_keys_answer(field, &answer))?.0)
    }

    async fn send_keys(&self, set: &str, path: &str, part: &Part) -> Result<Bytes> {
        fn raw(json: &Option<Box<str>>) -> Option<&RawValue> {
            serde_json::from_str(json.as_deref()?).ok()
        }
        let failure = part.list.failure.as_ref();
        let delay = failure.and_then(|failure| failure.retry_after);
        let body = KeysToSend {
            keys: Some(
                part.keys()
                    .map(|key| JsonKey(KeyKind::Bytes, key.into()))
                    .collect(),
            ),
            ttl: part.list.ttl.map(Span),
            lease: part.list.lease.map(|id| id.to_string()),
            payloads: part.payloads().map(|all| all.iter().map(raw).collect()),
            versions: part.versions().map(Vec::from_iter),
            queue: part.list.queue.then_some(true),
            reason: failure.and_then(|failure| failure.reason.as_deref()),
            retry: failure.map(|_| delay.is_some()),
            retry_after: delay.filter(|delay| Span::RANGE.contains(delay)).map(Span),
            ..KeysToSend::default()
        };
        let request = Request {
            idempotency_key: part.idempotency_key.as_deref(),
            may_have_landed: Some(&part.may_have_landed),
            ..with_body(Method::POST, set, path, &body)
        };
        self.send(request).await
    }

    async fn delete(&self, set: &str, path: &str) -> Result<()> {
        let answer = self.send(request(Method::DELETE, set, path)).await?;
        self.expected(answer.is_empty().then_some(()).ok_or(()))
    }
}

fn request<'a>(method: Method, set: &'a str, path: &'a str) -> Request<'a> {
    Request::new(method, Some(set), path)
}

fn with_query(path: &str, pairs: &[(&str, Option<&str>)]) -> String {
    let given = pairs
        .iter()
        .filter_map(|&(name, value)| Some((name, value?)));
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(given)
        .finish();
    format!("{path}?{query}").trim_end_matches('?').into()
}

fn with_body<'a>(
    method: Method,
    set: &'a str,
    path: &'a str,
    body: &impl Serialize,
) -> Request<'a> {
    let mut json = Vec::new();
    json::write(&mut json, body);
    Request {
        body: Some(Bytes::from(json)),
        ..request(method, set, path)
    }
}
