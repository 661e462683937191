use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::wire::Wire;
use super::{assert_problem, urls};
use crate::support::{Server, wait_for};

fn rejected(answer: &Value) -> Vec<u64> {
    let list = answer["rejected"].as_array().unwrap().iter();
    list.map(|key| key["index"].as_u64().unwrap()).collect()
}

#[test]
fn keys_are_claimed_checked_and_removed_in_order() {
    let server = Server::start();
    let steps = [
        (
            "/check-and-add",
            json!({"keys": ["a", "b", "a"]}),
            json!({"new": [true, true, false]}),
        ),
        (
            "/check-and-add",
            json!({"urls": ["c", "b"]}),
            json!({"new": [true, false]}),
        ),
        ("/check-and-add", json!({"key": "d"}), json!({"new": true})),
        (
            "/check-and-add",
            json!({"url": "d", "ttl": null, "lease": null}),
            json!({"new": false}),
        ),
        ("/check-and-add", json!({"keys": []}), json!({"new": []})),
        (
            "/check",
            json!({"keys": ["a", "x", "a"]}),
            json!({"present": [true, false, true]}),
        ),
        (
            "/check?confirm=true",
            json!({"key": "x"}),
            json!({"present": false}),
        ),
        (
            "/check?confirm=false",
            json!({"key": "a"}),
            json!({"maybe": true}),
        ),
        (
            "/add",
            json!({"keys": ["a", "p/1", "p/2", "p/1"]}),
            json!({"added": 2}),
        ),
        (
            "/remove",
            json!({"keys": ["a", "a", "x"]}),
            json!({"removed": 1}),
        ),
        ("/remove", json!({"prefix": "p/"}), json!({"removed": 2})),
        (
            "/sets/default/add",
            json!({"keys": ["a", "b", "p/1"]}),
            json!({"added": 2}),
        ),
        (
            "/lookup",
            json!({"keys": ["x"]}),
            json!({"entries": [null]}),
        ),
        ("/lookup", json!({"key": "x"}), json!({"entries": null})),
    ];
    for (path, body, answer) in steps {
        assert_eq!(
            server.post(path, body.clone()).ok(),
            answer,
            "{path} {body}"
        );
    }
    wait_for("the filter to say no", || {
        let answer = server
            .post("/check?confirm=false", json!({"key": "x"}))
            .ok();
        (answer == json!({"maybe": false})).then_some(())
    });
    assert_eq!(server.get("/params").ok()["count"], 5);
}

#[test]
fn every_spelling_of_a_json_string_is_one_key() {
    let server = Server::start();
    let body =
        r#" {"k\u0065ys": ["a/é😀", "a\/\u00e9\ud83d\ude00", {"hex": "612fC3a9f09f9880"}]} "#;
    let reply = server.send(
        "POST",
        "/check-and-add",
        format!("\u{feff}{body}").as_bytes(),
    );
    assert_eq!(reply.ok(), json!({"new": [true, false, false]}));
    let escaped = br#"{"key": "a\/\u00e9\ud83d\ude00"}"#;
    assert_eq!(
        server.send("POST", "/check", escaped).ok(),
        json!({"present": true})
    );
}

