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

use super::answers::next_key;
use super::transport::{Request, Transport};
use crate::engine::{Params, Verdict};
use crate::library::backend::{Backend, Page, Part, PartAnswer};
use crate::library::{Key, Work};
use crate::model::{HostCount, KeyKind, KeyState, LeaseId, SetChange, SetInfo};
use crate::service::{ByPosition, Selection};
use crate::util::Span;
use crate::wire::bodies::{
    Cursor, Hosts, KeyCount, KeysToSend, NewLease, Opened, ReclaimBody, Renewed, field,
};
use crate::wire::json;
use crate::wire::key::JsonKey;
use crate::{Error, Result};

#[async_trait]
impl Backend for Transport {
    async fn set(&self, set: &str) -> Result<SetInfo> {
        let answer = self.send(request(Method::GET, set, "")).await?;
        self.read(&answer)
    }

    async fn put_set(&self, set: &str, change: SetChange) -> Result<SetInfo> {
        let answer = self.send(with_body(Method::PUT, set, "", &change)).await?;
        self.read(&answer)
    }

    async fn delete_set(&self, set: &str) -> Result<()> {
        self.delete(set, "").await
    }

    async fn params(&self, set: &str) -> Result<Params> {
        let answer = self.send(request(Method::GET, set, "/params")).await?;
        self.read(&answer)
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
            match next_key(&mut lines, &mut line).await {
                Ok(Some(key)) => Ok(Some((key, (lines, line)))),
                Ok(None) => Ok(None),
                Err(why) => Err(Error::Unavailable(format!(
                    "the export was cut short: {why}"
                ))),
            }
        });
        Ok(keys.boxed())
    }

    async fn claim(&self, set: &str, part: Part) -> Result<PartAnswer<ByPosition<Verdict>>> {
        let answer = self.send_keys(set, "/check-and-add", &part).await?;
        self.read_verdicts(&answer, part.versions().is_some())
    }

    async fn add(&self, set: &str, part: Part) -> Result<PartAnswer<u64>> {
        self.post_keys(set, "/add", part, field::ADDED).await
    }

    async fn check(&self, set: &str, part: Part) -> Result<PartAnswer<ByPosition<bool>>> {
        self.post_keys(set, "/check", part, field::PRESENT).await
    }

    async fn remove(&self, set: &str, part: Part) -> Result<PartAnswer<u64>> {
        self.post_keys(set, "/remove", part, field::REMOVED).await
    }

    async fn ack(&self, set: &str, part: Part) -> Result<PartAnswer<u64>> {
        self.post_keys(set, "/ack", part, field::ACKED).await
    }

    async fn fail(&self, set: &str, part: Part) -> Result<PartAnswer<u64>> {
        self.post_keys(set, "/fail", part, field::FAILED).await
    }

    async fn requeue(&self, set: &str, part: Part) -> Result<PartAnswer<u64>> {
        self.post_keys(set, "/requeue", part, field::REQUEUED).await
    }

    async fn requeue_selected(&self, set: &str, selection: &Selection) -> Result<u64> {
        let mut body = KeysToSend::default();
        match selection {
            Selection::All => body.all = Some(true),
            Selection::Reasons(reasons) => {
                body.reasons = Some(reasons.iter().map(Option::as_deref).collect());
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
        self.read::<Renewed>(&answer)?;
        Ok(())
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
        let body = ReclaimBody {
            lease: lease.to_string(),
            limit: Some(limit),
        };
        let request = Request {
            idempotency_key: Some(idempotency_key),
            ..with_body(Method::POST, set, "/reclaim", &body)
        };
        let answer = self.send(request).await?;
        self.read_work(&answer)
    }

    async fn set_aside(&self, set: &str, from: Vec<u8>, limit: NonZeroU64) -> Result<Page> {
        let path = format!("/set-aside?limit={limit}&cursor={}", Cursor(from));
        let answer = self.send(request(Method::GET, set, &path)).await?;
        self.read_set_aside(&answer)
    }
}

impl Transport {
    #[cfg(feature = "cli")]
    pub async fn sets(&self) -> Result<Vec<SetInfo>> {
        let answer = self.send(Request::new(Method::GET, None, "/sets")).await?;
        Ok(self.read::<crate::wire::bodies::Sets>(&answer)?.sets)
    }

    /// Sends a request for which the server may read a whole set.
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
    ) -> Result<PartAnswer<T>> {
        let answer = self.send_keys(set, path, &part).await?;
        self.read_part(field, &answer)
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
        Ok(self.read_part(field, &answer)?.value)
    }

    async fn send_keys(&self, set: &str, path: &str, part: &Part) -> Result<Bytes> {
        let request = Request {
            idempotency_key: part.idempotency_key.as_deref(),
            may_have_landed: Some(&part.may_have_landed),
            ..with_body(Method::POST, set, path, &body_of(part))
        };
        self.send(request).await
    }

    async fn delete(&self, set: &str, path: &str) -> Result<()> {
        let answer = self.send(request(Method::DELETE, set, path)).await?;
        if !answer.is_empty() {
            return Err(self.wrong_body());
        }
        Ok(())
    }
}

fn body_of(part: &Part) -> KeysToSend<'_> {
    fn raw(json: &Option<Box<str>>) -> Option<&RawValue> {
        serde_json::from_str(json.as_deref()?).ok()
    }
    let keys = part.keys().map(|key| JsonKey(KeyKind::Bytes, key.into()));
    let mut body = KeysToSend {
        keys: Some(keys.collect()),
        ttl: part.list.ttl.map(Span),
        lease: part.list.lease.map(|id| id.to_string()),
        payloads: part.payloads().map(|all| all.iter().map(raw).collect()),
        versions: part.versions().map(Vec::from_iter),
        ..KeysToSend::default()
    };
    if part.list.queue {
        body.queue = Some(true);
    }
    if let Some(failure) = &part.list.failure {
        body.reason = failure.reason.as_deref();
        body.retry = Some(failure.retry_after.is_some());
        // A delay that is too short for a `Span` is left out, which means at once.
        if let Some(delay) = failure.retry_after
            && Span::RANGE.contains(&delay)
        {
            body.retry_after = Some(Span(delay));
        }
    }
    body
}

fn request<'a>(method: Method, set: &'a str, path: &'a str) -> Request<'a> {
    Request::new(method, Some(set), path)
}

/// Adds the parameters that have a value to a path.
fn with_query(path: &str, parameters: &[(&str, Option<&str>)]) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    for (name, value) in parameters {
        if let Some(value) = value {
            query.append_pair(name, value);
        }
    }
    match query.finish().as_str() {
        "" => path.to_owned(),
        query => format!("{path}?{query}"),
    }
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
