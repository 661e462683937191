//! The HTTP client: the library's backend for a server.
//!
//! `api` builds each call's request, `transport` sends it with retries, and `answers` reads the body
//! that comes back.

mod answers;
mod api;
mod tls;
mod transport;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::HeaderValue;
use url::Url;

use crate::library::set::{Session, Set};
use crate::model::SetChange;
use crate::util::Span;
use crate::{Error, Result};
#[cfg(feature = "cli")]
pub use transport::root_cause;
use transport::{RetryPolicy, Transport};

pub const DEFAULT_RETRY_FOR: Duration = Duration::from_secs(60);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How a request with no timeout notices that its server has vanished.
const KEEPALIVE: Duration = Duration::from_secs(15);

/// Shorter than the time after which a server closes an idle connection by default.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// A client of a firstseen server, with the methods of a [`Store`](crate::Store). Clones are cheap
/// and share their connections.
///
/// A request is sent again while the server is down or busy, for up to a minute by default. A
/// retried claim gets its first try's answer. Proxy variables are ignored and redirects are not
/// followed, so keys and tokens go only to the server that you name.
///
/// ```no_run
/// # async fn crawl() -> firstseen::Result<()> {
/// let client = firstseen::Client::builder("https://dedup.example").token("secret").build()?;
/// let pages = client.set("pages").await?;
/// let claimed = pages.claim(["https://shop.example/a"]).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Client(Arc<Session<Transport>>);

impl Client {
    /// A client with no token for the server at a URL such as `http://127.0.0.1:7331`. It connects
    /// when it is first used.
    pub fn new(url: &str) -> Result<Self> {
        Self::builder(url).build()
    }

    /// For a token, a private certificate authority or other timeouts.
    pub fn builder(url: &str) -> ClientBuilder {
        ClientBuilder {
            url: url.to_owned(),
            token: None,
            ca_pem: None,
            timeout: DEFAULT_TIMEOUT,
            retries: RetryPolicy {
                retry_for: DEFAULT_RETRY_FOR,
                until_first_answer: Duration::MAX,
                on_retry: Box::new(|why| tracing::warn!("{why}; trying again")),
                no_answer_advice: None,
            },
        }
    }

    /// A set that exists. Any other name is [`Error::UnknownSet`].
    pub async fn set(&self, name: &str) -> Result<Set> {
        self.0.set(name).await
    }

    /// Creates a set, or changes its settings. Only a change needs the admin token. Repeating the
    /// call changes nothing.
    pub async fn put_set(&self, name: &str, change: SetChange) -> Result<Set> {
        self.0.put_set(name, change).await
    }

    /// Deletes a set with all its keys. It needs the admin token.
    pub async fn delete_set(&self, name: &str) -> Result<()> {
        self.0.delete_set(name).await
    }

    /// For the requests that only the command line makes.
    #[cfg(feature = "cli")]
    pub(crate) fn transport(&self) -> &Transport {
        &self.0.backend
    }

    /// Streams a backup of every set, which `firstseen restore` reads. It needs the admin token.
    pub async fn backup(&self) -> Result<BoxStream<'static, Result<Bytes>>> {
        let scans = false;
        self.0.backend.stream(None, "/backup", scans).await
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.backend.url).finish()
    }
}

/// The settings of a [`Client`].
#[must_use]
pub struct ClientBuilder {
    url: String,
    token: Option<String>,
    ca_pem: Option<Vec<u8>>,
    timeout: Duration,
    retries: RetryPolicy,
}

impl ClientBuilder {
    /// The server's worker token or admin token.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Trusts the certificates in this PEM text, in place of Mozilla's public authorities.
    pub fn ca_certificates(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.ca_pem = Some(pem.into());
        self
    }

    /// How long the server may be silent before a try counts as failed; 30 seconds by default.
    /// Calls that scan a set, such as a count or a filtered export, wait for as long as it takes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        // A longer timeout would overflow the clock.
        self.timeout = timeout.min(*Span::RANGE.end());
        self
    }

    /// How long a failing request is tried again; a minute by default.
    pub fn retry_for(mut self, retry_for: Duration) -> Self {
        self.retries.retry_for = retry_for;
        self
    }

    /// For a person at a terminal: gives up sooner on a server that has never answered, reports the
    /// first retry of each request, and adds advice to the error if the last try got no answer.
    #[cfg(feature = "cli")]
    pub(crate) fn interactive(
        mut self,
        until_first_answer: Duration,
        no_answer_advice: &'static str,
        on_retry: impl Fn(&str) + Send + Sync + 'static,
    ) -> Self {
        self.retries.until_first_answer = until_first_answer;
        self.retries.no_answer_advice = Some(no_answer_advice);
        self.retries.on_retry = Box::new(on_retry);
        self
    }

    /// Fails with [`Error::Invalid`] if the URL, the token or the certificates cannot be used.
    pub fn build(self) -> Result<Client> {
        let url = base_url(&self.url)?;
        let authorization = self.token.as_deref().map(bearer).transpose()?;
        let tls = tls::config(self.ca_pem.as_deref())?;
        let builder = || {
            reqwest::Client::builder()
                .tls_backend_preconfigured(tls.clone())
                // A crawler's machine often has proxy variables that are meant for its fetching.
                .no_proxy()
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                .tcp_keepalive(KEEPALIVE)
                .pool_idle_timeout(IDLE_TIMEOUT)
        };
        let failed = |why| Error::Unavailable(format!("cannot start the client: {why}"));
        let http = builder()
            .read_timeout(self.timeout)
            .build()
            .map_err(failed)?;
        let patient_http = builder().build().map_err(failed)?;
        let transport = Transport::new(http, patient_http, url, authorization, self.retries);
        Ok(Client(Session::new(transport)))
    }
}

/// A server's URL, with no `/` at its end. The error does not quote the text, which may hold a
/// password.
pub fn base_url(text: &str) -> Result<String> {
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && !url.authority().contains('@')
            && url.query().is_none()
            && url.fragment().is_none()
    };
    match Url::parse(text) {
        Ok(url) if is_plain(&url) => Ok(url.as_str().trim_end_matches('/').to_owned()),
        _ => Err(Error::Invalid(
            "a server's address is a URL such as http://127.0.0.1:7331 or https://dedup.example, \
             with no user, password or query"
                .into(),
        )),
    }
}

/// The value of the `Authorization` header for a token.
pub fn bearer(token: &str) -> Result<HeaderValue> {
    let token = token.trim();
    match HeaderValue::try_from(format!("Bearer {token}")) {
        Ok(mut value) if !token.is_empty() && token.is_ascii() => {
            value.set_sensitive(true);
            Ok(value)
        }
        _ => Err(Error::Invalid(
            "a token is one line of ASCII, and not empty".into(),
        )),
    }
}
