//! Who may ask: bearer tokens, and the guards that keep web pages out.

use std::net::Ipv4Addr;

use axum::http::{HeaderMap, HeaderName, header};
use subtle::ConstantTimeEq;

use super::operation::Operation;
use super::problem::{Answer, Code};
use crate::cli::config::{Credentials, Settings};

const SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Worker,
    Admin,
}

pub struct Access {
    tokens: Credentials,
    hosts: Vec<String>,
    origins: Vec<String>,
}

impl Access {
    pub fn new(settings: &Settings, tokens: Credentials) -> Self {
        Self {
            tokens,
            hosts: settings.allowed_hosts.0.clone(),
            origins: settings.allowed_origins.0.clone(),
        }
    }

    pub fn needs_tokens(&self) -> bool {
        self.tokens.any()
    }

    /// What every request must pass before its body is read.
    pub fn admit(&self, operation: Operation, headers: &HeaderMap) -> Answer<()> {
        let host = headers.get(header::HOST).map(|host| host.as_bytes());
        let host = host.unwrap_or_default();
        if self.is_foreign(operation, headers, host) {
            return Err(Code::Forbidden.because(
                "the request comes from a web page of another Origin: if that is this server's \
                 own address behind a proxy, list it in `allowed_origins`",
            ));
        }
        // A hostile page can point its own name at this address, and then it has our origin.
        if !self.tokens.any() && !self.answers_to(host) {
            return Err(Code::Forbidden.because(
                "the Host header is a name that this server does not answer to: list it in \
                 `allowed_hosts`, or set tokens",
            ));
        }
        if !operation.is_open() {
            self.role(headers)?;
        }
        Ok(())
    }

    /// With no tokens set, everybody is an admin.
    pub fn role(&self, headers: &HeaderMap) -> Answer<Role> {
        if !self.tokens.any() {
            return Ok(Role::Admin);
        }
        let Some(sent) = bearer(headers) else {
            return Err(Code::Unauthorized
                .because("this server needs a token: send `Authorization: Bearer <token>`"));
        };
        let is = |token: &Option<String>| {
            (token.as_ref()).is_some_and(|token| token.as_bytes().ct_eq(sent).into())
        };
        match (is(&self.tokens.admin), is(&self.tokens.worker)) {
            (true, _) => Ok(Role::Admin),
            (_, true) => Ok(Role::Worker),
            _ => Err(Code::Unauthorized
                .because("the token is wrong: send the server's worker token or admin token")),
        }
    }

    fn is_foreign(&self, operation: Operation, headers: &HeaderMap, host: &[u8]) -> bool {
        let Some(origin) = headers.get(header::ORIGIN) else {
            // A page's images and links carry no Origin, and could start an export or a backup.
            let site = headers.get(SEC_FETCH_SITE);
            return site.is_some_and(|site| site == "cross-site" || site == "same-site")
                && !operation.is_open();
        };
        let origin = origin.to_str().unwrap_or_default();
        let authority = (origin.strip_prefix("http://")).or(origin.strip_prefix("https://"));
        let own = authority.is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(host));
        !own && !self.origins.iter().any(|allowed| allowed == origin)
    }

    /// Nobody can register an address or a name without a dot.
    fn answers_to(&self, host: &[u8]) -> bool {
        let Ok(host) = str::from_utf8(host) else {
            return false;
        };
        // Of an IPv6 address, this leaves the bracket and the first group, which have no dot.
        let name = host.split_once(':').map_or(host, |(name, _port)| name);
        let bare = name.trim_end_matches('.');
        !name.contains('.')
            || name.parse::<Ipv4Addr>().is_ok()
            || (self.hosts.iter()).any(|host| host.trim_end_matches('.').eq_ignore_ascii_case(bare))
    }
}

fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let value = headers.get(header::AUTHORIZATION)?.as_bytes();
    let (scheme, token) = value.split_at_checked("Bearer ".len())?;
    (scheme.eq_ignore_ascii_case(b"Bearer ")).then(|| token.trim_ascii())
}
