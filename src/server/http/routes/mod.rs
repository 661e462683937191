//! The handlers, and the router and OpenAPI document that are made from them.

mod keys;
mod leases;
mod lookup;
mod monitoring;
mod openapi;
mod sets;
mod streams;

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::get;
use bytes::Bytes;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};
use utoipa_axum::routes;

use super::App;
use super::problem::{Code, Problem};
pub use keys::{check, check_and_add};
use openapi::RetryHeader;

pub fn router(app: Arc<App>) -> Router {
    let on_a_set = [
        routes!(keys::check_and_add),
        routes!(keys::check),
        routes!(keys::add),
        routes!(keys::remove),
        routes!(lookup::lookup),
        routes!(streams::export),
        routes!(sets::params),
        routes!(sets::rebuild),
        routes!(leases::open_lease),
        routes!(leases::renew_lease),
        routes!(leases::release_lease),
        routes!(leases::ack),
        routes!(leases::reclaim),
        routes!(leases::set_aside),
    ];
    let (router, document) = (on_a_set.into_iter())
        .flat_map(|route| [under_a_name(route.clone()), route])
        .fold(OpenApiRouter::new(), OpenApiRouter::routes)
        .routes(routes!(sets::list_sets))
        .routes(routes!(sets::get_set, sets::put_set, sets::delete_set))
        .routes(routes!(streams::backup))
        .routes(routes!(monitoring::healthz))
        .routes(routes!(monitoring::readyz))
        .routes(routes!(monitoring::metrics))
        .split_for_parts();

    let document = Bytes::from(openapi::complete(document, &app).to_string());
    let document = ([(header::CONTENT_TYPE, "application/json")], document);
    router
        .route("/openapi.json", get(document))
        .merge(crate::server::status::routes())
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        .with_state(app)
}

/// The same route under `/sets/{name}`. Nesting would cut the name off the path that handlers read.
fn under_a_name<S>(route: UtoipaMethodRouter<S>) -> UtoipaMethodRouter<S> {
    let (schemas, mut paths, handlers) = route;
    paths.paths = (paths.paths.into_iter())
        .map(|(path, item)| (format!("/sets/{{name}}{path}"), item))
        .collect();
    (schemas, paths, handlers)
}

async fn not_found() -> Problem {
    Code::NotFound.because("there is no such path: /openapi.json lists them")
}

async fn wrong_method() -> Problem {
    Code::MethodNotAllowed.because("this path takes another method: see the Allow header")
}
