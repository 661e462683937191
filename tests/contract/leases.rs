use serde_json::json;

use crate::support::set::{Set, keys, keys_of, race, sorted};
use crate::support::wait_for;

pub fn keys_are_unfinished_until_acknowledged(set: &Set) {
    set.create(json!({})).claim(["old"]);
    let (lease, other) = (set.lease("1h"), set.lease("1h"));
    let claim = json!({"keys": ["a", "b", "old"], "lease": lease, "payloads": [{"n": 1}, 2, 3]});
    assert_eq!(set.claim_as("r", claim.clone()), [true, true, false]);
    assert_eq!(set.claim_under(&other, ["a"]), [false]);
    assert_eq!(set.reclaim(&other, 9), [""; 0]);
    assert_eq!(set.work_counts(), [2, 0, 0]);
    assert_eq!(set.params()["leases"], 2);
    let entry = set.entry("a");
    let shown = ["lease", "state", "attempts", "payload"].map(|field| &entry[field]);
    assert_eq!(json!(shown), json!([lease, "unfinished", 1, {"n": 1}]));

    assert_eq!(set.ack(["a", "a", "old", "never"]), 1);
    assert_eq!(set.ack(["a"]), 0);
    assert_eq!(set.entry("a"), json!({"first_seen": entry["first_seen"]}));
    assert_eq!(set.claim_as("r", claim), [true, true, false]);
    assert_eq!(set.work_counts(), [1, 0, 0]);

    set.release(&lease);
    assert_eq!(set.entry("b")["state"], "reclaimable");
    assert_eq!(set.work_counts(), [1, 1, 0]);
    assert_eq!(set.ack(["b"]), 1);
    assert_eq!(set.reclaim(&other, 9), [""; 0]);
}

pub fn a_lease_lapses_unless_renewed(set: &Set) {
    let taker = set.create(json!({})).lease("1h");
    let lease = wait_for("a claim within its lease's second", || {
        let claim = json!({"key": "a", "lease": set.lease("1s")});
        (set.post("/check-and-add", claim.clone()).status == 200).then_some(claim["lease"].clone())
    });
    let reclaimed = wait_for("the lapse", || set.reclaim(&taker, 9).pop());
    assert_eq!(reclaimed, "a");
    assert_eq!(set.renew(lease.as_str().unwrap()), 404);
    assert_eq!(set.renew(&taker), 200);

    // A stall of the machine may make a renewal late, so only one lease has to last.
    wait_for("a renewed lease to outlive its time", || {
        let lease = set.lease("2s");
        let renewed = (0..5).all(|_| {
            std::thread::sleep(std::time::Duration::from_millis(500));
            set.renew(&lease) == 200
        });
        renewed.then_some(())
    });
}

pub fn a_lapsed_lease_claims_nothing(set: &Set) {
    let lapsed = set.create(json!({})).lease("1h");
    set.abandon(json!({"keys": ["work"]}));
    set.release(&lapsed);
    set.release(&lapsed);
    for lease in [&lapsed, "0123456789abcdef", "nonsense"] {
        let claim = set.post("/check-and-add", json!({"key": "a", "lease": lease}));
        assert_eq!(claim.json()["code"], "lease_lapsed");
        let reclaim = set.post("/reclaim", json!({"lease": lease}));
        assert_eq!(reclaim.json()["code"], "lease_lapsed");
        assert_eq!(set.renew(lease), 404);
    }
    assert_eq!(set.check(["a"]), [false]);
    assert_eq!(set.work_counts(), [1, 1, 0]);
}

pub fn work_comes_back_as_first_sent(set: &Set) {
    let sent = [
        "HTTP://A.example/#x",
        "http://a.example/",
        "http://b.example/",
    ];
    let payloads = json!([{"depth": [1, "é\n"]}, "second spelling", null]);
    set.create(json!({"keys": "url"}));
    set.abandon(json!({"keys": sent, "payloads": payloads}));
    for _ in 0..2 {
        let lease = set.lease("1h");
        let work = set.reclaim_as("r", &lease, 9);
        let pairs = [0, 1].map(|n| [&work["keys"][n], &work["payloads"][n]]);
        let expected = [json!([sent[0], payloads[0]]), json!([sent[2], null])];
        assert_eq!(sorted(pairs), sorted(expected));
        assert_eq!(set.reclaim_as("r", &lease, 9), work);
        set.release(&lease);
    }
    assert_eq!(set.ack(["http://a.example/#other"]), 1);
}

pub fn a_reclaim_takes_the_key_from_its_claim(set: &Set) {
    let lease = set.create(json!({})).lease("1h");
    let claim = json!({"keys": ["a"], "lease": lease, "ttl": "1h"});
    set.claim_as("r", claim.clone());
    let before = set.entry("a");
    set.release(&lease);

    let taker = set.lease("1h");
    assert_eq!(set.reclaim(&taker, 9), ["a"]);
    assert_ne!(set.post_as("r", "/check-and-add", claim).status, 200);
    assert_eq!(set.claim(["a"]), [false]);
    let mut expected = before;
    expected["lease"] = json!(taker);
    assert_eq!(set.entry("a"), expected);
}

