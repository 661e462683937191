use serde_json::{Value, json};

use super::assert_problem;
use crate::support::{Server, wait_for};

fn open(server: &Server, set: &str) -> String {
    let reply = server.post(&format!("/sets/{set}/leases"), json!({"ttl": "1h"}));
    reply.ok()["lease"].as_str().unwrap().to_owned()
}

#[test]
fn unfinished_keys_pass_to_another_lease_as_first_sent() {
    let server = Server::builder().args(["--max-attempts", "1"]).start();
    server.put("/sets/p", json!({"keys": "url"})).ok();
    let post = |path: &str, body: Value| server.post(&format!("/sets/p/{path}"), body).ok();
    let release = |id: &str| assert_eq!(server.delete(&format!("/sets/p/leases/{id}")).status, 204);
    let (done, left) = ("http://a.example/done", "HTTP://A.example/left#top");
    let state = || post("lookup", json!({"key": left}))["entries"].clone();

    let first = open(&server, "p");
    let payloads = json!([null, "repeat", {"depth": 2}]);
    post(
        "check-and-add",
        json!({"keys": [done, done, left], "lease": first, "payloads": payloads}),
    );
    assert_eq!(
        post("ack", json!({"keys": [done, "unknown"]})),
        json!({"acked": 1})
    );
    let entry = state();
    assert_eq!(
        (&entry["state"], &entry["lease"]),
        (&json!("unfinished"), &json!(first))
    );
    assert_eq!(
        (&entry["attempts"], &entry["payload"]),
        (&json!(1), &json!({"depth": 2}))
    );
    release(&first);
    assert_eq!(state()["state"], "reclaimable");

    let second = open(&server, "p");
    let retrying = server.with_header("idempotency-key", "r");
    for _ in 0..2 {
        let work = retrying
            .post("/sets/p/reclaim", json!({"lease": second}))
            .ok();
        assert_eq!(
            work,
            json!({"keys": [left], "payloads": [{"depth": 2}], "versions": [null]})
        );
    }
    let failure = json!({"key": left, "lease": second, "reason": format!("no {left}")});
    assert_eq!(post("fail", failure), json!({"failed": 1}));
    let work = post(
        "reclaim",
        json!({"lease": open(&server, "p"), "limit": u64::MAX}),
    );
    assert_eq!(work, json!({"keys": [], "payloads": [], "versions": []}));
    assert_eq!(state()["state"], "set_aside");
    let list = server.get("/sets/p/set-aside?limit=5").ok();
    assert_eq!(
        list,
        json!({"keys": [left], "payloads": [{"depth": 2}], "versions": [null], "attempts": [1],
               "reasons": [format!("no {left}")], "cursor": null})
    );
    let log = wait_for("the log's line", || {
        Some(server.logs()).filter(|log| log.contains("set aside"))
    });
    assert!(!log.to_lowercase().contains("a.example"), "{log}");
}

#[test]
fn a_lapsed_lease_cannot_be_renewed_and_claims_nothing() {
    let server = Server::start();
    let lease = server.send("POST", "/leases", b"").ok()["lease"].clone();
    let renew = format!("/leases/{}/renew", lease.as_str().unwrap());
    assert_eq!(
        server.send("POST", &renew, b"").ok(),
        json!({"lease": lease, "ttl": "30s"})
    );
    assert_problem(
        server.post(&renew, json!({"ttl": "1h"})),
        422,
        "invalid",
        "ttl",
    );

    let brief = server.post("/leases", json!({"ttl": "1ms"})).ok()["lease"].clone();
    wait_for("the lease to lapse", || {
        (server.post("/reclaim", json!({"lease": brief})).status == 409).then_some(())
    });
    for id in [brief.as_str().unwrap(), "nonsense"] {
        let renewal = server.post(&format!("/leases/{id}/renew"), json!({}));
        assert_problem(renewal, 404, "lease_lapsed", "POST /leases");
        let claim = server.post("/check-and-add", json!({"key": "a", "lease": id}));
        assert_problem(claim, 409, "lease_lapsed", "POST /leases");
        assert_problem(
            server.post("/reclaim", json!({"lease": id})),
            409,
            "lease_lapsed",
            "",
        );
        assert_eq!(server.delete(&format!("/leases/{id}")).status, 204);
    }
    assert_eq!(server.get("/params").ok()["count"], 0);
}

