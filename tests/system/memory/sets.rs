use serde_json::json;

use super::container::{Container, post};
use super::{in_parallel, url};
use crate::support::Client;

/// Creates sets until the server refuses, and returns its reason.
fn fill(client: &Client, prefix: &str, settings: serde_json::Value, keys: usize) -> String {
    let refusal = parking_lot::Mutex::new(String::new());
    in_parallel(4, |thread| {
        for number in (thread..20_000).step_by(4) {
            let path = format!("/sets/{prefix}-{number:050}");
            let reply = client.put(&path, settings.clone());
            if reply.status != 201 {
                assert_eq!(reply.status, 409, "{}", reply.text());
                *refusal.lock() = reply.text();
                return;
            }
            let batch = json!({"keys": Vec::from_iter((0..keys).map(url))});
            assert_eq!(
                post(client, &format!("{path}/add"), &batch).ok()["added"],
                keys
            );
        }
    });
    refusal.into_inner()
}

#[test]
fn five_thousand_small_sets_fit_in_256_mib_and_more_are_refused() {
    let container = Container::of(256);
    let mut server = container.server().start();
    let names = Vec::from_iter((0..256).map(|n| format!("{n:016}")));
    let refusal = fill(
        &server,
        "rules",
        json!({"keys": "url", "drop_params": names}),
        0,
    );
    assert!(refusal.contains("`drop_params`"), "{refusal}");
    let refusal = fill(&server, "job", json!({"ttl": "1h"}), 2);
    assert!(refusal.contains("raise `max_sets`"), "{refusal}");

    let count = |client: &Client| client.get("/sets").ok()["sets"].as_array().unwrap().len();
    let (client, sets) = (server.client(), count(&server));
    assert!(sets > 5100, "{sets}");
    in_parallel(4, |_| {
        let reply = client.get("/metrics");
        assert!(reply.status == 200 || reply.text().contains("`memory`"));
    });
    assert!(server.terminate().success());
    server.restart();
    assert_eq!(count(&server), sets);
    let again = json!({"keys": [url(1), url(2)]});
    let answer = post(
        &server,
        &format!("/sets/job-{:050}/check-and-add", 0),
        &again,
    );
    assert_eq!(answer.ok()["new"], json!([false, true]));
}
