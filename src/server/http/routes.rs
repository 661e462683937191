//! The route table. Dispatch, access, metrics and the OpenAPI document all read it.

use axum::http::Method;
use futures_util::future::BoxFuture;

use super::call::{Call, PathParams};
use super::handlers::{self, Reply};
use crate::model::DEFAULT_SET;
use crate::service::Operation::{self, *};

/// The path acts on the set `default`, and on another set under `/sets/{name}`.
pub const PER_SET: u8 = 1;
/// The route takes a query. Others refuse one, so that `?set=news` cannot quietly act on `default`.
pub const QUERY: u8 = 2;
/// Probes, scrapers or the status page need the route, so its `GET` is served even past the
/// connection cap.
pub const MONITORING: u8 = 4;

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    /// The route's name in logs and metrics. They never show the path, which holds users' text.
    pub label: &'static str,
    /// What the caller's role must allow, or `None` if the route needs no token.
    pub operation: Option<Operation>,
    flags: u8,
    /// The OpenAPI document's `operationId`, and the key to the route's description there.
    pub handler_name: &'static str,
    pub handler: for<'a> fn(Call<'a>) -> BoxFuture<'a, Reply>,
}

macro_rules! routes {
    ($($method:ident $path:literal $handler:ident $label:literal $operation:expr, $flags:expr;)*) => {
        &[$(Route {
            method: Method::$method,
            path: $path,
            label: $label,
            operation: $operation,
            flags: $flags,
            handler_name: stringify!($handler),
            handler: |call| Box::pin(handlers::$handler(call)),
        }),*]
    };
}

/// The columns are method, path, handler, label, operation and flags. Rows are tried in order, so
/// the busiest come first.
pub static ROUTES: &[Route] = routes! {
    POST   "/check-and-add"     check_and_add "check-and-add" Some(Claim),        PER_SET;
    POST   "/check-and-add/merged" check_and_add_merged "check-and-add" Some(Claim), PER_SET;
    POST   "/check"             check         "check"         Some(Check),        PER_SET | QUERY;
    POST   "/add"               add           "add"           Some(Claim),        PER_SET;
    POST   "/ack"               ack           "ack"           Some(UseLease),     PER_SET;
    POST   "/reclaim"           reclaim       "reclaim"       Some(UseLease),     PER_SET;
    POST   "/fail"              fail          "fail"          Some(UseLease),     PER_SET;
    POST   "/leases"            open_lease    "leases"        Some(UseLease),     PER_SET;
    POST   "/leases/{id}/renew" renew_lease   "leases"        Some(UseLease),     PER_SET;
    DELETE "/leases/{id}"       release_lease "leases"        Some(UseLease),     PER_SET | QUERY;
    POST   "/requeue"           requeue       "requeue"       Some(Requeue),      PER_SET;
    GET    "/set-aside"         set_aside     "set-aside"     Some(ListSetAside), PER_SET | QUERY;
    POST   "/lookup"            lookup        "lookup"        Some(Lookup),       PER_SET;
    POST   "/remove"            remove        "remove"        Some(Remove),       PER_SET;
    GET    "/export"            export        "export"        Some(Export),       PER_SET | QUERY;
    GET    "/count"             count         "count"         Some(Count),        PER_SET | QUERY;
    GET    "/hosts"             hosts         "hosts"         Some(Count),        PER_SET | QUERY;
    GET    "/params"            params        "params"        Some(ReadSet),      PER_SET | MONITORING;
    POST   "/rebuild"           rebuild       "rebuild"       Some(Rebuild),      PER_SET;
    GET    "/sets"              list_sets     "sets"          Some(ReadSet),      MONITORING;
    GET    "/sets/{name}"       get_set       "sets"          Some(ReadSet),      MONITORING;
    PUT    "/sets/{name}"       put_set       "sets"          Some(CreateSet),    0;
    DELETE "/sets/{name}"       delete_set    "sets"          Some(DeleteSet),    0;
    GET    "/backup"            backup        "backup"        Some(Backup),       0;
    GET    "/metrics"           metrics       "metrics"       Some(Monitor),      MONITORING | QUERY;
    GET    "/healthz"           healthz       "health"        None,               MONITORING | QUERY;
    GET    "/readyz"            readyz        "health"        None,               MONITORING | QUERY;
    GET    "/openapi.json"      openapi       "page"          None,               MONITORING | QUERY;
    GET    "/"                  status_page   "page"          None,               MONITORING | QUERY;
    GET    "/status.json"       overview      "page"          Some(Monitor),      MONITORING | QUERY;
    GET    "/status.js"         status_page   "page"          None,               MONITORING | QUERY;
    GET    "/status.css"        status_page   "page"          None,               MONITORING | QUERY;
};

