//! What several servers on one store do to each other's filters, and what they leave in the store.

use serde_json::json;

use super::helpers::default_set;
use crate::support::set::{Set, keys, race};
use crate::support::stores::{Kind, Store, server_on_store};
use crate::support::{Server, wait_for};

#[test]
fn a_filter_is_not_trusted_once_another_server_has_written() {
    let store = Store::builder(Kind::Redis).cluster(2).start();
    let [a, b] = [(); 2].map(|()| server_on_store(&store).start());
    type Sees = fn(&Set, &str) -> bool;
    let ways: [(&str, Sees); 3] = [
        ("claim", |set, key| !set.claim([key])[0]),
        ("check", |set, key| set.check([key])[0]),
        ("maybe", |set, key| set.maybe([key])[0]),
    ];
    race(ways.len(), |way| {
        let (name, sees) = ways[way];
        let (at_a, at_b) = (Set::at(&[&a], name), Set::at(&[&b], name));
        at_a.create(json!({})).claim(["mine"]);
        assert_eq!(at_a.params()["sole_writer"], true);
        assert_eq!(at_a.maybe(["theirs"]), [false]);
        at_b.claim(["theirs"]);
        assert!(sees(&at_a, "theirs"), "{name}");

        let mut written = keys("more", 10_000).into_iter();
        wait_for("/params to tell of the other writer", || {
            at_b.claim([written.next()]);
            let params = at_a.params();
            (params["sole_writer"] == false && params["filter_complete"] == false).then_some(())
        });
        at_a.wait_for_params(json!({"sole_writer": true, "filter_complete": true}));
        let answers = at_a.maybe(["mine", "theirs", "more0", "nobody's"]);
        assert_eq!(answers, [true, true, true, false]);
    });
}

#[test]
fn a_removal_at_another_server_is_seen() {
    let store = Store::lone(Kind::Valkey);
    let [a, b] = [(); 2].map(|()| server_on_store(&store).start());
    let (at_a, at_b) = (Set::at(&[&a], "s"), Set::at(&[&b], "s"));
    at_a.create(json!({"keys": "integer"})).claim([1, 2]);
    assert_eq!(at_b.remove([1]), 1);
    assert_eq!(at_a.check([1, 2]), [false, true]);
    assert_eq!(at_a.claim([1, 2]), [true, false]);
    assert_eq!(at_b.check([1]), [true]);
}

#[test]
fn a_fresh_server_starts_warm_unless_somebody_wrote() {
    for kind in [Kind::Redis, Kind::Kvrocks] {
        let store = Store::lone(kind);
        // Large enough to be saved in several pieces.
        let sized = || Server::builder().args(["--store", &store.url, "--capacity", "5M"]);
        let (mut first, mut other) = (sized().start(), sized().start());
        let claimed = keys("k", 2000);
        default_set(&first).post_until_answered("r", "/add", json!({"keys": claimed}));
        default_set(&first).wait_for_filter();
        assert!(first.terminate().success());
        let saved = store.keys().into_iter().filter(|k| k.contains(":filter:"));
        assert_eq!(saved.count(), 2);

        let mut warm = sized().start();
        default_set(&warm).wait_for_filter();
        assert_eq!(default_set(&warm).maybe(&claimed), [true; 2000]);
        assert_eq!(default_set(&warm).maybe(["late"]), [false]);
        assert!(warm.terminate().success());
        assert!(warm.logs().contains("loaded the saved filter"));
        assert!(!warm.logs().contains("rebuilt"));

        default_set(&other).claim(["late"]);
        other.kill();
        let cold = sized().start();
        default_set(&cold).wait_for_filter();
        assert_eq!(default_set(&cold).maybe(["late", "k0"]), [true; 2]);
        assert!(!cold.logs().contains("loaded the saved filter"));
    }
}

#[test]
fn a_damaged_saved_filter_is_rebuilt() {
    let store = Store::lone(Kind::Redis);
    let (mut server, claimed) = (server_on_store(&store).start(), keys("k", 2000));
    default_set(&server).claim(&claimed);
    server.terminate();
    let saved = store.keys().into_iter().find(|k| k.contains(":filter:"));
    store.nodes[0].ask::<()>(&["SETRANGE", &saved.unwrap(), "1000", &"\0".repeat(5000)]);
    server.restart();
    default_set(&server).wait_for_filter();
    assert_eq!(default_set(&server).maybe(&claimed), [true; 2000]);
}

#[test]
fn keys_spread_over_the_nodes_whatever_they_spell() {
    let store = Store::builder(Kind::Valkey).cluster(3).start();
    let server = server_on_store(&store).start();
    default_set(&server).claim(keys("{same tag}", 3000));
    for node in &store.nodes {
        let hashes = node.keys().into_iter().filter(|key| key.ends_with(":rows"));
        let rows: usize = hashes.map(|key| node.ask::<usize>(&["HLEN", &key])).sum();
        assert!((800..1200).contains(&rows), "{rows}");
    }
}

#[test]
fn a_deleted_set_and_finished_work_leave_no_key_behind() {
    for kind in [Kind::Redis, Kind::Kvrocks] {
        let store = Store::builder(kind).cluster(2).start();
        let mut server = server_on_store(&store)
            .args(["--store-partitions", "4"])
            .start();
        let untouched = store.keys();

        let set = default_set(&server);
        set.abandon(json!({"keys": keys("k", 50), "ttl": "1h"}));
        let lease = set.lease("1h");
        set.reclaim_as("r", &lease, 20);
        set.release(&lease);
        set.remove_prefix("k");
        set.claim_as("r", json!({"keys": keys("brief", 50), "ttl": "1ms"}));
        wait_for("the sweep", || (store.keys() == untouched).then_some(()));

        let doomed = Set::at(&[&server], "doomed");
        doomed.create(json!({"ttl": "1h"}));
        doomed.abandon(json!({"keys": keys("k", 50)}));
        doomed.reclaim_as("r", &doomed.lease("1h"), 20);
        server.terminate();
        server.restart();
        assert_eq!(doomed.delete("").status, 204);
        wait_for("the clearing", || (store.keys() == untouched).then_some(()));
    }
}

#[test]
fn an_idle_workers_receipts_do_not_pile_up() {
    for kind in [Kind::Redis, Kind::Kvrocks] {
        let store = Store::lone(kind);
        let server = server_on_store(&store).start();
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
