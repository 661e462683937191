//! Sends one request until it is answered, and turns a refusal into an error.

use std::error::Error as StdError;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use http::{HeaderValue, Method, StatusCode, header};
use reqwest::Response;
use tokio::time::{Instant, sleep};

use crate::wire::IDEMPOTENCY_KEY;
use crate::wire::problem::{Code, Problem};
use crate::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct RetryPolicy {
    pub retry_for: Duration,
    /// A shorter limit while the server has never answered.
    pub until_first_answer: Duration,
    pub on_retry: Box<dyn Fn(&str) + Send + Sync>,
}

/// Clones share their state.
#[derive(Clone)]
pub struct Transport {
    http: reqwest::Client,
    /// With no read timeout, for a request that scans a set before it answers.
    patient_http: reqwest::Client,
    /// With no `/` at its end.
    pub url: String,
    authorization: Option<HeaderValue>,
    retries: Arc<RetryPolicy>,
    has_answered: Arc<AtomicBool>,
}

pub struct Request<'a> {
    pub method: Method,
    /// The set that the path is under, if any.
    pub set: Option<&'a str>,
    pub path: &'a str,
    pub body: Option<Bytes>,
    /// Every try carries it, so the answer is that of a single one.
    pub idempotency_key: Option<&'a str>,
    /// Left set by a try that may have been carried out.
    pub may_have_landed: Option<&'a AtomicBool>,
    /// Whether the server may have to read a whole set before it can answer.
    pub scans: bool,
    /// False where each try would read a set up to the same damaged block.
    pub retries_damage: bool,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, set: Option<&'a str>, path: &'a str) -> Self {
        Self {
            method,
            set,
            path,
            body: None,
            idempotency_key: None,
            may_have_landed: None,
            scans: false,
            retries_damage: true,
        }
    }
}

impl Transport {
    pub fn new(
        [http, patient_http]: [reqwest::Client; 2],
        url: String,
        authorization: Option<HeaderValue>,
        retries: RetryPolicy,
    ) -> Self {
        Self {
            http,
            patient_http,
            url,
            authorization,
            retries: retries.into(),
            has_answered: Arc::default(),
        }
    }

    /// The body of a successful answer.
    pub async fn send(&self, request: Request<'_>) -> Result<Bytes> {
        self.retrying(&request, Response::bytes).await
    }

    /// A long answer. Its stream fails if it is cut short.
    pub async fn stream(
        &self,
        set: Option<&str>,
        path: &str,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let request = Request {
            // Only a stream that leaves keys out can be silent for long.
            scans: path.contains('?'),
            retries_damage: false,
            ..Request::new(Method::GET, set, path)
        };
        let response = self
            .retrying(&request, |response| async { Ok(response) })
            .await?;
        let has = |name| response.headers().contains_key(name);
        if !has(header::TRANSFER_ENCODING) && !has(header::CONTENT_LENGTH) {
            return Err(Error::UnexpectedAnswer(format!(
                "the answer from {} does not mark its end, so a part could pass for the whole: \
                 have the proxy in between speak HTTP/1.1",
                self.url
            )));
        }
        let asked = (self.clone(), set.map(String::from), path.to_owned());
        let cut_short = move |error: reqwest::Error| {
            let (transport, set, path) = asked.clone();
            async move {
                let refusal = transport.refusal_of(set.as_deref(), &path).await;
                Err(refusal.unwrap_or_else(|| Error::Unavailable(root_cause(&error).to_string())))
            }
        };
        Ok(response.bytes_stream().or_else(cut_short).boxed())
    }

    /// A stream has no place for an error. But a server that has met a lasting one refuses to start
    /// the same stream again, and says why.
    async fn refusal_of(&self, set: Option<&str>, path: &str) -> Option<Error> {
        let request = Request::new(Method::GET, set, path);
        let response = self.build(&request).send().await.ok()?;
        if response.status().is_success() {
            return None;
        }
        let (error, _) = self.refusal(&request, response).await;
        (!matches!(error, Error::Overloaded(_))).then_some(error)
    }

