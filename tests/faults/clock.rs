//! The wall clock jumping either way, under a running server and between two runs.

use serde_json::{Value, json};

use crate::support::shim::Shim;
use crate::support::{Client, wait_for};

const YEAR: i64 = 365 * 86_400;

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

#[test]
fn a_jump_back_between_runs_revives_no_key_and_stops_no_expiry() {
    let shim = Shim::create();
    let mut server = shim.server().start();
    claim_and_outlive(&server, "expired");
    assert!(claim(&server, json!({"key": "for an hour", "ttl": "1h"})));
    shim.shift_clock(-YEAR);
    server.restart();
    assert!(!is_present(&server, "expired"));
    assert!(is_present(&server, "for an hour"));
    claim_and_outlive(&server, "later");

    // What was claimed under the wrong time does not expire when the clock is put right.
    assert!(claim(&server, json!({"key": "meanwhile", "ttl": "1h"})));
    shim.shift_clock(0);
    server.restart();
    assert!(is_present(&server, "meanwhile"));
}

#[test]
fn a_jump_forward_between_runs_counts_as_downtime() {
    let shim = Shim::create();
    let mut server = shim.server().start();
    assert!(claim(&server, json!({"key": "for ever"})));
    assert!(claim(&server, json!({"key": "for an hour", "ttl": "1h"})));
    let lease = working_lease(&server);
    shim.shift_clock(YEAR);
    server.restart();
    assert!(is_present(&server, "for ever"));
    assert!(!is_present(&server, "for an hour"));
    assert_held(&server, &lease);
}
