//! The steps that every request takes: its route, access, its body, its handler, metrics and the
//! log.

use std::time::Instant;

use axum::http::request::Parts;
use axum::http::{Method, Request, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::body::{Body as _, Incoming};
use prometheus_client::metrics::histogram::Histogram;

use super::access::Access;
use super::app::{App, ServerOptions};
use super::call::Call;
use super::deliver::deliver;
use super::metrics::Metrics;
use super::openapi;
use super::receive::receive;
use super::record::{REQUEST_ID, Recorder, request_id};
use super::routes::{self, MONITORING, Match, QUERY, Route};
use crate::service::{Role, Service};
use crate::wire::problem::{Code, Problem};

pub struct Gate {
    pub app: App,
    recorder: Recorder,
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
        let openapi = openapi::document(service.limits.max_keys, access.credentials.read().any());
        Self {
            recorder: Recorder::new(&metrics),
            app: App {
                service,
                options,
                access,
                metrics,
                openapi: openapi.to_string().into(),
            },
        }
    }

    /// Answers one request. `surplus` says that its connection is past the cap, and so may be used
    /// only for monitoring.
    pub async fn handle(&self, request: Request<Incoming>, surplus: bool) -> Response {
        let started = Instant::now();
        let (head, body) = request.into_parts();
        let id = request_id(&head.headers);
        let found = routes::find(&head.method, head.uri.path());

        let has_body = !body.is_end_stream();
        let route = found.map(|found| found.route);
        let mut response = match self.check_and_receive(route, &head, body, surplus).await {
            Ok((role, body)) => self.dispatch(found, role, &head, body).await,
            // The rest of the body is unread, so the connection cannot carry another request.
            Err(problem) if has_body => ([(header::CONNECTION, "close")], problem).into_response(),
            Err(problem) => problem.into_response(),
        };

        let metrics = &self.app.metrics;
        self.recorder
            .record(metrics, found, &id, &response, started.elapsed());
        response.headers_mut().insert(REQUEST_ID, id);
        response
    }

    /// Checks all that can be checked without the body, and only then reads it.
    async fn check_and_receive(
        &self,
        route: Option<&Route>,
        head: &Parts,
        body: Incoming,
        surplus: bool,
    ) -> Result<(Role, Bytes), Problem> {
        let open = route.is_some_and(Route::is_open);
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

        // An open route's body is never read, so that a caller with no token cannot take up memory.
        if open {
            return Ok((role, Bytes::new()));
        }
        Ok((role, receive(&self.app, body).await?))
    }

    /// Calls the route's handler, if there is one for this path, method and role.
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
        // The service authorises too. Doing it here reports a refusal before any other fault.
        if let Some(operation) = route.operation
            && let Err(refusal) = role.authorise(operation)
        {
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
}

fn wrong_method(path: &str) -> Response {
    let methods = routes::matches(path).map(|found| match found.route.method.as_str() {
        "GET" => "GET,HEAD",
        method => method,
    });
    let allow = [(header::ALLOW, Vec::from_iter(methods).join(","))];
    let detail = "this path takes another method: see the Allow header";
    (allow, Code::MethodNotAllowed.because(detail)).into_response()
}