#[test]
fn a_bad_key_is_rejected_alone() {
    let server = Server::start();
    let (longest, long) = ("x".repeat(16 << 10), "x".repeat((16 << 10) + 1));
    let body = format!(
        r#"{{"keys": ["a", "", "{long}", 7, null, ["b"], "\ud800", 1e999, {{"hex": "f"}}, "{longest}", "a"]}}"#
    );
    let answer = server.send("POST", "/check-and-add", body.as_bytes()).ok();
    let expected = json!([
        true, null, null, null, null, null, null, null, null, true, false
    ]);
    assert_eq!(answer["new"], expected);
    assert_eq!(rejected(&answer), [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(server.get("/params").ok()["count"], 2);
    for path in ["/add", "/check", "/remove", "/lookup", "/ack"] {
        assert_eq!(
            rejected(&server.post(path, json!({"keys": ["z", ""]})).ok()),
            [1]
        );
        assert_problem(
            server.post(path, json!({"key": ""})),
            422,
            "invalid",
            "empty",
        );
    }
    assert_problem(
        server.post("/add", json!({"key": long})),
        422,
        "invalid",
        "too long",
    );
}

#[test]
fn integers_are_never_rounded() {
    let server = Server::start();
    server.put("/sets/ids", json!({"keys": "integer"})).ok();
    let plain = br#"{"keys": [42, "42", 18446744073709551615, 9007199254740993]}"#;
    let answer = server.send("POST", "/sets/ids/check-and-add", plain).ok();
    assert_eq!(answer, json!({"new": [true, false, true, true]}));
    let mixed =
        br#"{"keys": [42, -1, -0, 1.0, 1e3, 18446744073709551616, "x", true, 9007199254740992]}"#;
    let answer = server.send("POST", "/sets/ids/check-and-add", mixed).ok();
    assert_eq!(
        answer["new"],
        json!([false, null, null, null, null, null, null, null, true])
    );
    let export = server.get("/sets/ids/export").text();
    let keys: BTreeSet<u64> = export.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(keys, [42, 1 << 53, (1 << 53) + 1, u64::MAX].into());
}

#[test]
fn a_bad_body_names_its_fault_and_claims_nothing() {
    let server = Server::start();
    let bodies: [(&[u8], u16, &str); 14] = [
        (b"", 400, "not a JSON object"),
        (br#"["a"]"#, 400, "not a JSON object"),
        (br#"{"keys": ["a""#, 400, "not valid JSON"),
        (br#"{"keys": ["a"]} x"#, 400, "trailing"),
        (b"{\"keys\": [\"a\", \"\xff\"]}", 400, "UTF-8"),
        (b"{}", 422, "`keys` or `key`"),
        (br#"{"keys": "a"}"#, 422, "`keys`"),
        (br#"{"key": ["a"]}"#, 422, "not a string"),
        (br#"{"keys": ["a"], "key": "b"}"#, 422, "exactly one"),
        (br#"{"keys": ["a"], "keys": ["b"]}"#, 422, "duplicate"),
        (br#"{"keys": ["a"], "tll": "1d"}"#, 422, "`tll`"),
        (br#"{"keys": ["a"], "ttl": 30}"#, 422, "`ttl`"),
        (br#"{"keys": ["a"], "payloads": [1]}"#, 422, "`lease`"),
        (br#"{"prefix": "a"}"#, 422, "`prefix`"),
    ];
    for (body, status, words) in bodies {
        let code = if status == 400 {
            "malformed"
        } else {
            "invalid"
        };
        assert_problem(
            server.send("POST", "/check-and-add", body),
            status,
            code,
            words,
        );
    }
    let key = || json!({"key": "a"});
    assert_problem(
        server.post("/add?set=news", key()),
        400,
        "malformed",
        "no query",
    );
    assert_problem(
        server.post("/check?confirm=no", key()),
        400,
        "malformed",
        "confirm",
    );
    assert_problem(
        server.post("/check?confrim=false", key()),
        400,
        "malformed",
        "confrim",
    );
    assert_problem(
        server.post("/remove", json!({"prefix": ""})),
        422,
        "invalid",
        "empty",
    );
    assert_problem(server.post("/claim", key()), 404, "not_found", "openapi");
    let wrong = server.get("/sets/default/check-and-add");
    assert_eq!(wrong.header("allow"), Some("POST"));
    assert_problem(wrong, 405, "method_not_allowed", "Allow");
    assert_eq!(server.get("/params").ok()["count"], 0);
}

#[test]
fn only_the_same_header_and_body_is_a_retry_even_after_a_crash() {
    let mut server = Server::start();
    let (ours, body) = (
        server.with_header("idempotency-key", "one"),
        json!({"keys": ["a", "a"]}),
    );
    let first = json!({"new": [true, false]});
    assert_eq!(ours.post("/check-and-add", body.clone()).ok(), first);
    server.restart();
    assert_eq!(ours.post("/check-and-add", body.clone()).ok(), first);

    let theirs = server.with_header("idempotency-key", "two");
    let lease = server.post("/leases", json!({})).ok()["lease"].clone();
    let others = [
        (&theirs, body.clone()),
        (&*server, body.clone()),
        (&ours, json!({"keys": ["a", "b"]})),
        (&ours, json!({"keys": ["a", "a"], "ttl": "1d"})),
        (&ours, json!({"keys": ["a", "a"], "lease": lease})),
    ];
    for (client, body) in others {
        assert_eq!(
            client.post("/check-and-add", body.clone()).ok()["new"][0],
            false,
            "{body}"
        );
    }
    assert_eq!(ours.post("/add", body.clone()).ok(), json!({"added": 0}));
    let empty = server.with_header("idempotency-key", "");
    assert_problem(
        empty.post("/add", body),
        400,
        "malformed",
        "Idempotency-Key",
    );
}

#[test]
fn lookup_gives_times_and_a_ttl_makes_a_key_new_again() {
    let server = Server::start();
    server.post("/add", json!({"key": "day", "ttl": "1d"})).ok();
    server
        .post("/add", json!({"key": "brief", "ttl": "1ms"}))
        .ok();
    server.post("/add", json!({"keys": urls(0..300)})).ok();
    let entry = &server.post("/lookup", json!({"key": "day"})).ok()["entries"];
    let time = |field: &str| humantime::parse_rfc3339(entry[field].as_str().unwrap()).unwrap();
    let life = time("expires_at")
        .duration_since(time("first_seen"))
        .unwrap();
    assert_eq!(life.as_secs(), 86_400);

    let answer = server.post("/lookup", json!({"keys": urls(100..500)})).ok();
    let fields = |entry: &Value| entry.as_object().map(|fields| fields.len());
    let found: Vec<_> = answer["entries"]
        .as_array()
        .unwrap()
        .iter()
        .map(fields)
        .collect();
    assert_eq!(found, [[Some(1); 200], [None; 200]].concat());
    wait_for("the key to expire", || {
        (server.post("/add", json!({"key": "brief"})).ok()["added"] == 1).then_some(())
    });
}

#[test]
fn bodies_of_any_size_and_framing_get_the_same_answers() {
    let server = Server::start();
    let mut wire = Wire::to(&server);
    let mut stored = 0;
    for count in [1, 600, 3000, 20_000] {
        let body = json!({"keys": urls(0..count)}).to_string();
        let new: Vec<_> = (0..count).map(|n| n >= stored).collect();
        assert_eq!(
            wire.post_chunked("/check-and-add", &body).reply().ok(),
            json!({"new": new})
        );
        assert_eq!(
            wire.post("/check", &body).reply().ok(),
            json!({"present": vec![true; count]})
        );
        stored = count;
    }
}

#[test]
fn export_has_each_key_on_one_line() {
    let server = Server::start();
    let keys = json!(["plain", "two\nlines", {"hex": "00ff"}]);
    server.post("/add", json!({"keys": keys})).ok();
    let export = server.get("/export").text();
    let expected = keys.as_array().unwrap().iter().map(Value::to_string);
    assert_eq!(
        export.lines().map(String::from).collect::<BTreeSet<_>>(),
        expected.collect()
    );
    let old = Wire::to(&server)
        .send("GET /export HTTP/1.0\r\n\r\n")
        .reply();
    assert_problem(old, 400, "malformed", "HTTP/1.1");
}
