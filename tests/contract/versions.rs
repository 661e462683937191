use serde_json::{Value, json};

use crate::support::set::{Set, flags, keys, race};

fn claim(set: &Set, request: &str, body: Value) -> Value {
    set.post_as(request, "/check-and-add", body).ok()
}

pub fn a_key_is_new_again_when_its_version_changes(set: &Set) {
    set.create(json!({})).claim(["none"]);
    let stored = json!({"keys": ["null", "same", "other", "empty"], "version": "1"});
    assert_eq!(
        claim(set, "r1", stored),
        json!({"new": vec![true; 4], "changed": vec![false; 4]})
    );
    let before = set.entry("other");
    assert_eq!(
        (&before["version"], &before["changed_at"]),
        (&json!("1"), &json!(null))
    );

    let body = json!({
        "keys": ["absent", "null", "same", "other", "none", "empty", "other"],
        "versions": ["2", null, "1", "W/\"é\"", "2", "", "3"],
    });
    let expected = json!({
        "new": [true, false, false, true, true, true, false],
        "changed": [false, false, false, true, true, true, false],
    });
    assert_eq!(claim(set, "r2", body.clone()), expected);
    assert_eq!(claim(set, "r2", body.clone()), expected);
    assert_eq!(flags(&claim(set, "r3", body)["new"]), [false; 7]);
    assert_eq!(
        claim(set, "r4", json!({"key": "other"})),
        json!({"new": false})
    );

    let after = set.entry("other");
    assert_eq!(
        (&after["version"], &after["first_seen"]),
        (&json!("W/\"é\""), &before["first_seen"])
    );
    assert!(after["changed_at"].as_str() >= before["first_seen"].as_str());
    assert_eq!(set.entry("null")["version"], "1");
    assert_eq!(set.params()["count"], 6);

    let back = json!({"key": "other", "version": "1"});
    assert_eq!(
        claim(set, "r2", back),
        json!({"new": true, "changed": true})
    );
}

pub fn one_of_racing_requests_wins_each_change(set: &Set) {
    let all = keys("k", 200);
    set.create(json!({})).claim(&all);
    for version in ["1", "2", "3"] {
        let body = json!({"keys": all, "version": version});
        let answers = race(4, |n| {
            flags(&claim(set, &format!("r{n}"), body.clone())["changed"])
        });
        assert!((0..200).all(|at| answers.iter().filter(|changed| changed[at]).count() == 1));
    }
}

pub fn a_change_takes_its_requests_terms(set: &Set) {
    let lease = set.create(json!({})).lease("1h");
    claim(
        set,
        "r",
        json!({"key": "a", "version": "1", "ttl": "1h", "lease": lease, "payloads": [1]}),
    );
    set.fail(
        &lease,
        json!({"key": "a", "retry": false, "reason": "gone"}),
    );
    let shown = ["state", "attempts", "reason", "payload", "expires_at"];
    claim(
        set,
        "r",
        json!({"key": "a", "version": "2", "queue": true, "payloads": [2]}),
    );
    assert_eq!(
        set.fields("a", &shown),
        json!(["reclaimable", 0, null, 2, null])
    );
    claim(set, "r", json!({"key": "a", "version": "3", "ttl": "1ms"}));
    assert_eq!(set.work_counts(), [0, 0, 0]);

    set.wait_until_absent("a");
    let again = json!({"key": "a", "version": "4"});
    assert_eq!(
        claim(set, "r", again),
        json!({"new": true, "changed": false})
    );
}

pub fn older_work_cannot_finish_newer_work(set: &Set) {
    let (both, lease) = (["a", "b"], set.create(json!({})).lease("1h"));
    claim(
        set,
        "r",
        json!({"keys": both, "versions": ["1", null], "queue": true}),
    );
    let mut old = set.reclaim_as("r", &lease, 9);
    assert_eq!(old["versions"].as_array().unwrap().len(), 2);
    let old = json!({"keys": old["keys"].take(), "versions": old["versions"].take()});

    claim(
        set,
        "r",
        json!({"keys": both, "version": "2", "lease": lease}),
    );
    assert_eq!(set.reclaim_as("r", &lease, 9)["keys"], json!([]));
    assert_eq!(set.post("/ack", old.clone()).ok()["acked"], 0);
    assert_eq!(set.fail(&lease, old), 0);
    assert_eq!(set.work_counts(), [2, 0, 0]);

    // A worker that has done both versions may report them together.
    let twice = |key| json!({"keys": [key, key, key], "versions": ["1", "2", "2"]});
    assert_eq!(set.post("/ack", twice("a")).ok()["acked"], 1);
    assert_eq!(set.fail(&lease, twice("b")), 1);
    assert_eq!(set.reclaim_as("again", &lease, 9)["versions"], json!(["2"]));
}
