//! Authentication: bearer tokens, and the checks that keep other sites' web pages out.

use std::net::Ipv4Addr;

use axum::http::{HeaderMap, HeaderName, header};
use parking_lot::RwLock;
use subtle::ConstantTimeEq;

use crate::service::Role;
use crate::wire::problem::{Code, Problem};

const SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

/// The bearer tokens of each role. With none, everybody is an admin.
#[derive(Clone, Default)]
pub struct Credentials {
    pub worker: Vec<String>,
    pub admin: Vec<String>,
}

impl Credentials {
    pub fn any(&self) -> bool {
        !(self.worker.is_empty() && self.admin.is_empty())
    }

    fn role(&self, headers: &HeaderMap) -> Result<Role, Problem> {
        if !self.any() {
            return Ok(Role::Admin);
        }
        let Some(sent) = bearer(headers) else {
            return Err(Code::Unauthorized
                .because("this server needs a token: send `Authorization: Bearer <token>`"));
        };
        let is_among = |tokens: &[String]| {
            tokens
                .iter()
                .any(|token| token.as_bytes().ct_eq(sent).into())
        };
        let is_admin = is_among(&self.admin);
        let is_worker = is_among(&self.worker);
        if is_admin {
            Ok(Role::Admin)
        } else if is_worker {
            Ok(Role::Worker)
        } else {
            Err(Code::Unauthorized
                .because("the token is wrong: send the server's worker token or admin token"))
        }
    }
}

pub struct Access {
    /// SIGHUP replaces the tokens while the server runs.
    pub credentials: RwLock<Credentials>,
    /// The dotted names that a server with no tokens answers to.
    pub hosts: Vec<String>,
    /// The origins, beside the server's own, that browsers may send.
    pub origins: Vec<String>,
}

impl Access {
    /// Finds the caller's role, before the request's body is read. An `open` route needs no token.
    pub fn authenticate(&self, open: bool, headers: &HeaderMap) -> Result<Role, Problem> {
        let host = headers.get(header::HOST).map(|host| host.as_bytes());
        let host = host.unwrap_or_default();
        if self.is_foreign(open, headers, host) {
            return Err(Code::Forbidden.because(
                "the request comes from a web page of another Origin: if that is this server's \
                 own address behind a proxy, list it in `allowed_origins`",
            ));
        }

        let credentials = self.credentials.read();
        // DNS rebinding: a hostile page can point its own name at this address, and so pass the
        // check on its origin.
        if !credentials.any() && !self.answers_to(host) {
            return Err(Code::Forbidden.because(
                "the Host header is a name that this server does not answer to: list it in \
                 `allowed_hosts`, or set tokens",
            ));
        }
        if open {
            return Ok(Role::Anonymous);
        }
        credentials.role(headers)
    }

    /// Whether a browser sent the request for a page of an origin that is not allowed.
    fn is_foreign(&self, open: bool, headers: &HeaderMap, host: &[u8]) -> bool {
        let Some(origin) = headers.get(header::ORIGIN) else {
            // A page's images and links carry no Origin, and could start an export or a backup.
            let site = headers.get(SEC_FETCH_SITE);
            return site.is_some_and(|site| site == "cross-site" || site == "same-site") && !open;
        };
        let origin = origin.to_str().unwrap_or_default();
        let authority = origin
            .strip_prefix("http://")
            .or(origin.strip_prefix("https://"));
        let is_own = authority.is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(host));
        !is_own && !self.origins.iter().any(|allowed| allowed == origin)
    }

    /// Whether a server with no tokens accepts this Host header. An IP address or a name without a
    /// dot is always safe, since no attacker can register one.
    fn answers_to(&self, host: &[u8]) -> bool {
        let Ok(host) = str::from_utf8(host) else {
            return false;
        };
        // Cutting the port off an IPv6 address leaves the bracket and the first group, with no dot.
        let name = host.split_once(':').map_or(host, |(name, _port)| name);
        if !name.contains('.') || name.parse::<Ipv4Addr>().is_ok() {
            return true;
        }
        let name = name.trim_end_matches('.');
        self.hosts
            .iter()
            .any(|allowed| allowed.trim_end_matches('.').eq_ignore_ascii_case(name))
    }
}

fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let value = headers.get(header::AUTHORIZATION)?.as_bytes();
    let (scheme, token) = value.split_at_checked("Bearer ".len())?;
    if !scheme.eq_ignore_ascii_case(b"Bearer ") {
        return None;
    }
    Some(token.trim_ascii())
}
