//! Nodes that stall, die and hand their slots over.

use std::io::{BufRead, BufReader};

use serde_json::json;

use super::helpers::{claim, default_set, impatient, start};
use crate::support::set::{Set, flags, keys, race, sorted};
use crate::support::stores::{Kind, Node, Store, server_on_store};
use crate::support::wait_for;

#[test]
fn no_answer_rests_on_what_a_replica_lacks() {
    race(2, |n| {
        let kind = [Kind::Valkey, Kind::Kvrocks][n];
        let store = Store::builder(kind).replicas(1).start();
        let server = start(impatient(&store));
        let (set, batch) = (Set::at(&[&server], "default"), keys("k", 5));
        store.nodes[1].pause();
        let body = json!({"keys": batch});
        let first = set.post_as("r", "/check-and-add", body.clone());
        assert_eq!(first.status, 503, "{kind:?}");
        assert!(first.header("retry-after").is_some());

        // This server's connection has written nothing that WAIT would cover.
        let other = start(impatient(&store));
        let at_other = Set::at(&[&other], "default");
        let retry = at_other.post_as("r", "/check-and-add", body.clone());
        assert_eq!(retry.status, 503, "{kind:?}");
        for path in ["/check-and-add", "/check", "/lookup"] {
            assert_eq!(at_other.post(path, body.clone()).status, 503, "{path}");
        }
        assert_eq!(other.get("/readyz").status, 503);

        store.nodes[1].resume();
        assert_eq!(claim(&at_other, "r", &batch), [true; 5]);
        assert_eq!(claim(&set, "another", &batch), [false; 5]);
    });
}

#[test]
fn a_killed_store_comes_back_with_every_key() {
    for kind in [Kind::Redis, Kind::Kvrocks] {
        let mut store = Store::lone(kind);
        let server = server_on_store(&store).start();
        let (set, batch) = (Set::at(&[&server], "default"), keys("k", 500));
        assert_eq!(claim(&set, "r", &batch), [true; 500]);
        store.nodes[0].restart();
        assert_eq!(claim(&set, "r", &batch), [true; 500]);
        store.nodes[0].run("SCRIPT FLUSH");
        assert_eq!(claim(&set, "another", &batch), [false; 500]);
    }
}

#[test]
fn a_retry_completes_a_batch_that_a_dead_primary_cut_short() {
    let mut store = Store::builder(Kind::Valkey).cluster(2).replicas(1).start();
    let server = start(impatient(&store).args(["--store-replicas", "1"]));
    let set = Set::at(&[&server], "default");
    let (before, during) = (keys("before", 500), keys("during", 500));
    assert_eq!(claim(&set, "before", &before), [true; 500]);

    store.nodes[1].kill();
    let cut_short = set.post_as("during", "/check-and-add", json!({"keys": during}));
    assert_eq!(cut_short.status, 503);
    store.nodes[3].run("CLUSTER FAILOVER TAKEOVER");
    let promoted = format!("{} 127.0.0.1", store.nodes[3].id());
    wait_for("the other primary to learn of it", || {
        let nodes: String = store.nodes[0].ask(&["CLUSTER", "NODES"]);
        let mut lines = nodes.lines().filter(|line| line.starts_with(&promoted));
        lines.any(|line| line.ends_with("-16383")).then_some(())
    });
    store.nodes[1].restart();

    assert_eq!(claim(&set, "during", &during), [true; 500]);
    assert_eq!(claim(&set, "another", &before), [false; 500]);
}

/// Each primary takes claims that its replica never gets, and later follows that replica. Single
/// writes bring the two to sequence numbers at which it could resume, and so miss the other's claims.
#[test]
fn kvrocks_fails_over_twice_with_refused_claims_before_each() {
    let mut store = Store::builder(Kind::Kvrocks).cluster(1).replicas(1).start();
    let server = start(impatient(&store).args(["--store-partitions", "1"]));
    let set = default_set(&server);
    let mut answered = vec![("first".to_owned(), keys("first", 200))];
    assert_eq!(claim(&set, "first", &answered[0].1), [true; 200]);

    for (version, old, new) in [(2, 0, 1), (3, 1, 0)] {
        let requests = ["before", "after"].map(|time| format!("{time}{version}-"));
        let refuse = |request: &str| {
            let body = json!({"keys": keys(request, 200)});
            assert_eq!(set.post_as(request, "/check-and-add", body).status, 503);
        };
        let line =
            |n: usize, role: &str| format!("{n:040x} 127.0.0.1 {} {role}", store.nodes[n].port);
        let roles = [
            line(new, "master - 0-16383"),
            line(old, &format!("slave {new:040x}")),
        ];
        let reassign = [
            "CLUSTERX",
            "SETNODES",
            &roles.join("\n"),
            &version.to_string(),
        ];

        store.nodes[new].kill();
        refuse(&requests[0]);
        (0..50).for_each(|_| store.nodes[old].run("SET other 1"));
        store.nodes[old].kill();
        store.nodes[new].restart();
        store.nodes[new].ask::<()>(&reassign);
        refuse(&requests[1]);
        (0..100).for_each(|_| store.nodes[new].run("SET other 1"));
        store.nodes[old].restart();
        store.nodes[old].ask::<()>(&reassign);

        for request in requests {
            let batch = keys(&request, 200);
            assert_eq!(claim(&set, &request, &batch), [true; 200], "{request}");
            answered.push((request, batch));
        }
        for (request, batch) in &answered {
            assert_eq!(claim(&set, "another", batch), [false; 200], "{request}");
            assert_eq!(claim(&set, request, batch), [true; 200], "{request}");
        }
    }
    assert_eq!(set.params()["count"], 1000);
}

