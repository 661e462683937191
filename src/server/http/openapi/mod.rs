//! Builds the OpenAPI document from the route table.
//!
//! `descriptions` has the text for each route. A schema is derived from its type in `wire` where
//! there is one, and is otherwise written out in `schemas`.

mod descriptions;
mod schemas;

use serde_json::{Value, json};
use utoipa::{IntoParams, OpenApi};

use super::routes::{PER_SET, ROUTES, Route};
use crate::engine::Params;
use crate::model::{KeyState, Rejected};
use crate::wire::bodies::{
    CheckQuery, CountQuery, EntryView, ExportQuery, Health, Hosts, HostsQuery, KeyCount, NewLease,
    Opened, Rebuilding, ReclaimBody, ReleaseQuery, Renewed, SetAsideList, SetAsideQuery, Sets,
    WorkList,
};
use crate::wire::problem::Problem;
use descriptions::{Success, describe};
use schemas::{answers, bodies, named};

/// Each error's status and meaning. A route that needs no token has only 403 and 503.
#[rustfmt::skip]
const ERRORS: [(&str, &str); 9] = [
    ("400", "The body, a header or the query cannot be read"),
    ("401", "The token is missing or wrong"),
    ("403", "It needs the admin token, or the Origin or Host is foreign"),
    ("404", "There is no such set, or the lease to renew has lapsed"),
    ("408", "The body came too slowly"),
    ("409", "The lease has lapsed, or the change clashes with the set"),
    ("413", "The request is past a limit"),
    ("422", "A field is unknown or makes no sense"),
    ("503", "Overload, or a store that cannot commit; see Retry-After"),
];

#[derive(OpenApi)]
#[rustfmt::skip]
#[openapi(components(schemas(
    EntryView, Health, Hosts, KeyCount, KeyState, NewLease, Opened, Params, Problem, Rebuilding,
    ReclaimBody, Rejected, Renewed, SetAsideList, Sets, WorkList
)))]
struct Derived;

pub fn document(max_keys: usize, needs_tokens: bool) -> Value {
    let mut document = json!(Derived::openapi());
    let components = &mut document["components"];
    components["securitySchemes"] = json!({"token": {"type": "http", "scheme": "bearer"}});
    for (name, schema) in bodies(max_keys).into_iter().chain(answers()) {
        components["schemas"][name] = schema;
    }

    for route in ROUTES {
        // The status page and this document are not part of the API.
        if route.label == "page" {
            continue;
        }
        let id = route.handler_name;
        let method = route.method.as_str().to_lowercase();
        document["paths"][route.path][&method] = operation(route, route.path, id, needs_tokens);
        if route.has(PER_SET) {
            let path = format!("/sets/{{name}}{}", route.path);
            let id = format!("{id}_in_set");
            document["paths"][&path][&method] = operation(route, &path, &id, needs_tokens);
        }
    }
    document
}

/// `of` is a media type, or the name of a JSON schema.
fn content(of: &str) -> Value {
    match of {
        "text/plain" => json!({of: {"schema": {"type": "string"}}}),
        _ if of.contains('/') => json!({of: {}}),
        _ => json!({"application/json": {"schema": named(of)}}),
    }
}

fn parameters(handler: &str, path: &str) -> Vec<Value> {
    let mut parameters = Vec::new();
    if path.contains("{name}") {
        parameters.push(json!({
            "name": "name", "in": "path", "required": true, "example": "pages",
            "schema": {"type": "string", "pattern": "^[A-Za-z0-9_-][A-Za-z0-9._-]{0,63}$"},
        }));
    }
    if path.contains("{id}") {
        parameters.push(json!({
            "name": "id", "in": "path", "required": true, "schema": {"type": "string"},
        }));
    }
    if matches!(handler, "check_and_add" | "add" | "reclaim") {
        parameters.push(json!({
            "name": "Idempotency-Key", "in": "header", "required": false,
            "description": "Random text. The same header with the same body gets the same answer.",
            "schema": {"type": "string", "minLength": 1},
        }));
    }

    let query = match handler {
        "check" => CheckQuery::into_params(|| None),
        "count" => CountQuery::into_params(|| None),
        "export" => ExportQuery::into_params(|| None),
        "hosts" => HostsQuery::into_params(|| None),
        "release_lease" => ReleaseQuery::into_params(|| None),
        "set_aside" => SetAsideQuery::into_params(|| None),
        _ => Vec::new(),
    };
    parameters.extend(query.iter().map(|parameter| json!(parameter)));
    parameters
}

/// The document's entry for one method of one path.
fn operation(route: &Route, path: &str, id: &str, needs_tokens: bool) -> Value {
    let about = describe(route.handler_name);
    let mut operation = json!({"operationId": id, "tags": [about.tag], "summary": about.summary});
    if let Some(details) = about.details {
        operation["description"] = details.into();
    }

    let parameters = parameters(route.handler_name, path);
    if !parameters.is_empty() {
        operation["parameters"] = parameters.into();
    }
    if let Some(body) = about.body {
        let has_defaults = matches!(body, "NewLease" | "SetChange");
        operation["requestBody"] = json!({"content": content(body), "required": !has_defaults});
    }
    if !route.is_open() {
        // The empty requirement makes the token optional.
        operation["security"] = if needs_tokens {
            json!([{"token": []}])
        } else {
            json!([{"token": []}, {}])
        };
    }

    operation["responses"] = responses(route, &about.successes);
    operation
}

fn responses(route: &Route, successes: &[Success]) -> Value {
    let mut responses = json!({});
    for success in successes {
        responses[success.status] = json!({"description": success.meaning});
        if let Some(of) = success.content {
            responses[success.status]["content"] = content(of);
        }
    }

    let problem = json!({"application/problem+json": {"schema": named("Problem")}});
    for (status, meaning) in ERRORS {
        if !route.is_open() || matches!(status, "403" | "503") {
            responses[status] = json!({"description": meaning, "content": problem});
        }
    }
    responses
}