pub fn a_reclaims_retry_gets_what_it_still_owns(set: &Set) {
    set.create(json!({}));
    set.abandon(json!({"keys": keys("k", 10)}));
    let lease = set.lease("1h");
    let first = set.reclaim_as("r", &lease, 4);
    assert_eq!(set.reclaim_as("r", &lease, 4), first);
    assert_eq!(set.work_counts(), [10, 6, 0]);

    let got = keys_of(&first);
    set.remove(&got[..2]);
    set.abandon(json!({"keys": [got[1]]}));
    set.ack([&got[2]]);
    assert_eq!(keys_of(&set.reclaim_as("r", &lease, 4)), got[2..]);
    assert_eq!(keys_of(&set.reclaim_as("other", &lease, 99)).len(), 7);
    assert_eq!(keys_of(&set.reclaim_as("r", &lease, 4)), got[2..]);
}

pub fn an_empty_reclaims_retry_stays_empty(set: &Set) {
    let lease = set.create(json!({})).lease("1h");
    let nothing = json!({"keys": [], "payloads": [], "versions": []});
    assert_eq!(set.reclaim_as("r", &lease, 9), nothing);
    set.abandon(json!({"keys": ["a"]}));
    assert_eq!(set.reclaim_as("r", &lease, 9), nothing);
    assert_eq!(set.reclaim(&lease, 9), ["a"]);
}

pub fn a_reclaim_fills_its_limit(set: &Set) {
    let all = keys("k", 2400);
    set.create(json!({}));
    all.chunks(800)
        .for_each(|k| set.abandon(json!({"keys": k})));
    let lease = set.lease("1h");
    let most = keys_of(&set.reclaim_as("r", &lease, 2300));
    assert_eq!(most.len(), 2300);
    assert!(sorted([most, set.reclaim(&lease, 2300)].concat()) == sorted(&all));
    assert_eq!(set.work_counts(), [2400, 0, 0]);
}

pub fn racing_reclaims_share_no_key(set: &Set) {
    let all = keys("k", 300);
    set.create(json!({})).abandon(json!({"keys": all}));
    let taken = race(3, |_| {
        let (lease, mut taken) = (set.lease("1h"), Vec::new());
        loop {
            let request = format!("r{}", taken.len());
            let tries = race(2, |_| set.reclaim_as(&request, &lease, 25));
            assert_eq!(tries[0], tries[1]);
            match keys_of(&tries[0]) {
                none if none.is_empty() => return taken,
                some => taken.extend(some),
            }
        }
    });
    assert_eq!(sorted(taken.concat()), sorted(&all));
}

pub fn a_claim_that_races_a_lapse_is_not_lost(set: &Set) {
    set.create(json!({}));
    let mut claimed = Vec::new();
    for round in 0..8 {
        let (lease, batch) = (set.lease("1h"), keys(&format!("{round}/"), 20));
        let statuses = race(2, |thread| match thread {
            0 => set.post("/check-and-add", json!({"keys": batch, "lease": lease})),
            _ => set.delete(&format!("/leases/{lease}")),
        });
        if statuses[0].status == 200 {
            claimed.extend(batch);
        }
    }
    assert_eq!(set.export(), sorted(&claimed));
    let (lease, mut taken) = (set.lease("1h"), Vec::new());
    wait_for("every claimed key", || {
        taken.extend(set.reclaim(&lease, 999));
        (taken.len() >= claimed.len()).then_some(())
    });
    assert_eq!(sorted(taken), sorted(&claimed));
}

pub fn queued_keys_wait_for_any_worker(set: &Set) {
    set.create(json!({})).claim(["old"]);
    let claim = json!({"keys": ["a", "b", "old"], "queue": true, "payloads": [1, null, 3]});
    for _ in 0..2 {
        assert_eq!(set.claim_as("r", claim.clone()), [true, true, false]);
    }
    assert_eq!(set.queue(["a"]), [false]);
    assert_eq!(set.work_counts(), [2, 2, 0]);
    let shown = ["state", "lease", "attempts", "payload"];
    assert_eq!(set.fields("a", &shown), json!(["reclaimable", null, 0, 1]));

    let taken = [0, 1].map(|_| set.reclaim(&set.lease("1h"), 1));
    assert_eq!(sorted(taken.concat()), ["a", "b"]);
    assert_eq!(set.work_counts(), [2, 0, 0]);
}

pub fn a_release_costs_no_attempt(set: &Set) {
    set.create(json!({})).queue(keys("k", 2500));
    for round in 1..=5 {
        let lease = set.lease("1h");
        let taken = set.reclaim(&lease, 2500);
        assert_eq!(taken.len(), 2600 - 100 * round);
        assert_eq!(set.entry(&taken[100])["attempts"], 1);
        set.ack(&taken[..100]);
        set.release(&lease);
    }
    assert_eq!(set.work_counts(), [2000, 2000, 0]);
}
