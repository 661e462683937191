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
    /// Called with the reason before a request's first retry, if the server has ever answered.
    pub on_retry: Box<dyn Fn(&str) + Send + Sync>,
    /// A sentence for the error of a request whose last try got no answer.
    pub no_answer_advice: Option<&'static str>,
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
    /// Every try carries the same key, so a retry gets the answer of the first try.
    pub idempotency_key: Option<&'a str>,
    /// A flag that stays set once any try may have been carried out.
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

/// One try of a request that did not succeed.
struct FailedTry {
    error: Error,
    cause: Cause,
}

/// What the public `Error` does not say about a failed try.
enum Cause {
    /// No whole answer arrived.
    NoAnswer { never_connected: bool },
    /// The server, or a proxy, answered with a status other than success.
    Refused {
        code: Option<Code>,
        /// From the `Retry-After` header, or zero.
        asked_pause: Duration,
    },
}

impl FailedTry {
    /// Whether the server may have carried the request out all the same.
    fn may_have_landed(&self) -> bool {
        match self.cause {
            Cause::NoAnswer {
                never_connected: true,
            } => false,
            _ => matches!(
                self.error,
                Error::Unavailable(_) | Error::UnexpectedAnswer(_)
            ),
        }
    }
}

impl Cause {
    fn is_damage(&self) -> bool {
        matches!(
            self,
            Self::Refused {
                code: Some(Code::Damaged),
                ..
            }
        )
    }

    fn asked_pause(&self) -> Duration {
        match self {
            Self::NoAnswer { .. } => Duration::ZERO,
            Self::Refused { asked_pause, .. } => *asked_pause,
        }
    }
}

