//! Stores that must be refused, and stores that are full.

use serde_json::json;

use super::helpers::{assert_refused, assert_unavailable, at, default_set};
use crate::support::set::Set;
use crate::support::stores::{Kind, Store, server_on_store};
use crate::support::{proxy, wait_for};

#[test]
fn a_store_that_could_forget_is_refused_with_the_setting_to_change() {
    for (kind, setting, value) in [
        (Kind::Redis, "appendonly", "no"),
        (Kind::Redis, "maxmemory-policy", "allkeys-lru"),
        (Kind::Valkey, "maxmemory-policy", "allkeys-random"),
        (Kind::Valkey, "appendfsync", "everysec"),
        (Kind::Valkey, "no-appendfsync-on-rewrite", "yes"),
        (Kind::Kvrocks, "rocksdb.write_options.sync", "no"),
    ] {
        let store = Store::builder(kind).set(setting, value).start();
        let vouched = server_on_store(&store).args(["--store-assume-durable"]);
        assert_refused(vouched, &format!("set `{setting} "));
        assert_eq!(store.keys(), [""; 0]);
    }
}

#[test]
fn every_node_of_a_cluster_is_checked() {
    let store = Store::builder(Kind::Redis).cluster(2).start();
    store.nodes[1].run("CONFIG SET appendfsync no");
    assert_refused(server_on_store(&store), &store.nodes[1].port.to_string());

    let lone_url = format!("redis://127.0.0.1:{}", store.nodes[0].port);
    assert_refused(at(&lone_url), "redis+cluster://");
}

#[test]
fn a_store_that_turns_unsafe_is_no_longer_served() {
    let store = Store::lone(Kind::Redis);
    let server = server_on_store(&store).start();
    store.nodes[0].run("CONFIG SET maxmemory-policy allkeys-lru");
    let claim = || server.post("/check-and-add", json!({"key": "a"}));
    let refusal = wait_for("a 503", || Some(claim()).filter(|r| r.status == 503));
    assert!(refusal.text().contains("maxmemory-policy"));

    store.nodes[0].run("CONFIG SET maxmemory-policy noeviction");
    wait_for("a 200", || Some(claim()).filter(|r| r.status == 200));
}

#[test]
fn hidden_settings_need_the_operators_word() {
    let hiding = || Store::builder(Kind::Redis).set("rename-command", "CONFIG \"\"");
    let store = hiding().start();
    assert_refused(server_on_store(&store), "--store-assume-durable");
    let server = server_on_store(&store)
        .args(["--store-assume-durable"])
        .start();
    assert_eq!(Set::at(&[&server], "default").claim(["a"]), [true]);

    for (setting, value) in [("maxmemory-policy", "allkeys-lfu"), ("appendonly", "no")] {
        let contradicting = hiding().set(setting, value).start();
        let vouched = server_on_store(&contradicting).args(["--store-assume-durable"]);
        assert_refused(vouched, &format!("set `{setting} "));
    }
}

#[test]
fn eviction_of_keys_with_a_ttl_is_accepted_and_takes_none_of_ours() {
    for (kind, policy) in [
        (Kind::Redis, "volatile-lru"),
        (Kind::Valkey, "volatile-ttl"),
    ] {
        let store = Store::builder(kind).set("maxmemory-policy", policy).start();
        let server = server_on_store(&store).start();
        let set = default_set(&server);
        set.claim_as(
            "r",
            json!({"keys": ["a"], "ttl": "1h", "lease": set.lease("1h")}),
        );
        let ours = store.keys();
        store.nodes[0].run("SET theirs 1 EX 3600");
        store.nodes[0].run("CONFIG SET maxmemory 1");
        assert_unavailable(set.post("/check-and-add", json!({"key": "b"})), "is full");
        wait_for("the eviction", || (store.keys() == ours).then_some(()));
        assert_eq!(set.check(["a"]), [true]);
    }
}

#[test]
fn a_replicated_kvrocks_needs_replication_ids_at_both_ends() {
    let with_default = Store::builder(Kind::Kvrocks)
        .set("use-rsid-psync", "no")
        .start();
    let with_ids = Store::lone(Kind::Kvrocks);
    let (lacking, having) = (&with_default.nodes[0], &with_ids.nodes[0]);
    let cause = format!("{} lets a replica differ", lacking.port);
    let running = server_on_store(&with_default).start();

    having.follow(lacking);
    let vouched = server_on_store(&with_default).args(["--store-assume-durable"]);
    assert!(assert_refused(vouched, "set `use-rsid-psync yes`").contains(&cause));
    wait_for("the running server to refuse", || {
        let reply = running.post("/check", json!({"key": "a"}));
        (reply.status == 503 && reply.text().contains(&cause)).then_some(())
    });

    having.run("SLAVEOF NO ONE");
    wait_for("the old link to close", || {
        let follow = ["SLAVEOF", "127.0.0.1", &having.port.to_string()];
        lacking.try_ask::<()>(&follow).ok()
    });
    having.wait_for("INFO replication", "connected_slaves:1");
    assert_refused(server_on_store(&with_ids), &cause);
}

