//! The HTTP client of `import`, `export` and `backup`.

mod access;

use std::io::{ErrorKind, Read};
use std::thread;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Request, Response, StatusCode, header, request};
use ureq::{Agent, Body};

pub use access::{Role, ServerArgs};

use super::console::Console;
use super::{Failure, Outcome};
use crate::model::key::KeyKind;
use crate::model::set::check_name;

/// How long to try a server that has never answered: its address is more likely wrong than late.
const FIRST_CONTACT: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Client {
    agent: Agent,
    /// With no `/` at its end.
    url: String,
    authorization: Option<header::HeaderValue>,
    role: Role,
    retry_for: Duration,
    has_answered: bool,
}

/// The server's answer, or why it is worth asking again.
enum Attempt<T> {
    Done(T),
    Again(String),
}

/// What a request may get in place of a success, short of a failure.
pub struct TooLarge(pub String);

impl Client {
    pub fn key_kind(&mut self, set: &str, console: &Console) -> Outcome<KeyKind> {
        #[derive(Deserialize)]
        struct Params {
            keys: KeyKind,
        }
        check_name(set)?;
        let params: Params = self.get(&format!("/sets/{set}/params"), console, read_json)?;
        Ok(params.keys)
    }

    /// A long answer. Reading it fails if it is cut short.
    pub fn stream(&mut self, path: &str, console: &Console) -> Outcome<impl Read + use<>> {
        let response = self.get(path, console, Ok)?;
        let has = |name| response.headers().contains_key(name);
        if !has(header::TRANSFER_ENCODING) && !has(header::CONTENT_LENGTH) {
            return Err(Failure::new(format!(
                "the answer from {} does not mark its end, so a part could pass for the whole: \
                 have the proxy in between speak HTTP/1.1",
                self.url
            )));
        }
        Ok(console.bar.wrap_read(response.into_body().into_reader()))
    }

    /// Every try carries the same `Idempotency-Key`, so the answer is that of a single one.
    pub fn post<T: DeserializeOwned>(
        &mut self,
        path: &str,
        body: &[u8],
        console: &Console,
    ) -> Outcome<Result<T, TooLarge>> {
        let mut id = [0; 16];
        getrandom::fill(&mut id).map_err(|e| format!("the system gave no random id: {e}"))?;
        let id = format!("{:032x}", u128::from_le_bytes(id));
        let send = |agent: &Agent, request: request::Builder| {
            let request = (request.method("POST"))
                .header(header::CONTENT_TYPE, "application/json")
                // A server that refuses a body while it comes may reset the connection, and its
                // reason would be lost.
                .header(header::EXPECT, "100-continue")
                .header("idempotency-key", &id);
            agent.run(request.body(body)?)
        };
        self.call(path, console, send, read_json)
    }

    fn get<T>(
        &mut self,
        path: &str,
        console: &Console,
        read: impl Fn(Response<Body>) -> Result<T, ureq::Error>,
    ) -> Outcome<T> {
        let send = |agent: &Agent, request: request::Builder| agent.run(request.body(())?);
        let answer = self.call(path, console, send, read)?;
        answer.map_err(|TooLarge(detail)| detail.into())
    }

    fn call<T>(
        &mut self,
        path: &str,
        console: &Console,
        send: impl Fn(&Agent, request::Builder) -> Result<Response<Body>, ureq::Error>,
        read: impl Fn(Response<Body>) -> Result<T, ureq::Error>,
    ) -> Outcome<Result<T, TooLarge>> {
        let (mut failing_since, mut pause) = (None, Duration::from_millis(100));
        loop {
            let mut request = Request::builder().uri(format!("{}{path}", self.url));
            if let Some(value) = &self.authorization {
                request = request.header(header::AUTHORIZATION, value);
            }
            let response = send(&self.agent, request);
            self.has_answered |= response.is_ok();
            let asked_pause = response.as_ref().ok().and_then(retry_after);
            let why = match self.judge(response, &read)? {
                Attempt::Done(answer) => return Ok(answer),
                Attempt::Again(why) => why,
            };

            if failing_since.is_none() && self.has_answered {
                console.warn(format_args!("{why}; trying again"));
            }
            let patience = match self.has_answered {
                true => self.retry_for,
                false => self.retry_for.min(FIRST_CONTACT),
            };
            let waited = failing_since.get_or_insert_with(Instant::now).elapsed();
            let Some(left) = patience.checked_sub(waited) else {
                return Err(Failure::new(format!(
                    "{why}. Check that the server is up, and that --server names it"
                )));
            };
            let jittered = pause.mul_f64(0.5 + fastrand::f64() / 2.0);
            thread::sleep(jittered.max(asked_pause.unwrap_or_default()).min(left));
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn judge<T>(
        &self,
        response: Result<Response<Body>, ureq::Error>,
        read: impl Fn(Response<Body>) -> Result<T, ureq::Error>,
    ) -> Outcome<Attempt<Result<T, TooLarge>>> {
        let error = match response {
            Ok(response) if !response.status().is_success() => return self.refusal(response),
            Ok(response) => match read(response) {
                Ok(answer) => return Ok(Attempt::Done(Ok(answer))),
                Err(error) => error,
            },
            Err(error) => error,
        };
        let url = &self.url;
        use ureq::Error::{ConnectionFailed, HostNotFound, Io, Rustls, Timeout};
        match error {
            // This is how rustls reports a failed handshake through a socket.
            Io(ref cause) if cause.kind() == ErrorKind::InvalidData => Err(self.no_tls(cause)),
            Rustls(cause) => Err(self.no_tls(cause)),
            Io(cause) => Ok(Attempt::Again(format!("no answer from {url}: {cause}"))),
            Timeout(_) | ConnectionFailed | HostNotFound => {
                Ok(Attempt::Again(format!("no answer from {url}: {error}")))
            }
            _ => Err(Failure::new(format!(
                "{url} does not answer as firstseen does ({error}): check --server, and whether \
                 it should start with https://"
            ))),
        }
    }

    fn no_tls(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::new(format!(
            "no TLS connection to {}: {cause}. Give a private CA's certificate with --ca-file, or \
             use http:// if the server has no TLS",
            self.url
        ))
    }

    fn refusal<T>(&self, response: Response<Body>) -> Outcome<Attempt<Result<T, TooLarge>>> {
        #[derive(Deserialize)]
        struct Problem {
            detail: String,
        }
        let status = response.status();
        let mut why = format!("{} answered {status}", self.url);
        if let Ok(Problem { detail }) = read_json(response) {
            why = format!("{why}: {}", detail.replace(char::is_control, " "));
        }
        match status {
            StatusCode::PAYLOAD_TOO_LARGE => Ok(Attempt::Done(Err(TooLarge(why)))),
            StatusCode::REQUEST_TIMEOUT
            | StatusCode::TOO_MANY_REQUESTS
            | StatusCode::BAD_GATEWAY
            | StatusCode::SERVICE_UNAVAILABLE
            | StatusCode::GATEWAY_TIMEOUT => Ok(Attempt::Again(why)),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Failure::new(format!(
                "{why}. Put the token in {}, or in a file that --token-file names",
                self.role.variable()
            ))),
            _ => Err(why.into()),
        }
    }
}

fn read_json<T: DeserializeOwned>(mut response: Response<Body>) -> Result<T, ureq::Error> {
    let body = response.body_mut().read_to_vec()?;
    serde_json::from_slice(&body).map_err(|_| ureq::Error::Other("not the JSON expected".into()))
}

fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let seconds = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}