/// A row whose path matches a request's. Its method may not.
#[derive(Clone, Copy)]
pub struct Match<'a> {
    /// The route's index in `ROUTES`.
    pub row: usize,
    pub route: &'static Route,
    pub params: PathParams<'a>,
}

/// The row for a request. If the method is wrong, this is the path's first row, which then decides
/// access and labels the request.
pub fn find<'a>(method: &Method, path: &'a str) -> Option<Match<'a>> {
    let exact = matches(path).find(|found| found.route.takes(method));
    exact.or_else(|| matches(path).next())
}

/// Every row with this path, in order.
pub fn matches(path: &str) -> impl Iterator<Item = Match<'_>> {
    let under_a_set = UnderSet::of(path);
    ROUTES.iter().enumerate().filter_map(move |(row, route)| {
        let params = match under_a_set {
            Some(UnderSet { set, rest }) if route.has(PER_SET) => route.params(set, rest)?,
            _ => route.params(DEFAULT_SET, path)?,
        };
        Some(Match { row, route, params })
    })
}

/// A path of the form `/sets/{set}{rest}`, where `rest` starts with a slash.
#[derive(Clone, Copy)]
struct UnderSet<'a> {
    set: &'a str,
    rest: &'a str,
}

impl<'a> UnderSet<'a> {
    fn of(path: &'a str) -> Option<Self> {
        let named = path.strip_prefix("/sets/")?;
        let (set, rest) = named.split_at(named.find('/')?);
        Some(Self { set, rest })
    }
}

/// The one segment that a path has between `before` and `after`. A path's last segment cannot be
/// empty.
fn segment<'a>(path: &'a str, before: &str, after: &str) -> Option<&'a str> {
    let segment = path.strip_prefix(before)?.strip_suffix(after)?;
    if segment.contains('/') || path.ends_with('/') {
        return None;
    }
    Some(segment)
}

impl Route {
    /// The variable parts of `path`, if it matches this route. A route's path has at most one
    /// placeholder: `{name}`, which overrides `set`, or a lease's `{id}`.
    fn params<'a>(&self, set: &'a str, path: &'a str) -> Option<PathParams<'a>> {
        let mut params = PathParams { set, lease: "" };
        match self.path.split_once('{') {
            Some((before, "name}")) => params.set = segment(path, before, "")?,
            Some((before, rest)) => {
                let after = rest.strip_prefix("id}")?;
                params.lease = segment(path, before, after)?;
            }
            None if path == self.path => {}
            None => return None,
        }
        Some(params)
    }

    /// Whether the route needs no token.
    pub fn is_open(&self) -> bool {
        self.operation.is_none()
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn takes(&self, method: &Method) -> bool {
        self.method == method || (self.method == Method::GET && method == Method::HEAD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_s_name_opens_nothing() {
        for path in [
            "/sets/healthz",
            "/sets/a/healthz",
            "/sets/a/",
            "/healthz/x",
            "//",
        ] {
            assert!(
                matches(path).all(|found| found.route.operation.is_some()),
                "{path}"
            );
        }
    }
}
