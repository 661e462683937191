//! The limits that follow from a server's memory. They need a server of their own.

use serde_json::json;

use crate::support::Builder;

pub fn sets_and_leases_are_limited(builder: Builder) {
    let flags = ["--memory", "48MiB", "--max-sets", "2"];
    let server = builder.args(flags).start();
    server.put("/sets/a", json!({})).ok();
    let refusal = server.put("/sets/b", json!({}));
    assert_eq!(refusal.status, 409);
    assert!(refusal.text().contains("`max_sets`"));
    server.put("/sets/a", json!({"ttl": "1d"})).ok();
    server.delete("/sets/a").ok();
    server.put("/sets/b", json!({})).ok();

    let client = server.client();
    let open = || client.post("/leases", json!({"ttl": "1h"}));
    // One for each 32 KiB of the memory.
    let leases = Vec::from_iter((0..48 * 32).map(|_| open().ok()));
    let refusal = open();
    assert_eq!(refusal.status, 503);
    assert!(refusal.text().contains("`memory`"));
    let lease = format!("/leases/{}", leases[0]["lease"].as_str().unwrap());
    server.post(&format!("{lease}/renew"), json!({})).ok();
    server.delete(&lease).ok();
    open().ok();
}
