//! The route table. Dispatch, access, metrics and the OpenAPI document all read it.

use axum::http::Method;
use futures_util::future::BoxFuture;

use super::call::{Call, PathParams};
use super::handlers::{self, Reply};
use crate::model::DEFAULT_SET;
use crate::service::Operation::{self, *};

/// The path acts on the set `default`, and on another set under `/sets/{name}`.
pub const PER_SET: u8 = 1;
/// It takes a query. Other paths refuse one, so that `?set=news` cannot quietly act on `default`.
pub const QUERY: u8 = 2;
/// Probes, scrapers or the status page need it, so a `GET` is served even past the connection cap.
pub const MONITORING: u8 = 4;

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    /// What logs and metrics call it. They never show the path, which is users' text.
    pub label: &'static str,
    /// `None` if it needs no token.
    pub operation: Option<Operation>,
    flags: u8,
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

/// Rows are tried in order, so the busiest come first.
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

/// A row whose path a request has, whatever its method.
#[derive(Clone, Copy)]
pub struct Match<'a> {
    pub row: usize,
    pub route: &'static Route,
    pub params: PathParams<'a>,
}

pub fn matches(path: &str) -> impl Iterator<Item = Match<'_>> {
    let named = path.strip_prefix("/sets/");
    let under_a_set = named.and_then(|named| Some(named.split_at(named.find('/')?)));
    ROUTES.iter().enumerate().filter_map(move |(row, route)| {
        let (set, path) = under_a_set
            .filter(|_| route.has(PER_SET))
            .unwrap_or((DEFAULT_SET, path));
        let mut params = PathParams { set, lease: "" };
        match route.path.split_once('{') {
            Some((before, "name}")) => params.set = segment(path, before, "")?,
            Some((before, id)) => params.lease = segment(path, before, id.strip_prefix("id}")?)?,
            None if path == route.path => {}
            None => return None,
        }
        Some(Match { row, route, params })
    })
}

/// The one segment that a path has between `before` and `after`. The last one cannot be empty.
fn segment<'a>(path: &'a str, before: &str, after: &str) -> Option<&'a str> {
    let segment = path.strip_prefix(before)?.strip_suffix(after)?;
    (!segment.contains('/') && !path.ends_with('/')).then_some(segment)
}

impl Route {
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn takes(&self, method: &Method) -> bool {
        self.method == method || self.method == Method::GET && method == Method::HEAD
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
