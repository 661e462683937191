//! `--memory` and the limits that follow from it. tests/memory/ runs under real limits.

use serde_json::json;

use super::{assert_problem, metric, urls};
use crate::support::{Server, wait_for};

#[test]
fn settings_that_cannot_fit_are_refused_by_name_and_others_make_room() {
    let within = |memory| Server::builder().env("FIRSTSEEN_MEMORY", memory);
    let flags = [
        "--cache-memory",
        "100MiB",
        "--total-filter-memory",
        "100MiB",
    ];
    let refusal = within("200MiB").args(flags).refused().stderr;
    for name in ["`cache_memory`", "`total_filter_memory`", "`memory`"] {
        assert!(refusal.contains(name), "{refusal}");
    }
    assert!(
        within("8MiB")
            .refused()
            .stderr
            .contains("`memory` is 8.0 MiB")
    );

    let server = within("300MiB").args(flags).start();
    let limit = metric(&server, "firstseen_filters_memory_limit_bytes");
    assert_eq!(limit, f64::from(100 << 20));
    let server = within("256MiB").args(["--capacity", "100M"]).start();
    assert_eq!(server.get("/params").ok()["capacity"], 100_000_000);
}

#[test]
fn a_request_is_refused_for_what_it_expands_to() {
    let server = Server::builder().args(["--memory", "128MiB"]).start();
    let keys = Vec::from_iter((0..20_000).map(|n| n.to_string()));
    let versioned = server.post("/add", json!({"keys": keys, "version": "v".repeat(256)}));
    assert_problem(versioned, 413, "too_large", "`memory`");
    let long_body = server.post("/add", json!({"keys": urls(0..100_000)}));
    assert_problem(long_body, 413, "too_large", "`memory`");
    assert_eq!(
        server.post("/add", json!({"keys": keys})).ok()["added"],
        20_000
    );
}

#[test]
fn commas_in_payloads_and_keys_do_not_count_as_keys() {
    let server = Server::builder().args(["--memory", "128MiB"]).start();
    let keys = Vec::from_iter((0..5000).map(|n| format!("{n}\\\"[,,,,,,,,,,")));
    let claim = json!({"keys": keys, "payloads": vec![[0; 10]; 5000], "queue": true});
    assert_eq!(server.post("/add", claim).ok()["added"], 5000);
}

#[test]
fn one_request_acknowledges_or_fails_all_that_a_reclaim_gives() {
    let server = Server::builder().args(["--memory", "48MiB"]).start();
    let lease = &server.post("/leases", json!({"ttl": "1h"})).ok()["lease"];
    let short = Vec::from_iter((0..5000).map(|n| n.to_string()));
    let escaped = Vec::from_iter((0..60).map(|n| n.to_string() + &"\u{1}".repeat(16_000)));
    for (keys, part) in [(short, 5000), (escaped, 10)] {
        for keys in keys.chunks(part) {
            let claim = json!({"keys": keys, "queue": true, "version": "1"});
            server.post("/add", claim).ok();
        }
        let mut left = keys.len();
        while left > 0 {
            let work = server
                .post("/reclaim", json!({"lease": lease, "limit": 100_000}))
                .ok();
            let count = work["keys"].as_array().unwrap().len();
            assert!(count > 0);
            let mut report = json!({"keys": work["keys"], "versions": work["versions"]});
            let mut failure = report.clone();
            failure["lease"] = lease.clone();
            assert_eq!(server.post("/fail", failure).ok()["failed"], count);
            report["versions"][count - 1] = json!("stale");
            assert_eq!(server.post("/ack", report).ok()["acked"], count - 1);
            let rest = json!({"keys": work["keys"]});
            assert_eq!(server.post("/ack", rest).ok()["acked"], 1);
            left -= count;
        }
    }
}

#[test]
fn a_set_without_a_size_starts_small_and_grows() {
    let mut server = Server::start();
    for number in 0..100 {
        server.put(&format!("/sets/{number}"), json!({})).ok();
    }
    assert_eq!(server.get("/params").ok()["capacity"], 10_000_000);
    assert_eq!(server.get("/sets/0/params").ok()["capacity"], 1000);
    server
        .post("/sets/0/add", json!({"keys": urls(0..5000)}))
        .ok();
    wait_for("one larger filter", || {
        let params = server.get("/sets/0/params").ok();
        (params["layers"] == 1 && params["capacity"] == 10_000).then_some(())
    });
    assert!(server.terminate().success());
    let saved = std::fs::read_dir(server.data_dir().join("filters")).unwrap();
    assert_eq!(saved.count(), 1);
}

#[test]
fn default_is_made_again_when_saved_filters_have_all_the_memory() {
    let flags = ["--total-filter-memory", "12MB", "--max-sets", "1"];
    let mut server = Server::builder().args(flags).start();
    server.delete("/sets/default").ok();
    server.put("/sets/a", json!({"memory": "12MB"})).ok();
    server
        .post("/sets/a/add", json!({"keys": urls(0..5000)}))
        .ok();
    assert!(server.terminate().success());
    server.restart();
    for added in [1, 0] {
        assert_eq!(
            server.post("/add", json!({"key": "a"})).ok()["added"],
            added
        );
    }
}
