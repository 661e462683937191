//! What the OpenAPI document needs beside the handlers' own descriptions: the parts that all
//! operations share, and the schemas of the bodies that are read and written without a type.

use serde_json::{Map, Value, json};
use utoipa::openapi::path::{Parameter, ParameterBuilder, ParameterIn};
use utoipa::openapi::{ObjectBuilder, OpenApi, Type};

use super::lookup::EntryView;
use crate::filter::FilterKind;
use crate::model::key::{KeyKind, Rejected};
use crate::server::http::App;
use crate::server::http::operation::Operation;
use crate::server::http::problem::Problem;

#[derive(utoipa::OpenApi)]
#[openapi(components(schemas(Problem, Rejected, EntryView, KeyKind, FilterKind)))]
struct Shared;

/// The `Idempotency-Key` header.
pub struct RetryHeader;

impl utoipa::IntoParams for RetryHeader {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let header = ParameterBuilder::new()
            .name("Idempotency-Key")
            .parameter_in(ParameterIn::Header)
            .description(Some(
                "Random text. The same header with the same body gets the same answer.",
            ))
            .schema(Some(
                ObjectBuilder::new()
                    .schema_type(Type::String)
                    .min_length(Some(1)),
            ));
        vec![header.build()]
    }
}

pub fn complete(routes: OpenApi, app: &App) -> Value {
    let mut document = json!(<Shared as utoipa::OpenApi>::openapi().merge_from(routes));
    let components = &mut document["components"];
    components["securitySchemes"] = json!({"token": {"type": "http", "scheme": "bearer"}});
    for (name, schema) in bodies(app.settings.max_keys.0).into_iter().chain(answers()) {
        components["schemas"][name] = schema;
    }
    for (path, methods) in document["paths"].as_object_mut().into_iter().flatten() {
        for (_, operation) in methods.as_object_mut().into_iter().flatten() {
            add_shared_parts(path, operation, app.access.needs_tokens());
        }
    }
    document
}

fn add_shared_parts(path: &str, operation: &mut Value, needs_tokens: bool) {
    if path.starts_with("/sets/{name}") {
        let name = json!({
            "name": "name", "in": "path", "required": true, "example": "pages",
            "schema": {"type": "string", "pattern": "^[A-Za-z0-9_-][A-Za-z0-9._-]{0,63}$"},
        });
        let others = operation["parameters"].as_array().into_iter().flatten();
        operation["parameters"] = std::iter::once(name).chain(others.cloned()).collect();
    }
    if let (true, Some(id)) = (
        path.starts_with("/sets/{name}/"),
        operation["operationId"].as_str(),
    ) {
        operation["operationId"] = format!("{id}_in_set").into();
    }
    if let Some(body) = operation.get_mut("requestBody") {
        let has_defaults = matches!(Operation::of(path), Operation::Leases | Operation::Sets);
        body["required"] = (!has_defaults).into();
    }
    let open = Operation::of(path).is_open();
    if !open {
        operation["security"] = match needs_tokens {
            true => json!([{"token": []}]),
            false => json!([{"token": []}, {}]),
        };
    }
    let errors = [
        ("400", "The body, a header or the query cannot be read"),
        ("401", "The token is missing or wrong"),
        (
            "403",
            "It needs the admin token, or the Origin or Host is foreign",
        ),
        (
            "404",
            "There is no such set, or the lease to renew has lapsed",
        ),
        ("408", "The body came too slowly"),
        (
            "409",
            "The lease has lapsed, or the change clashes with the set",
        ),
        ("413", "The request is past a limit"),
        ("422", "A field is unknown or makes no sense"),
        (
            "503",
            "Overload, or a store that cannot commit; see Retry-After",
        ),
    ];
    let problem = json!({"application/problem+json": {"schema": named("Problem")}});
    for (status, description) in errors {
        if !open || matches!(status, "403" | "503") {
            operation["responses"][status] =
                json!({"description": description, "content": problem});
        }
    }
}

fn named(schema: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{schema}")})
}

