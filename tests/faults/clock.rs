//! The wall clock jumping either way, under a running server and between two runs.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::support::shim::Shim;
use crate::support::{Client, Server, firstseen, wait_for};

const YEAR: i64 = 365 * 86_400;
const HOUR: Duration = Duration::from_secs(3600);
const MONTH: Duration = Duration::from_secs(30 * 86_400);

fn claim(client: &Client, body: Value) -> bool {
    client.post("/check-and-add", body).ok()["new"] == true
}

fn is_present(client: &Client, key: &str) -> bool {
    client.post("/check", json!({"key": key})).ok()["present"] == true
}

fn claim_and_outlive(client: &Client, key: &str) {
    assert!(claim(client, json!({"key": key, "ttl": "1s"})));
    wait_for("the key to expire", || {
        (!is_present(client, key)).then_some(())
    });
}

/// A lease that holds one key.
fn working_lease(client: &Client) -> String {
    let lease = client.post("/leases", json!({"ttl": "1h"})).ok()["lease"].take();
    assert!(claim(client, json!({"key": "leased", "lease": lease})));
    lease.as_str().unwrap().to_owned()
}

fn assert_held(client: &Client, lease: &str) {
    client
        .post(&format!("/leases/{lease}/renew"), json!({}))
        .ok();
    assert_eq!(client.get("/params").ok()["reclaimable"], 0);
}

#[test]
fn a_jump_under_a_running_server_changes_nothing() {
    let shim = Shim::create();
    let server = shim.server().start();
    assert!(claim(&server, json!({"key": "for an hour", "ttl": "1h"})));
    let lease = working_lease(&server);
    claim_and_outlive(&server, "expired");
    for jump in [YEAR, -YEAR] {
        shim.shift_clock(jump);
        claim_and_outlive(&server, &format!("after {jump}"));
        assert!(is_present(&server, "for an hour"));
        assert!(!is_present(&server, "expired"));
        assert_held(&server, &lease);
    }
}

/// Whether a key's times lie within an hour of what a claim with this `ttl` gets now.
fn has_true_times(client: &Client, key: &str, ttl: Duration) -> bool {
    let entry = client.post("/lookup", json!({"key": key})).ok()["entries"].take();
    let is_near = |field: &str, expected: SystemTime| {
        let time = humantime::parse_rfc3339(entry[field].as_str().unwrap()).unwrap();
        (expected - HOUR..expected + HOUR).contains(&time)
    };
    is_near("first_seen", SystemTime::now()) && is_near("expires_at", SystemTime::now() + ttl)
}

fn assert_clock_is_blamed(client: &Client) {
    let refusal = client.post("/check-and-add", json!({"key": "refused", "ttl": "7d"}));
    assert_eq!(refusal.status, 503);
    assert!(refusal.text().contains("the clock says"), "{refusal:?}");
}

#[test]
fn a_clock_that_is_behind_revives_no_key_and_gives_none_an_expiry_until_it_is_set() {
    let shim = Shim::create();
    let mut server = shim.server().start();
    claim_and_outlive(&server, "expired");
    assert!(claim(&server, json!({"key": "for a month", "ttl": "30d"})));
    let lease = working_lease(&server);
    shim.shift_clock(-50 * YEAR);
    server.restart();
    assert!(!is_present(&server, "expired"));
    assert!(!claim(&server, json!({"key": "for a month", "ttl": "30d"})));
    assert!(claim(&server, json!({"key": "for ever"})));
    assert_clock_is_blamed(&server);
    assert_eq!(server.get("/readyz").status, 200);

    // It was down for ten days.
    shim.shift_clock(10 * 86_400);
    let body = json!({"key": "for a week", "ttl": "7d"});
    wait_for("the clock to be read again", || {
        (server.post("/check-and-add", body.clone()).status == 200).then_some(())
    });
    assert_held(&server, &lease);
    server.restart();
    assert!(is_present(&server, "for a week") && is_present(&server, "for a month"));
}

/// `correct` is called with the clock right again.
fn start_a_year_ahead(correct: fn(&mut Server)) {
    let shim = Shim::create();
    let mut server = shim.server().start();
    assert!(claim(&server, json!({"key": "for ever"})));
    assert!(claim(&server, json!({"key": "for a month", "ttl": "30d"})));
    let lease = working_lease(&server);
    shim.shift_clock(YEAR);
    server.restart();
    assert!(is_present(&server, "for ever") && !is_present(&server, "for a month"));
    assert_held(&server, &lease);
    assert!(claim(&server, json!({"key": "meanwhile", "ttl": "30d"})));
    let queued = json!({"key": "queued", "queue": true, "payloads": [7]});
    assert!(claim(&server, queued));
    claim_and_outlive(&server, "long enough for a sweep");
    assert!(server.logs().contains("in case the clock is wrong"));

    shim.shift_clock(0);
    correct(&mut server);
    wait_for("true times", || {
        has_true_times(&server, "meanwhile", MONTH).then_some(())
    });
    assert!(has_true_times(&server, "for a month", MONTH));
    let work = server.post("/reclaim", json!({"lease": lease})).ok();
    assert_eq!(
        [&work["keys"], &work["payloads"]],
        [&json!(["queued"]), &json!([7])]
    );
    server.restart();
    assert!(claim(&server, json!({"key": "later", "ttl": "30d"})));
    assert!(has_true_times(&server, "later", MONTH));
}

#[test]
fn one_start_with_the_clock_ahead_loses_no_key_and_leaves_no_offset() {
    start_a_year_ahead(Server::restart);
}

#[test]
fn a_clock_that_was_ahead_at_the_start_may_be_set_under_the_running_server() {
    start_a_year_ahead(|_| {});
}

#[test]
fn a_folder_that_has_always_been_ahead_can_be_given_the_right_time() {
    let shim = Shim::create();
    shim.shift_clock(YEAR);
    let mut server = shim.server().start();
    assert!(claim(&server, json!({"key": "for a month", "ttl": "30d"})));
    claim_and_outlive(&server, "expired");
    shim.shift_clock(0);
    server.restart();
    assert_clock_is_blamed(&server);

    server.kill();
    let mut reset = firstseen();
    reset.args(["repair", "--reset-clock", "--data-dir"]);
    assert!(reset.arg(server.data_dir()).status().unwrap().success());
    server.restart();
    wait_for("true times", || {
        has_true_times(&server, "for a month", MONTH).then_some(())
    });
    assert!(claim(&server, json!({"key": "later", "ttl": "30d"})));
    claim_and_outlive(&server, "briefly");
    wait_for("the count", || {
        (server.get("/params").ok()["count"] == 2).then_some(())
    });
    assert!(is_present(&server, "later"));
}
