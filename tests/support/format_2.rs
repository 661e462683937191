//! What the fixtures named `format-2-work` hold: a key in each state that format 2 added.

use serde_json::json;

use super::Server;
use super::set::{Set, keys_of};

pub fn write(server: &Server) {
    let pages = Set::at(&[server], "pages");
    pages.create(json!({"ttl": "90years"}));
    let lease = pages.lease("1h");
    let held =
        json!({"keys": ["delayed", "failed", "held"], "lease": lease, "payloads": [1, 2, 3]});
    pages.post("/check-and-add", held).ok();
    pages.fail(
        &lease,
        json!({"key": "delayed", "reason": "busy", "retry_after": "80years"}),
    );
    pages.fail(
        &lease,
        json!({"key": "failed", "reason": "gone", "retry": false}),
    );
    pages.queue(["queued"]);
    for version in ["v1", "v2"] {
        pages.claim_as(version, json!({"keys": ["changed"], "version": version}));
    }
    pages
        .post("/check-and-add", json!({"key": "expired", "ttl": "1s"}))
        .ok();
    pages.wait_until_absent("expired");
}

pub fn verify(server: &Server) {
    let pages = Set::at(&[server], "pages");
    let counts =
        json!({"count": 5, "unfinished": 3, "reclaimable": 1, "set_aside": 1, "leases": 1});
    pages.wait_for_params(counts);
    assert_eq!(pages.check(["expired"]), [false]);
    assert_eq!(
        pages.claim_as("v2", json!({"keys": ["changed"], "version": "v2"})),
        [true]
    );
    assert_eq!(
        pages.fields("delayed", &["reason", "payload"]),
        json!(["busy", 1])
    );
    assert_eq!(
        pages.fields("failed", &["reason", "state"]),
        json!(["gone", "set_aside"])
    );
    let lease = pages.entry("held")["lease"].take();
    let work = pages.reclaim_as("next", lease.as_str().unwrap(), 9);
    assert_eq!(keys_of(&work), ["queued"]);
}