#[test]
fn a_bad_payload_rejects_only_its_key_and_a_good_one_is_kept_to_the_letter() {
    let server = Server::start();
    server.put("/sets/n", json!({"keys": "integer"})).ok();
    let lease = open(&server, "n");
    let (long, deep) = ("x".repeat(64 << 10), "[".repeat(65) + &"]".repeat(65));
    let exact = format!(r#"[123456789012345678901234567890,"\"{}"]"#, "[".repeat(99));
    let body = format!(
        r#"{{"keys": [7, 8, 7], "lease": "{lease}", "payloads": ["{long}", {deep}, {exact}]}}"#
    );
    let answer = server
        .send("POST", "/sets/n/check-and-add", body.as_bytes())
        .ok();
    assert_eq!(answer["new"], json!([null, null, true]));
    let detail = |at: usize| answer["rejected"][at]["detail"].as_str().unwrap();
    assert!(
        detail(0).contains("too long") && detail(1).contains("nested"),
        "{answer}"
    );
    let short = json!({"keys": [1, 2], "lease": lease, "payloads": [1]});
    assert_problem(
        server.post("/sets/n/add", short),
        422,
        "invalid",
        "one for each key",
    );

    server.delete(&format!("/sets/n/leases/{lease}")).ok();
    let work = server.post("/sets/n/reclaim", json!({"lease": open(&server, "n")}));
    assert_eq!(
        work.text(),
        format!(r#"{{"keys":[7],"payloads":[{exact}],"versions":[null]}}"#)
    );
}

#[test]
fn a_lookup_cannot_multiply_a_payload_without_bound() {
    let server = Server::start();
    let claim =
        json!({"key": "a", "lease": open(&server, "default"), "payloads": ["x".repeat(60_000)]});
    server.post("/add", claim).ok();
    let reply = server.post("/lookup", json!({"keys": vec!["a"; 100_000]}));
    assert_problem(reply, 413, "too_large", "fewer");
}

#[test]
fn a_bad_version_rejects_only_its_key() {
    let server = Server::start();
    let (longest, long) = ("é".repeat(128), "x".repeat(257));
    let body = format!(
        r#"{{"versions": ["{long}", 7, "\ud800", "{longest}"], "keys": ["a", "b", "c", "a"]}}"#
    );
    let answer = server.send("POST", "/check-and-add", body.as_bytes()).ok();
    assert_eq!(answer["new"], json!([null, null, null, true]));
    assert_eq!(answer["changed"], json!([null, null, null, false]));
    assert!(
        answer["rejected"][0]["detail"]
            .to_string()
            .contains("257 bytes")
    );
    let entry = server.post("/lookup", json!({"key": "a"})).ok();
    assert_eq!(entry["entries"]["version"], longest);
}

#[test]
fn senseless_terms_are_refused_by_name() {
    let server = Server::start();
    let (lease, long) = (open(&server, "default"), "x".repeat(257));
    let cases = [
        (
            "/add",
            json!({"key": "a", "queue": true, "lease": lease}),
            "not both",
        ),
        ("/add", json!({"key": "a", "queue": "yes"}), "`queue`"),
        (
            "/add",
            json!({"key": "a", "queue": false, "payloads": [1]}),
            "`payloads`",
        ),
        ("/add", json!({"keys": ["a"], "version": long}), "257 bytes"),
        ("/add", json!({"keys": ["a"], "version": 7}), "`version`"),
        (
            "/add",
            json!({"keys": ["a"], "versions": "1"}),
            "`versions`",
        ),
        (
            "/add",
            json!({"keys": ["a"], "versions": ["1"], "version": "1"}),
            "not both",
        ),
        (
            "/ack",
            json!({"keys": ["a"], "versions": []}),
            "one for each key",
        ),
        (
            "/check",
            json!({"keys": ["a"], "version": "1"}),
            "unknown field",
        ),
        ("/fail", json!({"key": "a"}), "`lease`"),
        (
            "/fail",
            json!({"key": "a", "lease": lease, "reason": long}),
            "`reason`",
        ),
        (
            "/fail",
            json!({"key": "a", "lease": lease, "retry_after": 30}),
            "`retry_after`",
        ),
        (
            "/fail",
            json!({"key": "a", "lease": lease, "retry_after": "30"}),
            "unit",
        ),
        ("/requeue", json!({}), "exactly one"),
        (
            "/requeue",
            json!({"all": true, "reasons": []}),
            "exactly one",
        ),
        ("/requeue", json!({"all": false}), "`all`"),
        ("/requeue", json!({"reasons": "gone"}), "`reasons`"),
        ("/requeue", json!({"reasons": null}), "`reasons`"),
    ];
    for (path, body, cause) in cases {
        assert_problem(server.post(path, body), 422, "invalid", cause);
    }
    assert_problem(
        server.get("/set-aside?cursor=!"),
        400,
        "malformed",
        "cursor",
    );
    assert_eq!(server.get("/params").ok()["count"], 0);
}

#[test]
fn the_cursor_of_long_keys_fits_in_a_url() {
    let server = Server::start();
    let keys = ["a", "b"].map(|last| "x".repeat((16 << 10) - 1) + last);
    let mut body = json!({"keys": keys, "lease": open(&server, "default")});
    server.post("/add", body.clone()).ok();
    body["retry"] = json!(false);
    server.post("/fail", body).ok();
    let first = server.get("/set-aside?limit=1").ok();
    let path = format!("/set-aside?cursor={}", first["cursor"].as_str().unwrap());
    assert!(server.get(&path).ok()["keys"] == json!([keys[1]]));
}