/// Moves a slot key by key, as `redis-cli --cluster reshard` does.
fn move_slot(slot: u16, from: &Node, to: &Node) {
    if from.kind == Kind::Kvrocks {
        // Its default way loses keys under this load.
        let setting: Vec<String> = from.ask(&["CONFIG", "GET", "migrate-type"]);
        assert_eq!(setting[1], "redis-command");
        from.run(&format!("CLUSTERX MIGRATE {slot} {} SYNC 60", to.id()));
        let version = from.ask::<u64>(&["CLUSTERX", "VERSION"]) + 1;
        let assign = format!("CLUSTERX SETSLOT {slot} NODE {} {version}", to.id());
        return [to, from].iter().for_each(|node| node.run(&assign));
    }
    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", from.id()));
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", to.id()));
    let keys: Vec<String> = from.ask(&["CLUSTER", "GETKEYSINSLOT", &slot.to_string(), "99"]);
    for key in keys {
        from.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 60000", to.port));
        std::thread::sleep(std::time::Duration::from_millis(30));
    }
    let assign = format!("CLUSTER SETSLOT {slot} NODE {}", to.id());
    [to, from].iter().for_each(|node| node.run(&assign));
}

#[test]
fn slots_move_under_load() {
    for kind in [Kind::Redis, Kind::Kvrocks] {
        let store = Store::builder(kind).cluster(2).start();
        let [a, b] = [(); 2].map(|()| {
            server_on_store(&store)
                .args(["--store-partitions", "4"])
                .start()
        });
        let (set, all) = (Set::at(&[&a, &b], "default"), keys("k", 1500));
        let lease = set.lease("1h");
        let won = race(4, |thread| {
            let mut won = Vec::new();
            for (n, batch) in all.chunks(50).enumerate() {
                if thread == 0 && n % 10 == 2 {
                    let (slot, from) = [(2048, 0), (14336, 1), (6144, 0)][n / 10];
                    move_slot(slot, &store.nodes[from], &store.nodes[1 - from]);
                }
                let body = json!({"keys": batch, "lease": lease, "ttl": "1h"});
                let request = format!("{thread}/{n}");
                let new = flags(&set.post_until_answered(&request, "/check-and-add", body)["new"]);
                won.extend(batch.iter().zip(new).filter(|won| won.1).map(|won| won.0));
            }
            won
        });
        assert!(sorted(won.concat()) == sorted(&all), "{kind:?}");
        assert!(set.export() == sorted(&all), "{kind:?}");
        assert_eq!(set.work_counts(), [1500, 0, 0]);
    }
}

/// The keys are long, so that the export outgrows every buffer and waits for its reader.
#[test]
fn an_export_across_a_restart_of_the_store_is_whole_or_fails() {
    for kind in [Kind::Redis, Kind::Kvrocks] {
        let mut store = Store::lone(kind);
        let server = server_on_store(&store).start();
        let (set, all) = (
            Set::at(&[&server], "default"),
            keys(&"x".repeat(4000), 8000),
        );
        all.chunks(2000).for_each(|batch| drop(set.claim(batch)));

        let agent = ureq::Agent::config_builder().proxy(None).build();
        let export = agent.new_agent().get(format!("{}/export", server.url()));
        let mut lines = BufReader::new(export.call().unwrap().into_body().into_reader()).lines();
        let first = lines.next().unwrap();
        store.nodes[0].restart();
        claim(&set, "reconnect", &all[..1]);

        let lines: Result<Vec<_>, _> = [first].into_iter().chain(lines).collect();
        if let Ok(mut lines) = lines {
            let mut expected: Vec<_> = all.iter().map(|key| format!("\"{key}\"")).collect();
            lines.sort();
            expected.sort();
            assert!(lines == expected, "{kind:?}");
        }
    }
}
