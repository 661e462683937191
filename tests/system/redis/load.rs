//! What a large request costs the store and the other requests.

use super::helpers::{at, default_set};
use crate::support::set::{keys, race};
use crate::support::stores::{Kind, Node, Store, server_on_store};
use crate::support::wait_for;

fn rows(store: &Store) -> usize {
    let hashes = store
        .keys()
        .into_iter()
        .filter(|key| key.ends_with(":rows"));
    hashes
        .map(|key| store.nodes[0].ask::<usize>(&["HLEN", &key]))
        .sum()
}

fn calls_of(node: &Node, command: &str) -> usize {
    let stats: String = node.ask(&["INFO", "commandstats"]);
    let (_, rest) = stats
        .split_once(&format!("cmdstat_{command}:calls="))
        .unwrap();
    rest.split(',').next().unwrap().parse().unwrap()
}

#[test]
fn a_small_claim_overtakes_a_large_batch() {
    const LARGE: usize = 60_000;
    for kind in [Kind::Redis, Kind::Kvrocks] {
        let store = Store::lone(kind);
        let server = server_on_store(&store).start();
        let set = default_set(&server);
        // On a busy machine the small claim may be sent too late, so the race is run again.
        wait_for("a small claim to end first", || {
            let before = rows(&store);
            let stored = race(2, |thread| {
                if thread == 0 {
                    assert!(set.claim(keys(&format!("{before}-"), LARGE)) == [true; LARGE]);
                } else {
                    wait_for("the batch to begin", || {
                        (rows(&store) > before).then_some(())
                    });
                    assert_eq!(set.claim([format!("small{before}")]), [true]);
                }
                rows(&store) - before
            });
            (stored[1] < LARGE).then_some(())
        });
    }
}

#[test]
fn a_sparse_prefix_is_found_in_long_steps_and_removed_in_one() {
    let store = Store::lone(Kind::Redis);
    // With room to spare, no scan rebuilds the filter meanwhile.
    let roomy = at(&store.url).args(["--capacity", "1M"]);
    let (node, server) = (&store.nodes[0], roomy.start());
    let set = default_set(&server);
    set.claim([keys("kept", 60_000), keys("doomed", 60)].concat());
    node.run("CONFIG RESETSTAT");
    assert_eq!(set.remove_prefix("doomed"), 60);
    assert!(calls_of(node, "hscan") < 30);
    assert_eq!(calls_of(node, "hdel"), 1);
    assert_eq!(set.params()["count"], 60_000);
}
