//! Stores that must be refused, and secrets that must not be shown.

use serde_json::json;

use crate::support::set::{Set, keys};
use crate::support::stores::{Kind, Store, replica_of};
use crate::support::{Builder, Server, wait_for};

#[track_caller]
fn assert_refused(builder: Builder, remedy: &str) -> String {
    let refusal = builder.refused();
    assert_eq!(refusal.code, Some(1), "{refusal:?}");
    assert!(refusal.stderr.contains(remedy), "{refusal:?}");
    refusal.stderr
}

fn at(url: &str) -> Builder {
    Server::builder().args(["--store", url, "--log-level", "debug"])
}

#[test]
fn a_store_that_could_forget_is_refused_with_the_setting_to_change() {
    for (kind, setting, value) in [
        (Kind::Redis, "appendonly", "no"),
        (Kind::Redis, "maxmemory-policy", "allkeys-lru"),
        (Kind::Valkey, "maxmemory-policy", "volatile-ttl"),
        (Kind::Valkey, "appendfsync", "everysec"),
        (Kind::Valkey, "no-appendfsync-on-rewrite", "yes"),
        (Kind::Kvrocks, "rocksdb.write_options.sync", "no"),
    ] {
        let store = Store::builder(kind).set(setting, value).start();
        let vouched = replica_of(&store).args(["--store-assume-durable"]);
        assert_refused(vouched, &format!("set `{setting} "));
        assert_eq!(store.keys(), [""; 0]);
    }
}

#[test]
fn every_node_of_a_cluster_is_checked() {
    let store = Store::builder(Kind::Redis).cluster(2).start();
    store.nodes[1].run("CONFIG SET appendfsync no");
    assert_refused(replica_of(&store), &store.nodes[1].port.to_string());

    let lone_url = format!("redis://127.0.0.1:{}", store.nodes[0].port);
    assert_refused(at(&lone_url), "redis+cluster://");
}

#[test]
fn a_store_that_turns_unsafe_is_no_longer_served() {
    let store = Store::lone(Kind::Redis);
    let server = replica_of(&store).start();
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
    assert_refused(replica_of(&store), "--store-assume-durable");
    let server = replica_of(&store).args(["--store-assume-durable"]).start();
    assert_eq!(Set::at(&[&server], "default").claim(["a"]), [true]);

    let evicting = hiding().set("maxmemory-policy", "allkeys-lfu").start();
    let vouched = replica_of(&evicting).args(["--store-assume-durable"]);
    assert_refused(vouched, "maxmemory-policy");
}

#[test]
fn a_url_that_does_not_fit_the_store_is_refused() {
    let store = Store::builder(Kind::Valkey).replicas(1).start();
    let replica = format!("redis://127.0.0.1:{}", store.nodes[1].port);
    assert_refused(at(&replica), "is a replica");
    let cluster = store.url.replace("redis:", "redis+cluster:");
    assert_refused(at(&cluster), "is not a cluster");

    let kvrocks = Store::lone(Kind::Kvrocks);
    assert_refused(at(&format!("{}/1", kvrocks.url)), "namespace");
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let store = Store::lone(Kind::Redis);
    replica_of(&store).start().terminate();
    assert_refused(
        replica_of(&store).args(["--store-partitions", "8"]),
        "fixed at first start",
    );
    store.nodes[0].run("HSET firstseen:{catalog}:meta format 3");
    let changes = || {
        let info: String = store.nodes[0].ask(&["INFO", "persistence"]);
        let line = info.lines().find(|line| line.starts_with("rdb_changes"));
        line.unwrap().to_owned()
    };
    let before = changes();
    let raising = replica_of(&store).args(["--store-replicas", "1"]);
    assert_refused(raising, "format 3");
    assert_eq!(changes(), before);
}

#[test]
fn a_password_is_used_and_never_shown() {
    for kind in [Kind::Valkey, Kind::Kvrocks] {
        let mut store = Store::builder(kind).password("hunter2").start();
        let wrong = store.url.replace("hunter2", "hunter3");
        let mut shown = assert_refused(at(&wrong), "password");
        shown += &assert_refused(at(&store.url.replace(":hunter2@", "")), "password");

        let mut server = at(&store.url).args(["--store-timeout", "4s"]).start();
        let (set, body) = (Set::at(&[&server], "default"), json!({"key": "a"}));
        let answer = set.post_until_answered("r", "/check-and-add", body.clone());
        assert_eq!(answer["new"], true);
        store.nodes[0].kill();
        let failure = set.post("/check-and-add", body);
        assert_eq!(failure.status, 503);
        server.terminate();
        shown += &(failure.text() + &server.logs());
        shown += &assert_refused(at(&store.url), "127.0.0.1");
        assert!(!shown.contains("hunter"), "{shown}");
    }
}

