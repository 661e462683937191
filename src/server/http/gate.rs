//! The one layer that every request passes: access, its body, the router, then metrics and the log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, Request, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::body::{Body as _, Incoming};
use parking_lot::Mutex;
use tower::ServiceExt;

use super::App;
use super::call::Call;
use super::operation::Operation;
use super::problem::{Answer, Code, Problem};
use super::receive::receive;
use super::routes::{check, check_and_add, router};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// An overloaded or hostile network must not fill the disk with the log. Metrics count them all.
const ERROR_LINES_PER_SECOND: u32 = 50;

pub struct Gate {
    pub app: Arc<App>,
    router: Router,
    /// When the present second began, and how many errors it has had.
    errors: Mutex<(Instant, u32)>,
}

impl Gate {
    pub fn new(app: App) -> Self {
        let app = Arc::new(app);
        Self {
            router: router(app.clone()),
            errors: Mutex::new((Instant::now(), 0)),
            app,
        }
    }

    /// A `surplus` connection is one past the cap, which serves monitoring alone.
    pub async fn handle(&self, request: Request<Incoming>, surplus: bool) -> Response {
        let started = Instant::now();
        let (head, body) = request.into_parts();
        let (operation, id) = (Operation::of(head.uri.path()), request_id(&head.headers));
        let has_body = !body.is_end_stream();
        let mut response = match self.admit(operation, &head, body, surplus).await {
            Ok(body) => self.route(operation, head, body).await,
            // The rest of the body is unread, so the connection cannot carry another request.
            Err(problem) if has_body => ([(header::CONNECTION, "close")], problem).into_response(),
            Err(problem) => problem.into_response(),
        };
        self.record(operation, &id, &response, started.elapsed());
        response.headers_mut().insert(REQUEST_ID, id);
        response
    }

    async fn admit(
        &self,
        operation: Operation,
        head: &Parts,
        body: Incoming,
        surplus: bool,
    ) -> Answer<Bytes> {
        self.app.access.admit(operation, &head.headers)?;
        if surplus && !(operation.is_monitoring() && head.method == Method::GET) {
            return Err(Code::Overloaded.because(
                "the server has all the connections that it takes: retry in a moment, open fewer, \
                 or raise `max_connections`",
            ));
        }
        if head.uri.query().is_some_and(|query| !query.is_empty()) && !operation.takes_query() {
            return Err(Code::Malformed.because(
                "this path takes no query: options go in the JSON body, and another set is \
                 under /sets/{name}",
            ));
        }
        // Whoever has no token must not be able to take up memory.
        if operation.is_open() {
            return Ok(Bytes::new());
        }
        receive(&self.app, body).await
    }

    /// Claims and checks are nearly all the traffic, and skip the router's boxing and copying.
    async fn route(&self, operation: Operation, head: Parts, body: Bytes) -> Response {
        let answer = match (&head.method, operation) {
            (&Method::POST, Operation::CheckAndAdd) => {
                check_and_add(Call::new(&self.app, head, body)).await
            }
            (&Method::POST, Operation::Check) => check(Call::new(&self.app, head, body)).await,
            _ => {
                let request = Request::from_parts(head, Body::from(body));
                let Ok(response) = self.router.clone().oneshot(request).await;
                Ok(response)
            }
        };
        answer.into_response()
    }

    fn record(&self, operation: Operation, id: &HeaderValue, response: &Response, took: Duration) {
        let status = response.status().as_u16();
        self.app.metrics.record(operation, status, took);
        macro_rules! log {
            ($level:ident, $($fields:tt)*) => {
                tracing::$level!(
                    request_id = id.to_str().unwrap_or_default(),
                    operation = operation.name(),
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