    /// Only `Unavailable` and `Overloaded` are tried again, and both end as `Unavailable`.
    async fn retrying<T, F: Future<Output = reqwest::Result<T>>>(
        &self,
        request: &Request<'_>,
        read: impl Fn(Response) -> F,
    ) -> Result<T> {
        let (mut failing_since, mut pause) = (None, FIRST_PAUSE);
        loop {
            let mut asked_pause = Duration::ZERO;
            // Set first, since this future may be dropped during the try.
            let landed = (request.may_have_landed).map(|flag| (flag, flag.swap(true, Relaxed)));
            let response = self.build(request).send().await;
            let never_connected = response.as_ref().is_err_and(reqwest::Error::is_connect);
            let has_answered =
                self.has_answered.fetch_or(response.is_ok(), Relaxed) || response.is_ok();
            let error = match response {
                Ok(response) if response.status().is_success() => match read(response).await {
                    Ok(answer) => return Ok(answer),
                    Err(error) => self.failure(&error),
                },
                Ok(response) => {
                    asked_pause = retry_after(&response).unwrap_or_default();
                    match self.refusal(request, response).await {
                        (error, Some(Code::Damaged)) if !request.retries_damage => {
                            return Err(error);
                        }
                        (error, _) => error,
                    }
                }
                Err(error) => self.failure(&error),
            };
            let is_unknown = matches!(error, Error::Unavailable(_) | Error::UnexpectedAnswer(_));
            if let Some((flag, before)) = landed.filter(|_| never_connected || !is_unknown) {
                flag.store(before, Relaxed);
            }
            let (Error::Unavailable(why) | Error::Overloaded(why)) = error else {
                return Err(error);
            };

            let mut patience = self.retries.retry_for;
            if !has_answered {
                patience = patience.min(self.retries.until_first_answer);
            } else if failing_since.is_none() {
                (self.retries.on_retry)(&why);
            }
            let waited = failing_since.get_or_insert_with(Instant::now).elapsed();
            let Some(left) = patience.checked_sub(waited).filter(|left| !left.is_zero()) else {
                return Err(Error::Unavailable(why));
            };
            let jittered = pause.mul_f64(0.5 + fastrand::f64() / 2.0);
            sleep(jittered.max(asked_pause).min(left)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn build(&self, request: &Request<'_>) -> reqwest::RequestBuilder {
        let url = match request.set {
            Some(set) => format!("{}/sets/{set}{}", self.url, request.path),
            None => format!("{}{}", self.url, request.path),
        };
        let http = if request.scans {
            &self.patient_http
        } else {
            &self.http
        };
        let mut builder = http.request(request.method.clone(), url);
        if let Some(value) = &self.authorization {
            builder = builder.header(header::AUTHORIZATION, value);
        }
        if let Some(key) = request.idempotency_key {
            builder = builder.header(IDEMPOTENCY_KEY, key);
        }
        if let Some(body) = &request.body {
            builder = builder
                .header(header::CONTENT_TYPE, "application/json")
                .body(body.clone());
        }
        builder
    }

    /// For a try that got no whole answer.
    fn failure(&self, error: &reqwest::Error) -> Error {
        let (url, cause) = (&self.url, root_cause(error));
        if cause.is::<rustls::Error>() {
            return Error::Tls(format!("no TLS connection to {url}: {cause}"));
        }
        if cause.downcast_ref().is_some_and(hyper::Error::is_parse) {
            return self.unexpected(cause);
        }
        Error::Unavailable(format!("no answer from {url}: {cause}"))
    }

    pub fn unexpected(&self, cause: impl std::fmt::Display) -> Error {
        Error::UnexpectedAnswer(format!(
            "{} does not answer as firstseen does ({cause}): check the address, and whether it \
             should start with https://",
            self.url
        ))
    }

    /// A proxy's refusals have no problem document, so the status decides what the code does not.
    async fn refusal(&self, request: &Request<'_>, response: Response) -> (Error, Option<Code>) {
        let status = response.status();
        let body = response.bytes().await.unwrap_or_default();
        let problem = serde_json::from_slice::<Problem>(&body).ok();
        let mut why = format!("{} answered {status}", self.url);
        if let Some(Problem { detail, .. }) = &problem {
            why = format!("{why}: {}", detail.replace(char::is_control, " "));
        }
        let code = problem.map(|problem| problem.code);
        let error = match (code, request.set, status) {
            (Some(Code::UnknownSet), Some(set), _) => Error::UnknownSet(set.into()),
            (Some(Code::LeaseLapsed), ..) => Error::LeaseLapsed,
            (Some(Code::Overloaded), ..) => Error::Overloaded(why),
            (Some(Code::Conflict), ..) => Error::Conflict(why),
            (Some(Code::Invalid | Code::Malformed), ..) => Error::Invalid(why),
            (.., StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Error::Forbidden(why),
            (.., StatusCode::PAYLOAD_TOO_LARGE) => Error::TooLarge(why),
            _ if matches!(status.as_u16(), 408 | 429 | 500 | 502..=504) => Error::Unavailable(why),
            _ => Error::UnexpectedAnswer(why),
        };
        (error, code)
    }
}

pub fn root_cause(error: &reqwest::Error) -> &(dyn StdError + 'static) {
    let mut cause: &(dyn StdError + 'static) = error;
    // An `io::Error` leaves the error that it wraps out of the chain of sources.
    while let Some(deeper) = match cause.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => cause.source(),
    } {
        cause = deeper;
    }
    cause
}

fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}
