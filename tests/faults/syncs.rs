//! A disk whose syncs hang or fail.

use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::support::script::{History, server_on};
use crate::support::shim::{Shim, SyncFault};
use crate::support::{Client, wait_for};

fn wait_for_readiness(client: &Client, status: u16) {
    let what = format!("/readyz to answer {status}");
    wait_for(&what, || {
        (client.get("/readyz").status == status).then_some(())
    });
}

/// The disk hangs right after a commit, and the next claim comes `quiet` later.
fn stall(quiet: Duration) {
    let shim = Shim::create();
    let server = shim.server().start();
    let claim = |key| {
        let client = server.client();
        thread::spawn(move || client.post("/check-and-add", json!({"key": key})).ok())
    };
    assert_eq!(claim("old").join().unwrap(), json!({"new": true}));

    shim.begin(SyncFault::Stall);
    thread::sleep(quiet);
    let racers = [claim("held"), claim("held")];
    wait_for_readiness(&server, 503);
    assert_eq!(server.get("/healthz").status, 200);
    // Neither "new" nor "duplicate" may rest on a write that could still be lost.
    assert!(!racers.iter().any(|racer| racer.is_finished()));
    let seen = server.post("/check", json!({"keys": ["old", "held"]}));
    assert_eq!(seen.ok(), json!({"present": [true, false]}));

    shim.end(SyncFault::Stall);
    let [first, second] = racers.map(|racer| racer.join().unwrap()["new"] == true);
    assert!(first != second);
    wait_for_readiness(&server, 200);
}

#[test]
fn a_stalled_commit_holds_its_replies_and_shows_in_readyz() {
    stall(Duration::ZERO);
}

#[test]
fn a_stall_that_begins_between_commits_shows_too() {
    stall(Duration::from_secs(1));
}

#[test]
fn a_failed_sync_is_a_503_and_the_retry_gets_its_answer() {
    let (shim, mut history) = (Shim::create(), History::default());
    let mut server = shim.server().start();
    // Failing every step would add only waiting.
    for step in 0.. {
        if history.is_whole() {
            break;
        }
        if step % 4 == 0 {
            shim.begin(SyncFault::Fail);
            let refusal = history.step(&server).unwrap_err();
            assert!(refusal.contains("Input/output error"), "{refusal}");
            wait_for_readiness(&server, 503);
            shim.end(SyncFault::Fail);
            // A load balancer sends nothing until this passes, so it must pass unaided.
            wait_for_readiness(&server, 200);
        }
        wait_for("the retry", || history.step(&server).ok());
    }
    history.verify(&server);
    server.kill();
    let left = shim.after_power_cut();
    history.verify(&server_on(left.path()).start());
}
