//! Stores that have lost some or all of their data. No old key may be new again.

use serde_json::json;
use tempfile::NamedTempFile;

use super::helpers::{assert_refused, assert_unavailable, back_up, default_set};
use crate::support::set::{Set, keys};
use crate::support::stores::{Kind, Store, server_on_store};
use crate::support::{Server, firstseen, wait_for};

const MARK: &str = "firstseen:{catalog}:lost";

fn id_of(store: &Store) -> String {
    store.nodes[0].ask(&["HGET", "firstseen:{catalog}:meta", "id"])
}

#[track_caller]
fn restore(store: &Store, backup: &NamedTempFile, flags: &[&str]) {
    let mut command = firstseen();
    command.args(["restore", "--store", &store.url]).args(flags);
    let output = command.arg(backup.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[track_caller]
fn assert_notices_a_loss(server: &Server) {
    assert_unavailable(
        server.post("/check-and-add", json!({"key": "a"})),
        "has lost",
    );
}

#[test]
fn each_key_of_a_set_is_missed_until_it_is_back() {
    for kind in [Kind::Redis, Kind::Kvrocks] {
        let store = Store::lone(kind);
        let (node, server) = (&store.nodes[0], server_on_store(&store).start());
        let set = default_set(&server);
        set.claim_as("r", json!({"keys": ["a"], "ttl": "1h"}));
        set.queue(keys("k", 5));
        let lease = set.lease("1h");
        set.reclaim_as("r", &lease, 2);

        let names = store
            .keys()
            .into_iter()
            .filter(|key| !key.contains("catalog"));
        let names = Vec::from_iter(names);
        assert_eq!(names.len(), 10, "{names:?}");
        for name in &names {
            node.run(&format!("RENAME {name} elsewhere"));
            for path in ["/check-and-add", "/check", "/lookup", "/ack", "/remove"] {
                assert_unavailable(set.post(path, json!({"key": "a"})), "has lost part");
            }
            assert_unavailable(
                set.post("/reclaim", json!({"lease": lease})),
                "has lost part",
            );
            assert_eq!(set.renew(&lease), 503, "{name}");
            assert_eq!(set.get("/params").status, 503, "{name}");
            node.run(&format!("RENAME elsewhere {name}"));
            assert_eq!(set.claim(["a"]), [false]);
        }
        assert_eq!(set.work_counts(), [5, 3, 0]);

        // Kvrocks moves a large hash in pieces.
        let rows = names.iter().find(|name| name.ends_with(":rows")).unwrap();
        node.run(&format!("HDEL {rows} a"));
        let reply = server_on_store(&store)
            .start()
            .post("/add", json!({"key": "a"}));
        assert_unavailable(reply, &format!("{rows} has 5 of its 6 entries"));
        let backup = server.try_send("GET", "/backup", b"");
        assert!(!backup.is_ok_and(|reply| reply.status == 200));

        let other = Set::at(&[&server], "other");
        assert_eq!(other.create(json!({})).claim(["a"]), [true]);
        assert_eq!(set.delete("").status, 204);
        assert_eq!(set.create(json!({})).claim(["a"]), [true]);
    }
}

#[test]
fn the_list_of_sets_is_missed_until_it_is_back() {
    let store = Store::lone(Kind::Valkey);
    let (node, server) = (&store.nodes[0], server_on_store(&store).start());
    default_set(&server).claim(["a"]);
    for name in ["sets", "meta"] {
        node.run(&format!("RENAME firstseen:{{catalog}}:{name} elsewhere"));
        assert_unavailable(server.put("/sets/other", json!({})), "has lost");
        assert_refused(server_on_store(&store), "has lost");
        node.run(&format!("RENAMENX elsewhere firstseen:{{catalog}}:{name}"));
        for server in [&server, &server_on_store(&store).start()] {
            assert_eq!(default_set(server).claim(["a"]), [false]);
        }
    }
}

#[test]
fn a_node_that_lost_its_data_is_not_taken_for_an_empty_one() {
    for kind in [Kind::Valkey, Kind::Kvrocks] {
        let store = Store::builder(kind).cluster(2).start();
        let mut server = server_on_store(&store).start();
        let claim = json!({"keys": keys("k", 100)});
        server.post("/check-and-add", claim.clone()).ok();
        let has_catalog = |n: &usize| store.nodes[*n].keys().iter().any(|k| k.contains("catalog"));
        let holder = (0..2).find(has_catalog).unwrap();

        store.nodes[1 - holder].run("FLUSHALL");
        assert_unavailable(server.post("/check-and-add", claim), "has lost part");
        assert_eq!(server.put("/sets/other", json!({})).status, 201);
        server.kill();
        store.nodes[holder].run("FLUSHALL");
        assert_refused(server_on_store(&store), "lost its list of sets");
    }
}

#[test]
fn an_emptied_store_is_refused_until_the_operator_starts_afresh() {
    for kind in [Kind::Redis, Kind::Kvrocks] {
        let store = Store::lone(kind);
        let (node, running) = (&store.nodes[0], server_on_store(&store).start());
        default_set(&running).claim(["a"]);
        let id = id_of(&store);
        node.run("FLUSHALL");
        // No request is needed.
        wait_for("the mark", || (store.keys() == [MARK]).then_some(()));
        assert_notices_a_loss(&running);
        assert_refused(
            server_on_store(&store),
            &format!("--store-start-afresh {id}"),
        );
        assert_refused(
            server_on_store(&store).args(["--store-start-afresh", "1"]),
            &id,
        );

        let afresh = server_on_store(&store).args(["--store-start-afresh", &id]);
        let mut first = afresh.clone().start();
        assert_eq!(default_set(&first).claim(["a"]), [true]);
        assert_unavailable(running.get("/sets"), "restart firstseen");
        assert_eq!(
            default_set(&server_on_store(&store).start()).claim(["a"]),
            [false]
        );

        // A flag that stays in the configuration does not excuse the next loss, and a server
        // that is told to stop at once still leaves its mark.
        let next = id_of(&store);
        node.run("FLUSHALL");
        first.terminate();
        assert_refused(afresh, &format!("--store-start-afresh {next}"));
    }
}

#[test]
fn a_server_that_began_on_an_emptied_store_is_stopped_by_one_that_knew_it() {
    let store = Store::lone(Kind::Redis);
    let mut knowing = server_on_store(&store).start();
    default_set(&knowing).claim(["a"]);
    let id = id_of(&store);
    knowing.signal(rustix::process::Signal::STOP);
    store.nodes[0].run("FLUSHALL");
    let newcomer = server_on_store(&store).start();
    knowing.signal(rustix::process::Signal::CONT);

    assert_notices_a_loss(&knowing);
    assert_unavailable(newcomer.get("/sets"), "has lost");
    assert_refused(server_on_store(&store), "has lost");
    server_on_store(&store)
        .args(["--store-start-afresh", &id])
        .start();
    assert_eq!(newcomer.get("/sets").status, 200);
    assert_notices_a_loss(&knowing);
}

#[test]
fn a_pinned_id_covers_a_loss_that_no_server_saw_and_outlasts_a_restore() {
    let store = Store::lone(Kind::Valkey);
    let mut server = server_on_store(&store).start();
    default_set(&server).claim(["a"]);
    let (id, backup) = (id_of(&store), back_up(&server));
    assert!(server.logs().contains(&id));
    server.terminate();
    assert_refused(
        server_on_store(&store).args(["--store-id", "1"]),
        &format!("store's id is {id}"),
    );
    let pinned = server_on_store(&store).args(["--store-id", &id]);
    pinned.clone().start().terminate();

    store.nodes[0].run("FLUSHALL");
    assert_refused(
        pinned.clone().args(["--store-start-afresh", &id]),
        "`store_id`",
    );
    assert_refused(server_on_store(&store), "has lost");
    restore(&store, &backup, &["--store-id", &id]);
    assert_eq!(default_set(&pinned.start()).claim(["a"]), [false]);
}

#[test]
fn a_restore_lifts_the_mark_though_old_servers_still_run() {
    let store = Store::lone(Kind::Redis);
    let running = server_on_store(&store).start();
    default_set(&running).claim(["a"]);
    let backup = back_up(&running);
    store.nodes[0].run("FLUSHALL");
    assert_notices_a_loss(&running);

    restore(&store, &backup, &[]);
    assert_unavailable(running.get("/sets"), "restart firstseen");
    assert_eq!(
        default_set(&server_on_store(&store).start()).claim(["a"]),
        [false]
    );
}