#[test]
fn an_old_kvrocks_is_refused() {
    let store = Store::lone(Kind::Kvrocks);
    for version in ["2.13.9", "2.9.10", "1.99.0"] {
        let relabelled = proxy::start(store.nodes[0].address(), move |reply| {
            if let Some(at) = proxy::find(reply, "kvrocks_version:") {
                reply[at + 16..][..6].copy_from_slice(version.as_bytes());
            }
            false
        });
        let vouched = at(&relabelled.replace("http", "redis")).args(["--store-assume-durable"]);
        assert!(assert_refused(vouched, "2.14 or later").contains(version));
    }
    assert_eq!(store.keys(), [""; 0]);
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let store = Store::lone(Kind::Redis);
    server_on_store(&store).start().terminate();
    assert_refused(
        server_on_store(&store).args(["--store-partitions", "8"]),
        "fixed at first start",
    );
    store.nodes[0].run("HSET firstseen:{catalog}:meta format 3");
    let changes = || {
        let info: String = store.nodes[0].ask(&["INFO", "persistence"]);
        let line = info.lines().find(|line| line.starts_with("rdb_changes"));
        line.unwrap().to_owned()
    };
    let before = changes();
    let raising = server_on_store(&store).args(["--store-replicas", "1"]);
    assert_refused(raising, "format 3");
    assert_eq!(changes(), before);
}

#[test]
fn a_full_store_refuses_claims_but_lets_keys_be_removed() {
    let store = Store::builder(Kind::Redis).replicas(1).start();
    let server = server_on_store(&store).start();
    let set = Set::at(&[&server], "default");
    set.claim(["a", "b"]);
    let lease = server.post("/leases", json!({"ttl": "1h"})).ok();
    store.nodes[0].run("CONFIG SET maxmemory 1");
    let renewal = format!("/leases/{}/renew", lease["lease"].as_str().unwrap());
    assert_eq!(server.post(&renewal, json!({})).status, 200);
    let claim = json!({"keys": ["c"]});
    let refusal = set.post_as("r", "/check-and-add", claim.clone());
    assert_eq!(refusal.status, 503);
    assert!(refusal.text().contains("is full"), "{}", refusal.text());
    let change = json!({"key": "b", "version": "2"});
    assert_unavailable(set.post("/check-and-add", change), "is full");
    assert_eq!(server.get("/readyz").status, 503);
    assert_eq!(set.check(["a", "c"]), [true, false]);
    let lowering = server_on_store(&store)
        .args(["--store-replicas", "0"])
        .start();
    assert_eq!(default_set(&lowering).remove(["a"]), 1);

    store.nodes[0].run("CONFIG SET maxmemory 0");
    assert_eq!(set.claim_as("r", claim), [true]);
}

#[test]
fn a_full_kvrocks_refuses_every_request_until_it_has_room() {
    let uncompressed = Store::builder(Kind::Kvrocks).set("rocksdb.compression", "no");
    let store = uncompressed.start();
    let (node, server) = (&store.nodes[0], server_on_store(&store).start());
    let set = default_set(&server);
    set.claim(["a"]);
    let lease = set.lease("1h");
    // The least limit is 1 GiB.
    for n in 0..9 {
        node.run(&format!("SETRANGE filler{n} {} x", 120 << 20));
    }
    node.run("FLUSHMEMTABLE");
    node.run("CONFIG SET max-db-size 1");
    // Kvrocks counts only its tables, and compares them with the limit again after each flush.
    wait_for("Kvrocks to be full", || {
        // Once it is full, this is refused too.
        node.try_ask::<()>(&["FLUSHMEMTABLE"]).err()
    });
    for path in ["/check-and-add", "/check", "/remove"] {
        assert_unavailable(
            set.post(path, json!({"key": "a"})),
            "raise its `max-db-size`",
        );
    }
    assert_eq!(set.renew(&lease), 503);

    node.run("CONFIG SET max-db-size 2");
    assert_eq!(set.claim(["a", "b"]), [false, true]);
}

#[test]
fn a_log_that_is_being_started_is_refused_and_a_routine_rewrite_is_not() {
    for kind in [Kind::Redis, Kind::Valkey] {
        let store = Store::lone(kind);
        let node = &store.nodes[0];
        node.run("SET other 1");
        node.run("CONFIG SET rdb-key-save-delay 600000000");
        node.run("BGREWRITEAOF");
        let server = server_on_store(&store).start();
        assert_eq!(Set::at(&[&server], "default").claim(["a"]), [true]);

        node.run("CONFIG SET appendonly no");
        node.run("CONFIG SET appendonly yes");
        let impatient = server_on_store(&store).args(["--store-timeout", "2s"]);
        assert_refused(impatient, "append-only file");
        // Ends the sleeping child.
        node.run("CONFIG SET appendonly no");
    }
}
