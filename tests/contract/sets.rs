use serde_json::json;

use crate::support::set::{Set, keys, race};

fn is_listed(set: &Set) -> bool {
    let listed = set.client().get("/sets").ok();
    let mut sets = listed["sets"].as_array().unwrap().iter();
    sets.any(|listed| listed["name"] == set.name)
}

pub fn an_unknown_set_is_not_started(set: &Set) {
    for path in ["/check-and-add", "/add", "/check", "/remove", "/ack"] {
        assert_eq!(set.post(path, json!({"key": "a"})).status, 404, "{path}");
    }
    assert_eq!(set.get("/params").status, 404);
    assert_eq!(set.delete("").status, 404);
    for senseless in [json!({"capacity": "1000T"}), json!({"filter": "bitmap"})] {
        assert_eq!(set.put(senseless).status, 422);
    }
    assert!(!is_listed(set));
}

pub fn a_put_changes_only_what_it_may(set: &Set) {
    let settings = json!({"keys": "url", "capacity": 5000, "fpr": "0.07%", "ttl": "7d"});
    set.create(settings.clone()).claim(["http://a.example/"]);
    let before = set.get("").ok();
    assert_eq!(set.put(settings).status, 200);
    assert_eq!(set.put(json!({})).status, 200);
    assert_eq!(set.put(json!({"keys": "bytes"})).status, 409);
    assert_eq!(set.put(json!({"sort_query": true})).status, 409);
    assert_eq!(set.put(json!({"capacity": "1000T"})).status, 422);
    assert_eq!(set.get("").ok(), before);

    set.put(json!({"filter": "cuckoo"})).ok();
    assert_eq!(set.get("").ok()["filter"], "cuckoo");
    assert_eq!(set.claim(["http://a.example/"]), [false]);
    assert!(is_listed(set));
}

pub fn a_deleted_set_leaves_nothing(set: &Set) {
    let lease = set.create(json!({})).lease("1h");
    set.claim_under(&lease, keys("", 500));
    assert_eq!(set.delete("").status, 204);
    assert_eq!(set.post("/check", json!({"key": "1"})).status, 404);
    assert!(!is_listed(set));

    set.create(json!({"keys": "integer"}));
    assert_eq!(set.claim([1, 2]), [true; 2]);
    assert_eq!(set.renew(&lease), 404);
    assert_eq!(set.work_counts(), [0; 3]);
    assert_eq!(set.export(), [1, 2]);
}

pub fn racing_puts_make_one_set(set: &Set) {
    let outcomes = race(4, |_| {
        let status = set.put(json!({"capacity": 1000})).status;
        (status, set.claim(["a"])[0])
    });
    let (mut statuses, new): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
    statuses.sort();
    assert_eq!(statuses, [200, 200, 200, 201]);
    assert_eq!(new.iter().filter(|&&new| new).count(), 1);
}

pub fn sets_share_neither_keys_nor_leases(set: &Set) {
    let lease = set.create(json!({})).lease("1h");
    set.claim_under(&lease, ["only here"]);
    let claim = |body| set.client().post("/check-and-add", body);
    let foreign = claim(json!({"key": "only here", "lease": lease}));
    assert_eq!(foreign.json()["code"], "lease_lapsed");
    assert_eq!(claim(json!({"key": "only here"})).ok()["new"], true);
}
