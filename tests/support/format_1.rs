//! What the fixtures named `format-1-work` hold: a key in each state that format 1 had.
//!
//! They were written on 1 January 2026, and their server was then killed. All keys but `done` and
//! `poison` had a `ttl` of one day. Each unfinished key's payload is its name.

use serde_json::json;

use super::Server;
use super::set::{Set, keys_of, sorted};

fn url(name: &str) -> String {
    format!("HTTP://A.example/{name}")
}

pub fn verify(server: &Server) {
    let pages = Set::at(&[server], "pages");
    let counts =
        json!({"count": 6, "unfinished": 4, "reclaimable": 2, "set_aside": 1, "leases": 1});
    pages.wait_for_params(counts);
    assert_eq!(pages.check([url("expired"), url("held")]), [false, true]);
    let first = json!({"keys": [url("done")], "ttl": "90years"});
    assert_eq!(pages.claim_as("first", first), [true]);

    let lease = pages.entry(url("held"))["lease"].take();
    let lease = lease.as_str().unwrap();
    assert_eq!(pages.renew(lease), 200);
    let second = pages.post_as("second", "/reclaim", json!({"lease": lease}));
    assert_eq!(keys_of(&second.ok()), [url("reclaimed")]);
    assert_eq!(pages.entry(url("reclaimed"))["attempts"], 2);

    assert_eq!(pages.get("/set-aside").ok()["reasons"], json!([null]));
    assert_eq!(pages.requeue(json!({"all": true})), 1);
    let work = pages.reclaim_as("third", lease, 9);
    let waiting = ["lapsed", "poison", "released"];
    assert_eq!(keys_of(&work), waiting.map(url));
    assert_eq!(sorted(work["payloads"].as_array().unwrap()), waiting);

    assert_eq!(pages.fail(lease, json!({"key": url("held")})), 1);
    assert_eq!(
        pages.ack(["held", "reclaimed", "lapsed", "poison", "released"].map(url)),
        5
    );
    pages.wait_for_params(json!({"count": 2, "unfinished": 0}));
}