fn bodies(max_keys: u64) -> [(&'static str, Value); 4] {
    let text = json!({"type": "string", "minLength": 1});
    let number = json!({"type": "integer", "minimum": 0, "description": "In an integer set."});
    let hex = json!({
        "type": "object", "required": ["hex"], "additionalProperties": false,
        "properties": {"hex": {"type": "string", "pattern": "^([0-9a-fA-F]{2})+$"}},
        "description": "Bytes that need not be UTF-8.",
    });
    let other = json!({"description": "Any other value is rejected alone, with a `null` answer."});
    let one = json!({"anyOf": [text, number, hex], "examples": ["https://shop.example/a"]});
    let many = json!({
        "type": "array", "maxItems": max_keys, "items": {"anyOf": [text, number, hex, other]},
        "examples": [["https://shop.example/a", "https://shop.example/b"]],
    });
    let keys = [
        ("keys", &many),
        ("key", &one),
        ("urls", &many),
        ("url", &one),
    ];
    let one_of = |subjects: &[(&str, &Value)], options: Value| {
        let variants = subjects.iter().map(|&(field, schema)| {
            let mut properties = options.clone();
            properties[field] = schema.clone();
            json!({
                "title": field, "type": "object", "required": [field], "properties": properties,
                "additionalProperties": false,
            })
        });
        json!({"oneOf": variants.collect::<Value>()})
    };
    let ttl =
        |about: &str| json!({"type": ["string", "null"], "examples": ["7d"], "description": about});
    let terms = json!({
        "ttl": ttl("Overrides the set's."),
        "lease": {"type": ["string", "null"], "description": "New keys stay unfinished until acknowledged."},
        "payloads": {"type": ["array", "null"], "items": {}, "description": "One for each key; needs `lease`."},
    });
    let size = |example: &str| json!({"type": ["number", "string", "null"], "examples": [example]});
    let or_null = |schema: &str| json!({"oneOf": [named(schema), {"type": "null"}]});
    let change = json!({"type": "object", "additionalProperties": false, "properties": {
        "keys": or_null("KeyKind"),
        "filter": or_null("FilterKind"),
        "capacity": size("1M"),
        "fpr": size("1%"),
        "memory": size("50MB"),
        "ttl": ttl("A key is forgotten this long after its claim; `null` takes the expiry away."),
        "keep_fragment": {"type": ["boolean", "null"]},
        "sort_query": {"type": ["boolean", "null"]},
        "drop_params": {"type": ["array", "null"], "items": text, "maxItems": 256},
    }});
    [
        ("Keys", one_of(&keys, json!({}))),
        ("Claim", one_of(&keys, terms)),
        (
            "Removal",
            one_of(&[&keys[..], &[("prefix", &text)]].concat(), json!({})),
        ),
        ("SetChange", change),
    ]
}

fn answers() -> [(&'static str, Value); 6] {
    let answer = |field: &str, schema: &Value| {
        let rejected = json!({"type": "array", "items": named("Rejected")});
        let properties = [
            (field.into(), schema.clone()),
            ("rejected".into(), rejected),
        ];
        json!({"type": "object", "required": [field], "properties": Map::from_iter(properties)})
    };
    let flags = json!({
        "description": "A list for `keys`, with `null` for a rejected one; a scalar for `key`.",
        "oneOf": [{"type": "array", "items": {"type": ["boolean", "null"]}}, {"type": "boolean"}],
    });
    let entry = json!({"oneOf": [named("Entry"), {"type": "null"}]});
    let entries = json!({"oneOf": [{"type": "array", "items": entry}, entry]});
    let count = json!({"type": "integer", "minimum": 0});
    [
        ("New", answer("new", &flags)),
        (
            "Checked",
            json!({"oneOf": [answer("present", &flags), answer("maybe", &flags)]}),
        ),
        ("Entries", answer("entries", &entries)),
        ("Added", answer("added", &count)),
        ("Removed", answer("removed", &count)),
        ("Acked", answer("acked", &count)),
    ]
}
