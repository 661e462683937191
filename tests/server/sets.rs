use serde_json::json;

use super::assert_problem;
use crate::support::{Server, wait_for};

#[test]
fn a_set_is_created_changed_listed_and_deleted() {
    let server = Server::start();
    let key = || json!({"key": "HTTP://Shop.example/a?utm_source=x#top"});
    assert_problem(
        server.post("/sets/pages/add", key()),
        404,
        "unknown_set",
        "PUT /sets/pages",
    );

    let change = json!({"keys": "url", "capacity": "1k", "ttl": "7d", "drop_params": ["utm_*"]});
    let settings = json!({
        "name": "pages", "keys": "url", "filter": "bloom", "capacity": 1000, "fpr": 0.01,
        "memory": null, "ttl": "7days", "keep_fragment": false, "sort_query": false,
        "drop_params": ["utm_*"],
    });
    for status in [201, 200] {
        let reply = server.put("/sets/pages", change.clone());
        assert_eq!((reply.status, &reply.json()), (status, &settings));
    }
    assert_eq!(server.get("/sets/pages").ok(), settings);
    let sets = &server.get("/sets").ok()["sets"];
    assert_eq!((&sets[0]["name"], &sets[1]), (&json!("default"), &settings));

    assert_eq!(server.post("/sets/pages/add", key()).ok()["added"], 1);
    assert_eq!(server.post("/check", key()).ok()["present"], false);
    let clash = server.put("/sets/pages", json!({"sort_query": true}));
    assert_problem(clash, 409, "conflict", "sort_query");
    server.put("/sets/pages", json!({"filter": "cuckoo"})).ok();
    assert_eq!(server.post("/sets/pages/rebuild", json!({})).status, 202);
    wait_for("the new filter", || {
        let params = server.get("/sets/pages/params").ok();
        (params["filter"] == "cuckoo" && params["rebuilding"] == false).then_some(())
    });
    let same = json!({"key": "http://shop.example/a"});
    assert_eq!(server.post("/sets/pages/check", same).ok()["present"], true);

    assert_eq!(server.delete("/sets/pages").status, 204);
    assert_problem(server.delete("/sets/pages"), 404, "unknown_set", "pages");
}

#[test]
fn a_body_that_would_be_ignored_is_refused() {
    let server = Server::start();
    server.post("/add", json!({"keys": ["a", "b"]})).ok();
    for (method, path, remedy) in [
        ("DELETE", "/sets/default", "/remove"),
        ("DELETE", "/leases/0123", "all of the lease's"),
        ("POST", "/rebuild", "PUT"),
    ] {
        let reply = server.send(method, path, br#"{"keys": ["a"]}"#);
        assert_problem(reply, 422, "invalid", remedy);
    }
    assert_eq!(server.get("/params").ok()["count"], 2);
}

#[test]
fn a_set_s_settings_can_be_sent_back() {
    let server = Server::start();
    for keys in ["bytes", "url", "integer"] {
        let path = format!("/sets/{keys}");
        let settings = server
            .put(&path, json!({"keys": keys, "ttl": "90d"}))
            .json();
        assert_eq!(settings["ttl"], "90days");
        let mut change = settings.clone();
        change.as_object_mut().unwrap().remove("name");
        assert_eq!(server.put(&path, change).ok(), settings);
    }
}

#[test]
fn default_can_be_deleted_and_recreated() {
    let server = Server::start();
    server.post("/add", json!({"key": "a"})).ok();
    assert_eq!(server.delete("/sets/default").status, 204);
    assert_problem(server.get("/params"), 404, "unknown_set", "default");
    assert_eq!(server.send("PUT", "/sets/default", b"").status, 201);
    assert_eq!(server.post("/add", json!({"key": "a"})).ok()["added"], 1);
}

#[test]
fn senseless_settings_name_their_field() {
    let server = Server::start();
    let cases = [
        ("fpr", json!(0)),
        ("fpr", json!(1)),
        ("fpr", json!(-1)),
        ("capacity", json!(0)),
        ("capacity", json!(1e15)),
        ("memory", json!("lots")),
        ("ttl", json!("0s")),
        ("keys", json!("text")),
        ("filter", json!("bitmap")),
        ("capcity", json!(5)),
    ];
    for (field, value) in cases {
        let reply = server.put("/sets/a", json!({field: value}));
        assert!(
            (400..500).contains(&reply.status),
            "{field}: {}",
            reply.text()
        );
        assert!(reply.text().contains(field), "{field}: {}", reply.text());
    }
    for name in ["a%20b", ".hidden", &"n".repeat(65)] {
        assert_problem(
            server.put(&format!("/sets/{name}"), json!({})),
            422,
            "invalid",
            "name",
        );
    }
    assert_eq!(
        server.get("/sets").ok()["sets"].as_array().unwrap().len(),
        1
    );
}

#[test]
fn params_has_every_promised_field() {
    let params = Server::start().get("/params").ok();
    let fields = "m k capacity target_fpr count estimated_fpr observed_fpr fill_ratio memory_bytes \
        shards layers filter keys filter_complete rebuilding store_reads_saved unfinished \
        reclaimable set_aside";
    for field in fields.split(' ') {
        assert!(params.get(field).is_some(), "{field}");
    }
    assert_eq!(
        (&params["capacity"], &params["k"]),
        (&json!(10_000_000), &json!(7))
    );
}

#[test]
fn a_sets_settings_can_be_sent_back() {
    let server = Server::start();
    for settings in [
        json!({}),
        json!({"keys": "url", "drop_params": ["utm_*"], "ttl": "36h"}),
        json!({"keys": "integer"}),
        json!({"memory": "50kB"}),
        json!({"capacity": 12_345, "memory": "17kB"}),
        json!({"capacity": 12_345, "filter": "cuckoo"}),
        json!({"fpr": 0.003, "memory": "77kB", "filter": "counting"}),
    ] {
        let mut shown = server.put("/sets/x", settings).ok();
        assert_eq!(server.put("/sets/x", shown.clone()).ok(), shown);
        assert_problem(
            server.put("/sets/y", shown.clone()),
            422,
            "invalid",
            "`name`",
        );
        shown["ttl"] = json!("1h");
        assert_eq!(server.put("/sets/x", shown.clone()).ok(), shown);
        server.delete("/sets/x").ok();
        assert_eq!(server.put("/sets/x", shown.clone()).ok(), shown);
        server.delete("/sets/x").ok();
    }
}

#[test]
fn more_hosts_than_fit_in_memory_are_counted_exactly() {
    let server = Server::start();
    for (scheme, step) in [("http", 1), ("https", 20_000)] {
        let urls = (0..70_000)
            .step_by(step)
            .map(|n| format!("{scheme}://h{n}.example/"));
        server
            .post("/add", json!({"keys": Vec::from_iter(urls)}))
            .ok();
    }
    let hosts = [(0, 2), (20_000, 2), (40_000, 2), (60_000, 2), (1, 1)];
    let hosts = hosts.map(|(n, count)| json!({"host": format!("h{n}.example"), "count": count}));
    assert_eq!(server.get("/hosts?limit=5").ok(), json!({"hosts": hosts}));
}