impl Transport {
    pub fn new(
        http: reqwest::Client,
        patient_http: reqwest::Client,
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

    /// Streams the body of a long answer, and fails if it is cut short. `scans` is as in `Request`.
    pub async fn stream(
        &self,
        set: Option<&str>,
        path: &str,
        scans: bool,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let request = Request {
            scans,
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

        let transport = self.clone();
        let set = set.map(String::from);
        let path = path.to_owned();
        let cut_short = move |error: reqwest::Error| {
            let transport = transport.clone();
            let set = set.clone();
            let path = path.clone();
            async move {
                match transport.ask_why_cut_short(set.as_deref(), &path).await {
                    Some(refusal) => Err(refusal),
                    None => Err(Error::Unavailable(root_cause(&error).to_string())),
                }
            }
        };
        Ok(response.bytes_stream().or_else(cut_short).boxed())
    }

    /// A stream has no place for an error. But a server that has met a lasting one refuses to start
    /// the same stream again, and says why.
    async fn ask_why_cut_short(&self, set: Option<&str>, path: &str) -> Option<Error> {
        let request = Request::new(Method::GET, set, path);
        let response = self.build(&request).send().await.ok()?;
        if response.status().is_success() {
            return None;
        }
        match self.refusal(&request, response).await.error {
            Error::Overloaded(_) => None,
            error => Some(error),
        }
    }

    /// Only `Unavailable` and `Overloaded` are tried again, and both end as `Unavailable`.
    async fn retrying<T, F: Future<Output = reqwest::Result<T>>>(
        &self,
        request: &Request<'_>,
        read: impl Fn(Response) -> F,
    ) -> Result<T> {
        let mut failing_since = None;
        let mut pause = FIRST_PAUSE;
        loop {
            // The flag is set first, since this future may be dropped during the try.
            let mut landed_before = false;
            if let Some(flag) = request.may_have_landed {
                landed_before = flag.swap(true, Relaxed);
            }
            let failed = match self.try_once(request, &read).await {
                Ok(answer) => return Ok(answer),
                Err(failed) => failed,
            };
            if failed.cause.is_damage() && !request.retries_damage {
                return Err(failed.error);
            }
            if let Some(flag) = request.may_have_landed
                && !failed.may_have_landed()
            {
                flag.store(landed_before, Relaxed);
            }
            let FailedTry { error, cause } = failed;
            let (Error::Unavailable(why) | Error::Overloaded(why)) = error else {
                return Err(error);
            };

            let mut patience = self.retries.retry_for;
            if !self.has_answered.load(Relaxed) {
                patience = patience.min(self.retries.until_first_answer);
            } else if failing_since.is_none() {
                (self.retries.on_retry)(&why);
            }
            let waited = failing_since.get_or_insert_with(Instant::now).elapsed();
            if waited >= patience {
                return Err(self.give_up(why, &cause));
            }

            let jittered = pause.mul_f64(0.5 + fastrand::f64() / 2.0);
            sleep(jittered.max(cause.asked_pause()).min(patience - waited)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn try_once<T, F: Future<Output = reqwest::Result<T>>>(
        &self,
        request: &Request<'_>,
        read: impl Fn(Response) -> F,
    ) -> Result<T, FailedTry> {
        let response = match self.build(request).send().await {
            Ok(response) => response,
            Err(error) => return Err(self.no_answer(&error, error.is_connect())),
        };
        self.has_answered.store(true, Relaxed);
        if !response.status().is_success() {
            return Err(self.refusal(request, response).await);
        }
        read(response)
            .await
            .map_err(|error| self.no_answer(&error, false))
    }

    /// The error of a request whose time for retries is over.
    fn give_up(&self, why: String, last_cause: &Cause) -> Error {
        match (last_cause, self.retries.no_answer_advice) {
            (Cause::NoAnswer { .. }, Some(advice)) => {
                Error::Unavailable(format!("{why}. {advice}"))
            }
            _ => Error::Unavailable(why),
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

    /// Describes a try that got no whole answer.
    fn no_answer(&self, error: &reqwest::Error, never_connected: bool) -> FailedTry {
        let url = &self.url;
        let root = root_cause(error);
        let error = if root.is::<rustls::Error>() {
            Error::Tls(format!("no TLS connection to {url}: {root}"))
        } else if root.downcast_ref().is_some_and(hyper::Error::is_parse) {
            self.unexpected(root)
        } else {
            Error::Unavailable(format!("no answer from {url}: {root}"))
        };
        let cause = Cause::NoAnswer { never_connected };
        FailedTry { error, cause }
    }

    pub fn unexpected(&self, cause: impl std::fmt::Display) -> Error {
        Error::UnexpectedAnswer(format!(
            "{} does not answer as firstseen does ({cause}): check the address, and whether it \
             should start with https://",
            self.url
        ))
    }

    /// Describes a try that was refused. A proxy's refusals have no problem document, so the status
    /// decides what the code does not.
    async fn refusal(&self, request: &Request<'_>, response: Response) -> FailedTry {
        let status = response.status();
        let asked_pause = retry_after(&response).unwrap_or_default();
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
            _ if is_transient(status) => Error::Unavailable(why),
            _ => Error::UnexpectedAnswer(why),
        };
        let cause = Cause::Refused { code, asked_pause };
        FailedTry { error, cause }
    }
}

fn is_transient(status: StatusCode) -> bool {
    matches!(
        status,
        StatusCode::REQUEST_TIMEOUT
            | StatusCode::TOO_MANY_REQUESTS
            | StatusCode::INTERNAL_SERVER_ERROR
            | StatusCode::BAD_GATEWAY
            | StatusCode::SERVICE_UNAVAILABLE
            | StatusCode::GATEWAY_TIMEOUT
    )
}

pub fn root_cause(error: &reqwest::Error) -> &(dyn StdError + 'static) {
    let mut cause: &(dyn StdError + 'static) = error;
    loop {
        // An `io::Error` leaves the error that it wraps out of the chain of sources.
        let deeper = match cause.downcast_ref::<io::Error>() {
            Some(error) => error.get_ref().map(|inner| inner as _),
            None => cause.source(),
        };
        match deeper {
            Some(deeper) => cause = deeper,
            None => return cause,
        }
    }
}

fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}
