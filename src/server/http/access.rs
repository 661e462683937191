//! Who may ask: bearer tokens, and the guards that keep web pages out.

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
        let is_among =
            |tokens: &[String]| (tokens.iter()).any(|token| token.as_bytes().ct_eq(sent).into());
        match (is_among(&self.admin), is_among(&self.worker)) {
            (true, _) => Ok(Role::Admin),
            (_, true) => Ok(Role::Worker),
            _ => Err(Code::Unauthorized
                .because("the token is wrong: send the server's worker token or admin token")),
        }
    }
}

pub struct Access {
    /// A reload replaces them.
    pub credentials: RwLock<Credentials>,
    /// The dotted names that a server with no tokens answers to.
    pub hosts: Vec<String>,
    /// The origins, beside the server's own, that browsers may send.
    pub origins: Vec<String>,
}

impl Access {
    /// What every request must pass before its body is read. An `open` route needs no token.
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
        // A hostile page can point its own name at this address, and then it has our origin.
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

    fn is_foreign(&self, open: bool, headers: &HeaderMap, host: &[u8]) -> bool {
        let Some(origin) = headers.get(header::ORIGIN) else {
            // A page's images and links carry no Origin, and could start an export or a backup.
            let site = headers.get(SEC_FETCH_SITE);
            return site.is_some_and(|site| site == "cross-site" || site == "same-site") && !open;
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
