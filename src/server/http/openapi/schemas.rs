//! The OpenAPI schemas of the bodies and answers that have no type of their own.

use serde_json::{Map, Value, json};

use crate::model::{MAX_REASON_BYTES, MAX_VERSION_BYTES};
use crate::wire::bodies::field;
use crate::wire::merged::MAX_CLAIMS;

/// A reference to the schema with this name.
pub fn named(schema: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{schema}")})
}

/// The schemas of requests' bodies, by name.
pub fn bodies(max_keys: usize) -> [(&'static str, Value); 8] {
    let keys = key_fields(max_keys);
    [
        ("Keys", one_subject_of(&keys, json!({}))),
        ("Claim", claim(&keys)),
        ("MergedClaims", merged_claims()),
        ("Ack", one_subject_of(&keys, with_versions(json!({})))),
        ("Failure", failure(&keys)),
        ("Requeue", requeue(&keys, max_keys)),
        ("Removal", removal(&keys)),
        ("SetChange", set_change()),
    ]
}

/// A field that says what a request acts on, and its schema.
type Subject = (&'static str, Value);

fn key_fields(max_keys: usize) -> [Subject; 4] {
    let text = nonempty_text();
    let number = json!({"type": "integer", "minimum": 0, "description": "In an integer set."});
    let hex = json!({
        "type": "object", "required": ["hex"], "additionalProperties": false,
        "properties": {"hex": {"type": "string", "pattern": "^([0-9a-fA-F]{2})+$"}},
        "description": "Bytes that need not be UTF-8.",
    });
    let other = rejected_alone();
    let one = json!({"anyOf": [text, number, hex], "examples": ["https://shop.example/a"]});
    let many = json!({
        "type": "array", "maxItems": max_keys, "items": {"anyOf": [text, number, hex, other]},
        "examples": [["https://shop.example/a", "https://shop.example/b"]],
    });
    [
        ("keys", many.clone()),
        ("key", one.clone()),
        ("urls", many),
        ("url", one),
    ]
}

/// An object with exactly one of the `subjects`, and any of the properties in `options`.
fn one_subject_of(subjects: &[Subject], options: Value) -> Value {
    let mut variants = Vec::new();
    for (field, schema) in subjects {
        let mut properties = options.clone();
        properties[field] = schema.clone();
        variants.push(json!({
            "title": field, "type": "object", "required": [field], "properties": properties,
            "additionalProperties": false,
        }));
    }
    json!({"oneOf": variants})
}

fn claim(keys: &[Subject]) -> Value {
    let options = json!({
        "ttl": ttl("Overrides the set's."),
        "lease": {"type": ["string", "null"], "description": "New keys stay unfinished until acknowledged."},
        "payloads": {"type": ["array", "null"], "items": {}, "description": "One for each key; needs `lease` or `queue`."},
        "queue": {"type": ["boolean", "null"], "description": "In place of `lease`: new keys are reclaimable at once."},
    });
    one_subject_of(keys, with_versions(options))
}

fn merged_claims() -> Value {
    let claim = json!({
        "type": "object", "required": ["idempotency_key", "body"], "additionalProperties": false,
        "properties": {
            "idempotency_key": {"type": "string", "pattern": "^[!-~]([ -~]*[!-~])?$", "description": "Random text, fresh for each claim."},
            "body": named("Claim"),
        },
    });
    json!({
        "type": "object", "required": ["claims"], "additionalProperties": false,
        "properties": {"claims": {"type": "array", "maxItems": MAX_CLAIMS, "items": claim}},
    })
}

fn failure(keys: &[Subject]) -> Value {
    let options = json!({
        "lease": {"type": "string", "description": "The lease that tried the keys."},
        "reason": text_or_null(MAX_REASON_BYTES),
        "retry_after": {"type": ["string", "null"], "examples": ["30s"], "description": "At once if absent."},
        "retry": {"type": ["boolean", "null"], "description": "`false` sets the keys aside now."},
    });
    let mut failure = one_subject_of(keys, with_versions(options));
    failure["required"] = json!(["lease"]);
    failure
}

fn requeue(keys: &[Subject], max_keys: usize) -> Value {
    let reasons =
        json!({"type": "array", "maxItems": max_keys, "items": text_or_null(MAX_REASON_BYTES)});
    let mut subjects = keys.to_vec();
    subjects.push(("reasons", reasons));
    subjects.push(("all", json!({"const": true})));
    one_subject_of(&subjects, json!({}))
}

fn removal(keys: &[Subject]) -> Value {
    let mut subjects = keys.to_vec();
    subjects.push(("prefix", nonempty_text()));
    one_subject_of(&subjects, json!({}))
}

fn set_change() -> Value {
    let size = |example: &str| json!({"type": ["number", "string", "null"], "examples": [example]});
    let or_null = |schema: &str| json!({"oneOf": [named(schema), {"type": "null"}]});
    json!({"type": "object", "additionalProperties": false, "properties": {
        "name": {"type": "string", "readOnly": true, "description": "It may be sent back, unchanged."},
        "keys": or_null("KeyKind"),
        "filter": or_null("FilterKind"),
        "capacity": size("1M"),
        "fpr": size("1%"),
        "memory": size("50MB"),
        "ttl": ttl("A key is forgotten this long after its claim; `null` takes the expiry away."),
        "keep_fragment": {"type": ["boolean", "null"]},
        "sort_query": {"type": ["boolean", "null"]},
        "drop_params": {"type": ["array", "null"], "items": nonempty_text(), "maxItems": 256},
    }})
}

fn with_versions(mut options: Value) -> Value {
    let version = text_or_null(MAX_VERSION_BYTES);
    options["versions"] = json!({
        "type": ["array", "null"], "items": {"anyOf": [version, rejected_alone()]},
        "description": "One for each key, with `null` for none.",
    });
    options["version"] = version;
    options
}

fn nonempty_text() -> Value {
    json!({"type": "string", "minLength": 1})
}

fn text_or_null(max_length: usize) -> Value {
    json!({"type": ["string", "null"], "maxLength": max_length})
}

fn ttl(description: &str) -> Value {
    json!({"type": ["string", "null"], "examples": ["7d"], "description": description})
}

/// Matches any element of a list, since a bad one does not fail the request.
fn rejected_alone() -> Value {
    json!({"description": "Any other value is rejected alone, with a `null` answer."})
}

/// The schemas of the answers to requests with keys, by name.
pub fn answers() -> [(&'static str, Value); 9] {
    let answer = |field: &str, schema: &Value| {
        let rejected = json!({"type": "array", "items": named("Rejected")});
        let properties = [
            (field.into(), schema.clone()),
            (field::REJECTED.into(), rejected),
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

    let mut new = answer(field::NEW, &flags);
    new["properties"][field::CHANGED] = flags.clone();
    let merged = json!({
        "type": "object", "required": [field::ANSWERS],
        "properties": {field::ANSWERS: {"type": "array", "items": named("New")}},
    });
    [
        ("New", new),
        ("MergedAnswers", merged),
        (
            "Checked",
            json!({"oneOf": [answer(field::PRESENT, &flags), answer(field::MAYBE, &flags)]}),
        ),
        ("Entries", answer(field::ENTRIES, &entries)),
        ("Added", answer(field::ADDED, &count)),
        ("Removed", answer(field::REMOVED, &count)),
        ("Acked", answer(field::ACKED, &count)),
        ("Failed", answer(field::FAILED, &count)),
        ("Requeued", answer(field::REQUEUED, &count)),
    ]
}