#[test]
fn tls_needs_a_certificate_that_is_trusted() {
    for nodes in [
        Store::builder(Kind::Redis),
        Store::builder(Kind::Valkey).cluster(2),
    ] {
        let store = nodes.tls().password("pw").start();
        assert_refused(replica_of(&store), "certificate");
        let trusting = replica_of(&store).env("SSL_CERT_FILE", store.certificates());
        let server = trusting.start();
        let set = Set::at(&[&server], "default");
        assert_eq!(set.claim(keys("k", 100)), [true; 100]);
    }
}

#[test]
fn a_full_store_refuses_claims_but_lets_keys_be_removed() {
    let store = Store::builder(Kind::Redis).replicas(1).start();
    let server = replica_of(&store).start();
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
    assert_eq!(server.get("/readyz").status, 503);
    assert_eq!(set.check(["a", "c"]), [true, false]);
    assert_eq!(set.remove(["a"]), 1);

    store.nodes[0].run("CONFIG SET maxmemory 0");
    assert_eq!(set.claim_as("r", claim), [true]);
}

#[test]
fn a_node_that_lost_its_data_is_not_taken_for_an_empty_set() {
    let store = Store::builder(Kind::Valkey).cluster(2).start();
    let server = replica_of(&store).start();
    let claim = json!({"keys": keys("k", 100)});
    server.post("/check-and-add", claim.clone()).ok();
    let has_catalog = |n: &usize| store.nodes[*n].keys().iter().any(|k| k.contains("catalog"));
    let mut order = [0, 1];
    order.sort_by_key(has_catalog);
    for node in order {
        store.nodes[node].run("FLUSHALL");
        let refusal = server.post("/check-and-add", claim.clone());
        assert_eq!(refusal.status, 503);
        assert!(refusal.text().contains("has lost"), "{}", refusal.text());
    }
}

#[test]
fn a_cluster_that_lost_its_list_of_sets_is_not_taken_for_a_new_one() {
    for kind in [Kind::Valkey, Kind::Kvrocks] {
        let store = Store::builder(kind).cluster(2).start();
        let server = replica_of(&store).start();
        server.post("/add", json!({"keys": keys("k", 100)})).ok();
        let mut nodes = store.nodes.iter();
        let holder = nodes.find(|node| node.keys().iter().any(|key| key.contains("catalog")));
        holder.unwrap().run("FLUSHALL");
        assert_refused(replica_of(&store), "lost its list of sets");
    }
}

#[test]
fn a_running_replica_does_not_follow_a_store_that_began_again() {
    let store = Store::lone(Kind::Redis);
    let server = replica_of(&store).start();
    server.post("/add", json!({"key": "a"})).ok();
    store.nodes[0].run("FLUSHALL");
    let _newcomer = replica_of(&store).start();
    let refusal = server.post("/add", json!({"key": "a"}));
    assert_eq!(refusal.status, 503);
    assert!(refusal.text().contains("has lost"), "{}", refusal.text());
    assert_eq!(server.get("/sets").status, 503);
}

#[test]
fn a_log_that_is_being_started_is_refused_and_a_routine_rewrite_is_not() {
    for kind in [Kind::Redis, Kind::Valkey] {
        let store = Store::lone(kind);
        let node = &store.nodes[0];
        node.run("SET other 1");
        node.run("CONFIG SET rdb-key-save-delay 600000000");
        node.run("BGREWRITEAOF");
        let server = replica_of(&store).start();
        assert_eq!(Set::at(&[&server], "default").claim(["a"]), [true]);

        node.run("CONFIG SET appendonly no");
        node.run("CONFIG SET appendonly yes");
        let impatient = replica_of(&store).args(["--store-timeout", "2s"]);
        assert_refused(impatient, "append-only file");
        // Ends the sleeping child.
        node.run("CONFIG SET appendonly no");
    }
}

#[test]
fn a_number_of_replicas_that_cannot_be_met_is_not_recorded() {
    let store = Store::lone(Kind::Redis);
    let server = replica_of(&store).start();
    let raising = replica_of(&store).args(["--store-replicas", "2", "--store-timeout", "2s"]);
    assert_refused(raising, "0 of the 2");
    assert_eq!(server.put("/sets/later", json!({})).status, 201);
}

#[test]
fn an_idle_workers_receipts_do_not_pile_up() {
    for kind in [Kind::Redis, Kind::Kvrocks] {
        let store = Store::lone(kind);
        let server = replica_of(&store).start();
        let set = Set::at(&[&server], "default");
        let lease = server.post("/leases", json!({"ttl": "1h"})).ok();
        for poll in 0..1010 {
            (set.post_as(&poll.to_string(), "/reclaim", lease.clone())).ok();
        }
        let mut names = store.keys().into_iter();
        let receipts = names.find(|name| name.ends_with(":receipts")).unwrap();
        let kept = || store.nodes[0].ask::<u32>(&["HLEN", &receipts]);
        assert_eq!(kept(), 1000);
        server.delete(&format!("/leases/{}", lease["lease"].as_str().unwrap()));
        assert_eq!(kept(), 0);
    }
}
