//! The OpenAPI document: the route table, with a description of each route.

use serde_json::{Value, json};
use utoipa::{IntoParams, OpenApi};

use super::routes::{PER_SET, ROUTES, Route};
use super::schemas::{answers, bodies, named};
use crate::engine::Params;
use crate::model::{KeyState, Rejected};
use crate::wire::bodies::{
    CheckQuery, CountQuery, EntryView, ExportQuery, Health, Hosts, HostsQuery, KeyCount, NewLease,
    Opened, Rebuilding, ReclaimBody, ReleaseQuery, Renewed, SetAsideList, SetAsideQuery, Sets,
    WorkList,
};
use crate::wire::problem::Problem;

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

/// A route's tag, summary and description; the schema of its body; and its answers, each a status,
/// a meaning and a schema or media type. Empty text stands for none.
type Description = (
    [&'static str; 3],
    &'static str,
    &'static [[&'static str; 3]],
);

#[rustfmt::skip]
fn describe(handler: &str) -> Description {
    match handler {
        "check_and_add" => (["keys", "Claim each key",
            "Only the request that owns a key, or its retry, hears `true`. A key that is repeated \
             in one\nbatch is new at its first position only."],
            "Claim", &[["200", "Whether each key is new", "New"]]),
        "check_and_add_merged" => (["keys", "Make several claims in one request",
            "Each is the claim that `/check-and-add` makes of that body and `Idempotency-Key`, and \
             can be\nretried there alone. If one fails, the request fails, and others may have landed."],
            "MergedClaims", &[["200", "Each claim's answer, in order", "MergedAnswers"]]),
        "add" => (["keys", "Claim each key, and count the new ones", ""],
            "Claim", &[["200", "How many keys were new", "Added"]]),
        "check" => (["keys", "Ask whether each key is stored", "Exact, and changes nothing."],
            "Keys", &[["200", "`present`, or `maybe` from the filter alone", "Checked"]]),
        "lookup" => (["keys", "Ask why each key is a duplicate", ""],
            "Keys", &[["200", "What is stored about each key, or `null`", "Entries"]]),
        "remove" => (["keys", "Forget keys", "Removing by `prefix` needs the admin token."],
            "Removal", &[["200", "How many keys were removed", "Removed"]]),
        "count" => (["keys", "Count the live keys under a prefix", "Needs the admin token."],
            "", &[["200", "How many there are", "KeyCount"]]),
        "hosts" => (["keys", "List the hosts with the most keys",
            "Needs the admin token. It reads the whole set, and leaves out keys that are not URLs."],
            "", &[["200", "The hosts, largest first", "Hosts"]]),
        "export" => (["keys", "Stream live keys",
            "Needs the admin token. Each line is one JSON value: a string, a number in an integer \
             set, or\n`{\"hex\": \"...\"}` for a key that is not UTF-8."],
            "", &[["200", "One JSON value per line", "application/x-ndjson"]]),
        "open_lease" => (["leases", "Open a lease", "Each worker holds one, and renews it."],
            "NewLease", &[["200", "The lease's id", "Opened"]]),
        "renew_lease" => (["leases", "Give a lease its whole time again",
            "The answer is 404 once it has lapsed."],
            "", &[["200", "The lease and its time", "Renewed"]]),
        "release_lease" => (["leases", "Give a lease's unfinished keys back now",
            "It costs them no attempt."],
            "", &[["204", "The lease has ended, now or before", ""]]),
        "ack" => (["leases", "Finish keys, whoever holds them", ""],
            "Ack", &[["200", "How many keys were unfinished", "Acked"]]),
        "fail" => (["leases", "Count a failed attempt at keys that a lease holds",
            "They become reclaimable after `retry_after`, or are set aside at `max_attempts`."],
            "Failure", &[["200", "How many of the keys the lease held", "Failed"]]),
        "reclaim" => (["leases", "Take reclaimable keys",
            "Each key goes to exactly one caller."],
            "Reclaim", &[["200", "The keys that this lease now holds", "WorkList"]]),
        "requeue" => (["leases", "Make set-aside keys reclaimable again",
            "They keep their payloads, and start with no attempts."],
            "Requeue", &[["200", "How many keys were set aside", "Requeued"]]),
        "set_aside" => (["leases", "List the keys that are set aside", "Needs the admin token."],
            "", &[["200", "One page of the list", "SetAsideList"]]),
        "params" => (["sets", "Read the filter's parameters and the set's counts", ""],
            "", &[["200", "The parameters", "Params"]]),
        "rebuild" => (["sets", "Rebuild the filter in the background",
            "Needs the admin token. `/params` shows the progress."],
            "", &[["202", "The rebuild has started", "Rebuilding"]]),
        "list_sets" => (["sets", "List the sets", ""], "", &[["200", "Every set, by name", "Sets"]]),
        "get_set" => (["sets", "Read a set's settings", ""], "", &[["200", "The settings", "Set"]]),
        "put_set" => (["sets", "Create or change a set",
            "An omitted field keeps its value. Changing a set needs the admin token; a new filter \
             is built\nonline, and a change to which keys are equal is a 409."],
            "SetChange", &[["200", "The set was there, and has these settings now", "Set"],
                           ["201", "The set was created", "Set"]]),
        "delete_set" => (["sets", "Delete a set with all its keys", "Needs the admin token."],
            "", &[["204", "The set is gone", ""]]),
        "backup" => (["operations", "Stream a backup of every set",
            "Needs the admin token. `firstseen restore` reads it."],
            "", &[["200", "The backup", "application/octet-stream"]]),
        "metrics" => (["operations", "Read the Prometheus metrics", ""],
            "", &[["200", "The metrics", "text/plain"]]),
        "healthz" => (["operations", "Ask whether the process is alive", ""],
            "", &[["200", "It is", "Health"]]),
        "readyz" => (["operations", "Ask whether claims can be served",
            "The answer is 503, with the cause, while the store cannot commit."],
            "", &[["200", "They can", "Health"]]),
        _ => unreachable!("the route {handler} has no description"),
    }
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
