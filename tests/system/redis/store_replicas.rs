//! How many of the store's own replicas an answer waits for.

use std::process::{Command, Stdio};

use serde_json::json;

use super::helpers::{assert_refused, claim, default_set, impatient, start};
use crate::support::set::{Set, keys, race};
use crate::support::stores::{Kind, Node, Store, server_on_store};
use crate::support::{Server, wait_for};

/// Waits until the metrics show this many of a primary's replicas as required and as in step.
fn wait_for_replicas(server: &Server, primary: &Node, numbers: [u32; 2]) {
    let lines = ["required", "in_step"]
        .into_iter()
        .zip(numbers)
        .map(|(name, number)| {
            let primary = primary.address();
            format!("firstseen_store_replicas_{name}{{primary=\"{primary}\"}} {number}\n")
        });
    let lines = Vec::from_iter(lines);
    wait_for(&lines.concat(), || {
        let metrics = server.get("/metrics").text();
        lines
            .iter()
            .all(|line| metrics.contains(line))
            .then_some(())
    });
}

fn recorded(store: &Store) -> u32 {
    store.nodes[0].ask(&["HGET", "firstseen:{catalog}:meta", "replicas"])
}

#[test]
fn a_replica_that_attaches_later_is_waited_for_and_recorded() {
    race(2, |n| {
        let kind = [Kind::Redis, Kind::Kvrocks][n];
        let (store, mut later) = (Store::lone(kind), Store::lone(kind));
        let server = start(impatient(&store));
        let set = default_set(&server);
        assert_eq!(claim(&set, "r", &keys("early", 1)), [true]);
        wait_for_replicas(&server, &store.nodes[0], [0, 0]);
        later.nodes[0].follow(&store.nodes[0]);
        wait_for_replicas(&server, &store.nodes[0], [1, 1]);
        assert_eq!(recorded(&store), 1);
        assert_eq!(claim(&set, "r", &keys("confirmed", 1)), [true]);

        later.nodes[0].run("SLAVEOF NO ONE");
        later.nodes[0].kill();
        let unconfirmed = json!({"keys": keys("unconfirmed", 1)});
        assert_eq!(set.post("/check-and-add", unconfirmed).status, 503);
        wait_for_replicas(&server, &store.nodes[0], [1, 0]);
        drop((server, store));

        later.nodes[0].restart();
        let on_promoted = start(impatient(&later).args(["--store-replicas", "0"]));
        let all = ["early0", "confirmed0", "unconfirmed0"].map(String::from);
        assert_eq!(
            claim(&default_set(&on_promoted), "another", &all),
            [false, false, true]
        );
    });
}

#[test]
fn one_primarys_replica_counts_before_the_others_have_any() {
    let store = Store::builder(Kind::Valkey).cluster(2).replicas(1).start();
    store.nodes[3].run("CLUSTER RESET");
    store.nodes[1].run(&format!("CLUSTER FORGET {}", store.nodes[3].id()));
    let server = start(impatient(&store));
    wait_for_replicas(&server, &store.nodes[0], [1, 1]);
    wait_for_replicas(&server, &store.nodes[1], [0, 0]);

    let (set, batch) = (default_set(&server), keys("k", 100));
    store.nodes[2].pause();
    assert_eq!(
        set.post_as("r", "/check-and-add", json!({"keys": batch}))
            .status,
        503
    );
    store.nodes[2].resume();
    assert_eq!(claim(&set, "r", &batch), [true; 100]);
}

#[test]
fn a_shards_number_follows_a_failover_and_falls_when_a_node_is_forgotten() {
    let mut store = Store::builder(Kind::Valkey).cluster(2).replicas(1).start();
    let leaving = store.nodes[3].id();
    store.nodes[3].kill();
    for node in &store.nodes[..3] {
        node.wait_for("CLUSTER NODES", &leaving);
        // It may have heard from the others already.
        let _ = node.try_ask::<()>(&["CLUSTER", "FORGET", &leaving]);
    }
    let server = start(impatient(&store));
    let (set, batch) = (default_set(&server), keys("k", 100));
    assert_eq!(claim(&set, "r", &batch), [true; 100]);
    wait_for_replicas(&server, &store.nodes[0], [1, 1]);

    let failed = store.nodes[0].id();
    store.nodes[0].kill();
    store.nodes[2].run("CLUSTER FAILOVER TAKEOVER");
    wait_for_replicas(&server, &store.nodes[2], [1, 0]);
    assert_eq!(set.post("/check", json!({"keys": batch})).status, 503);
    store.nodes[2].run(&format!("CLUSTER FORGET {failed}"));
    assert_eq!(claim(&set, "another", &batch), [false; 100]);
}

