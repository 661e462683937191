//! The steps that every request takes: its route, access, its body, its handler, metrics and the
//! log.

use std::time::{Duration, Instant};

use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, Request, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::body::{Body as _, Incoming};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;

use super::access::Access;
use super::app::{App, ServerOptions};
use super::call::Call;
use super::deliver::deliver;
use super::metrics::Metrics;
use super::openapi;
use super::receive::receive;
use super::routes::{MONITORING, Match, QUERY, ROUTES, Route, matches};
use crate::service::{Role, Service};
use crate::wire::problem::{Code, Problem};

/// The label of a request for a path that is in no route.
const UNKNOWN: &str = "unknown";

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// An overloaded or hostile network must not fill the disk with the log. Metrics count them all.
const ERROR_LINES_PER_SECOND: u32 = 50;

pub struct Gate {
    pub app: App,
    /// For each route and then for unknown paths, so that a request looks nothing up.
    latency: Vec<Histogram>,
    /// When the present second began, and how many errors it has had.
    errors: Mutex<(Instant, u32)>,
}

impl Gate {
    /// `commit_seconds` is the histogram that the engine was opened with.
    pub fn new(
        service: Service,
        options: ServerOptions,
        access: Access,
        commit_seconds: Histogram,
    ) -> Self {
        let metrics = Metrics::new(commit_seconds, options.max_connections);
        let labels = ROUTES.iter().map(|route| route.label).chain([UNKNOWN]);
        let openapi = openapi::document(service.limits.max_keys, access.credentials.read().any());
        Self {
            latency: labels.map(|label| metrics.latency(label)).collect(),
            errors: Mutex::new((Instant::now(), 0)),
            app: App {
                service,
                options,
                access,
                metrics,
                openapi: openapi.to_string().into(),
            },
        }
    }

    /// A `surplus` connection is one past the cap, which serves monitoring alone.
    pub async fn handle(&self, request: Request<Incoming>, surplus: bool) -> Response {
        let started = Instant::now();
        let (head, body) = request.into_parts();
        let (path, id) = (head.uri.path(), request_id(&head.headers));
        // Under a wrong method, the path's first row decides access and names the request.
        let found = matches(path).find(|found| found.route.takes(&head.method));
        let found = found.or_else(|| matches(path).next());

        let has_body = !body.is_end_stream();
        let route = found.map(|found| found.route);
        let mut response = match self.read(route, &head, body, surplus).await {
            Ok((role, body)) => self.dispatch(found, role, &head, body).await,
            // The rest of the body is unread, so the connection cannot carry another request.
            Err(problem) if has_body => ([(header::CONNECTION, "close")], problem).into_response(),
            Err(problem) => problem.into_response(),
        };
        self.record(found, &id, &response, started.elapsed());
        response.headers_mut().insert(REQUEST_ID, id);
        response
    }

    /// Checks all that can be checked without the body, and only then reads it.
    async fn read(
        &self,
        route: Option<&Route>,
        head: &Parts,
        body: Incoming,
        surplus: bool,
    ) -> Result<(Role, Bytes), Problem> {
        let open = route.is_some_and(|route| route.operation.is_none());
        let role = self.app.access.authenticate(open, &head.headers)?;
        let is_monitoring = |route: &Route| route.has(MONITORING) && head.method == Method::GET;
        if surplus && !route.is_some_and(is_monitoring) {
            return Err(Code::Overloaded.because(
                "the server has all the connections that it takes: retry in a moment, open fewer, \
                 or raise `max_connections`",
            ));
        }
        let has_query = head.uri.query().is_some_and(|query| !query.is_empty());
        if has_query && route.is_some_and(|route| !route.has(QUERY)) {
            return Err(Code::Malformed.because(
                "this path takes no query: options go in the JSON body, and another set is \
                 under /sets/{name}",
            ));
        }
        // Whoever has no token must not be able to take up memory.
        if open {
            return Ok((role, Bytes::new()));
        }
        Ok((role, receive(&self.app, body).await?))
    }

    async fn dispatch(
        &self,
        found: Option<Match<'_>>,
        role: Role,
        head: &Parts,
        body: Bytes,
    ) -> Response {
        let Some(Match { route, params, .. }) = found else {
            let detail = "there is no such path: /openapi.json lists them";
            return Code::NotFound.because(detail).into_response();
        };
        if !route.takes(&head.method) {
            return wrong_method(head.uri.path());
        }
        // The service refuses too. Asking first puts that refusal before any other fault.
        if let Some(Err(refusal)) = route.operation.map(|operation| role.authorise(operation)) {
            return Problem::from(refusal).into_response();
        }
        let call = Call {
            app: &self.app,
            role,
            head,
            body,
            path: params,
        };
        let mut response = (route.handler)(call).await.into_response();
        deliver(&mut response, &self.app.service.budget);
        response
    }

    fn record(&self, found: Option<Match>, id: &HeaderValue, response: &Response, took: Duration) {
        let (row, label) = found.map_or((ROUTES.len(), UNKNOWN), |at| (at.row, at.route.label));
        let status = response.status().as_u16();
        self.latency[row].observe(took.as_secs_f64());
        if status >= 400 {
            self.app.metrics.errors(label, status).inc();
        }
        macro_rules! log {
            ($level:ident, $($fields:tt)*) => {
                tracing::$level!(
                    request_id = id.to_str().unwrap_or_default(),
                    operation = label,
                    status,
                    micros = took.as_micros() as u64,
                    $($fields)*
                )
            };
        }
        match response.extensions().get::<Problem>() {
            None => log!(debug, "answered"),
            Some(_) if !self.may_log_error() => {}
            Some(problem) if status >= 500 => log!(warn, detail = problem.detail, "failed"),
            // The detail of a client's mistake may quote its request, and so a key.
            Some(problem) => log!(info, code = ?problem.code, "refused"),
        }
    }

    fn may_log_error(&self) -> bool {
        let mut errors = self.errors.lock();
        if errors.0.elapsed() >= Duration::from_secs(1) {
            *errors = (Instant::now(), 0);
        }
        errors.1 += 1;
        errors.1 <= ERROR_LINES_PER_SECOND || tracing::enabled!(tracing::Level::DEBUG)
    }
}

fn wrong_method(path: &str) -> Response {
    let methods = matches(path).map(|found| match found.route.method.as_str() {
        "GET" => "GET,HEAD",
        method => method,
    });
    let allow = [(header::ALLOW, Vec::from_iter(methods).join(","))];
    let detail = "this path takes another method: see the Allow header";
    (allow, Code::MethodNotAllowed.because(detail)).into_response()
}

/// The caller's own id if it is plain enough for a log, else a random one.
fn request_id(headers: &HeaderMap) -> HeaderValue {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    let usable =
        |id: &&HeaderValue| (1..=64).contains(&id.len()) && id.as_bytes().iter().all(plain);
    if let Some(id) = headers.get(REQUEST_ID).filter(usable) {
        return id.clone();
    }
    let bits = fastrand::u64(..);
    let digits: [u8; 16] =
        std::array::from_fn(|i| b"0123456789abcdef"[(bits >> (4 * i)) as usize % 16]);
    HeaderValue::from_bytes(&digits).expect("hexadecimal digits are a valid header")
}
