//! The OpenAPI document: the route table, with a description of each route.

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
use descriptions::describe;
use schemas::{answers, bodies, named};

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
    for route in ROUTES.iter().filter(|route| route.label != "page") {
        let (id, method) = (route.handler_name, route.method.as_str().to_lowercase());
        let mut add = |path: &str, id: &str| {
            document["paths"][path][&method] = operation(route, path, id, needs_tokens);
        };
        add(route.path, id);
        if route.has(PER_SET) {
            add(
                &format!("/sets/{{name}}{}", route.path),
                &format!("{id}_in_set"),
            );
        }
    }
    document
}

fn content(of: &str) -> Value {
    match of {
        "text/plain" => json!({of: {"schema": {"type": "string"}}}),
        _ if of.contains('/') => json!({of: {}}),
        _ => json!({"application/json": {"schema": named(of)}}),
    }
}

fn parameters(handler: &str, path: &str) -> Vec<Value> {
    let name = json!({
        "name": "name", "in": "path", "required": true, "example": "pages",
        "schema": {"type": "string", "pattern": "^[A-Za-z0-9_-][A-Za-z0-9._-]{0,63}$"},
    });
    let id = json!({"name": "id", "in": "path", "required": true, "schema": {"type": "string"}});
    let others = match handler {
        "check_and_add" | "add" | "reclaim" => json!([{
            "name": "Idempotency-Key", "in": "header", "required": false,
            "description": "Random text. The same header with the same body gets the same answer.",
            "schema": {"type": "string", "minLength": 1},
        }]),
        "check" => json!(CheckQuery::into_params(|| None)),
        "count" => json!(CountQuery::into_params(|| None)),
        "export" => json!(ExportQuery::into_params(|| None)),
        "hosts" => json!(HostsQuery::into_params(|| None)),
        "release_lease" => json!(ReleaseQuery::into_params(|| None)),
        "set_aside" => json!(SetAsideQuery::into_params(|| None)),
        _ => json!([]),
    };
    let in_path = [("{name}", name), ("{id}", id)].into_iter();
    let in_path = in_path.filter_map(|(mark, parameter)| path.contains(mark).then_some(parameter));
    in_path
        .chain(others.as_array().into_iter().flatten().cloned())
        .collect()
}

fn operation(route: &Route, path: &str, id: &str, needs_tokens: bool) -> Value {
    let ([tag, summary, description], body, answers) = describe(route.handler_name);
    let mut operation = json!({"operationId": id, "tags": [tag], "summary": summary});
    if !description.is_empty() {
        operation["description"] = description.into();
    }
    let parameters = parameters(route.handler_name, path);
    if !parameters.is_empty() {
        operation["parameters"] = parameters.into();
    }
    if !body.is_empty() {
        let has_defaults = matches!(body, "NewLease" | "SetChange");
        operation["requestBody"] = json!({"content": content(body), "required": !has_defaults});
    }
    for &[status, meaning, schema] in answers {
        operation["responses"][status] = json!({"description": meaning});
        if !schema.is_empty() {
            operation["responses"][status]["content"] = content(schema);
        }
    }
    let open = route.operation.is_none();
    if !open {
        let (token, none) = (json!({"token": []}), json!({}));
        operation["security"] = if needs_tokens {
            json!([token])
        } else {
            json!([token, none])
        };
    }
    #[rustfmt::skip]
    let errors = [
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
    let problem = json!({"application/problem+json": {"schema": named("Problem")}});
    for (status, description) in errors {
        if !open || matches!(status, "403" | "503") {
            operation["responses"][status] =
                json!({"description": description, "content": problem});
        }
    }
    operation
}