#[test]
fn a_tool_that_copies_the_data_is_no_replica() {
    let [store, later] = [(); 2].map(|()| Store::lone(Kind::Valkey));
    let primary = &store.nodes[0];
    // The first never ends, and the second is kept from starting.
    let tools = [&["--replica"][..], &["--rdb", "-"]].map(|words| {
        let mut tool = Command::new("valkey-cli");
        tool.args(["-p", &primary.port.to_string()]).args(words);
        let tool = tool
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        primary.wait_for("INFO replication", "state=online");
        primary.run("CONFIG SET repl-diskless-sync-delay 3600");
        tool
    });
    primary.wait_for("INFO replication", "connected_slaves:2");
    let server = server_on_store(&store).start();
    assert_eq!(recorded(&store), 0);
    assert_eq!(default_set(&server).claim(["a"]), [true]);

    primary.run("CONFIG SET repl-diskless-sync-delay 0");
    later.nodes[0].follow(primary);
    wait_for_replicas(&server, primary, [1, 1]);
    drop(store);
    for mut tool in tools {
        tool.wait().unwrap();
    }
}

#[test]
fn the_operators_number_holds_while_a_process_has_it() {
    let [store, later] = [(); 2].map(|()| Store::lone(Kind::Redis));
    let insisting = server_on_store(&store)
        .args(["--store-replicas", "0"])
        .start();
    let other = server_on_store(&store).start();
    later.nodes[0].follow(&store.nodes[0]);
    for server in [&insisting, &other, &server_on_store(&store).start()] {
        wait_for_replicas(server, &store.nodes[0], [0, 1]);
    }
    let has_warned = || insisting.logs().contains("can lose keys").then_some(());
    wait_for("a warning", has_warned);
    drop(insisting);
    wait_for_replicas(&other, &store.nodes[0], [1, 1]);
}

#[test]
fn a_number_that_was_lowered_for_a_while_comes_back() {
    let store = Store::builder(Kind::Redis).replicas(1).start();
    let [usual, lowering] = ["1", "0"].map(|n| {
        server_on_store(&store)
            .args(["--store-replicas", n])
            .start()
    });
    wait_for_replicas(&usual, &store.nodes[0], [0, 1]);
    drop(lowering);
    wait_for_replicas(&usual, &store.nodes[0], [1, 1]);
}

#[test]
fn the_number_of_replicas_is_lowered_only_by_the_operator() {
    let mut store = Store::builder(Kind::Redis).replicas(1).start();
    server_on_store(&store).start().terminate();
    store.nodes[1].kill();
    let server = start(impatient(&store));
    let refusal = wait_for("a refusal that names the setting", || {
        let reply = server.post("/check-and-add", json!({"key": "a"}));
        assert_eq!(reply.status, 503);
        Some(reply.text()).filter(|text| text.contains("--store-replicas"))
    });
    assert!(refusal.contains("0 of the 1"), "{refusal}");

    start(impatient(&store).args(["--store-replicas", "0"]));
    let set = Set::at(&[&server], "default");
    assert_eq!(claim(&set, "r", &keys("k", 1)), [true]);
}

#[test]
fn a_number_of_replicas_that_cannot_be_met_is_not_recorded() {
    let store = Store::lone(Kind::Redis);
    let raising = server_on_store(&store).args(["--store-replicas", "2", "--store-timeout", "2s"]);
    assert_refused(raising.clone(), "0 of the 2");
    let server = server_on_store(&store).start();
    assert_refused(raising, "0 of the 2");
    assert_eq!(server.put("/sets/later", json!({})).status, 201);
}
