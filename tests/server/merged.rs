//! What a request of merged claims may hold. `tests/contract/claims.rs` has what it does.

use serde_json::{Value, json};

use super::{assert_problem, urls};
use crate::support::Server;

const PATH: &str = "/check-and-add/merged";

fn claim(idempotency_key: &str, body: Value) -> Value {
    json!({"idempotency_key": idempotency_key, "body": body})
}

#[test]
fn a_mistake_in_one_claim_stops_them_all() {
    let server = Server::start();
    let keys = || json!({"keys": ["b"]});
    let after_a_good_one = |bad| {
        let good = claim("good", json!({"keys": ["a"]}));
        server.post(PATH, json!({"claims": [good, bad]}))
    };
    for key in ["", "\"\"", " r", "r\n", "é"] {
        let reply = after_a_good_one(claim(key, keys()));
        assert_problem(reply, 422, "invalid", "`claims[1]`: `idempotency_key`");
    }
    for (bad, words) in [
        (json!(7), "an object with `idempotency_key` and `body`"),
        (json!({"body": keys()}), "missing field `idempotency_key`"),
        (json!({"keys": ["b"]}), "unknown field `keys`"),
        (claim("r", json!(["b"])), "`body` must be an object"),
        (claim("r", json!({"key": "b", "ttl": "soon"})), "`ttl`"),
        (
            claim("r", json!({"key": "b", "queue": true, "lease": "1"})),
            "not both",
        ),
    ] {
        assert_problem(after_a_good_one(bad), 422, "invalid", words);
    }
    let long = after_a_good_one(claim("r", json!({"keys": urls(0..4000)})));
    assert_problem(long, 413, "too_large", "262144 bytes");
    let many = server.post(PATH, json!({"claims": vec![claim("r", keys()); 65]}));
    assert_problem(many, 413, "too_large", "64 claims");
    assert_eq!(server.get("/params").ok()["count"], 0);

    let lapsed = after_a_good_one(claim("r", json!({"key": "b", "lease": "1"})));
    assert_problem(lapsed, 409, "lease_lapsed", "lease");
}

#[test]
fn claims_that_outgrow_the_memory_for_requests_do_not_wait_for_each_other() {
    let server = Server::builder()
        .args(["--max-in-flight-bytes", "1MiB"])
        .start();
    let nth = |n: usize| claim(&n.to_string(), json!({"keys": urls(40 * n..40 * (n + 1))}));
    let reply = server.post(PATH, json!({"claims": Value::from_iter((0..64).map(nth))}));
    assert_eq!(
        reply.ok()["answers"],
        json!(vec![json!({"new": vec![true; 40]}); 64])
    );
}
