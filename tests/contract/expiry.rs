use serde_json::json;

use crate::support::set::{Set, keys, sorted};

pub fn an_expired_key_appears_nowhere(set: &Set) {
    let brief = json!({"keys": keys("k", 2500), "ttl": "1ms"});
    set.create(json!({})).claim(["lasting"]);
    assert_eq!(set.claim_as("r", brief), [true; 2500]);
    std::thread::sleep(std::time::Duration::from_millis(5));
    assert_eq!(set.check(["k0", "k2499"]), [false; 2]);
    assert_eq!(set.entry("k1"), json!(null));
    assert_eq!(set.export(), ["lasting"]);
    assert_eq!(set.remove(["k2"]), 0);
    assert_eq!(set.remove_prefix("k3"), 0);
    assert_eq!(set.claim(["k4", "lasting"]), [true, false]);
    set.wait_for_params(json!({"count": 2}));
}

pub fn a_claims_ttl_overrides_the_sets(set: &Set) {
    set.create(json!({"ttl": "200ms"}));
    set.claim_as("r", json!({"keys": ["long"], "ttl": "100years"}));
    set.claim(["short"]);
    set.wait_until_absent("short");
    assert_eq!(set.check(["long"]), [true]);

    set.put(json!({"ttl": "1h"})).ok();
    set.claim(["hour"]);
    let entry = set.entry("hour");
    let time = |field: &str| humantime::parse_rfc3339(entry[field].as_str().unwrap()).unwrap();
    let life = time("expires_at").duration_since(time("first_seen"));
    assert_eq!(life.unwrap().as_millis(), 3_600_000);

    set.put(json!({"ttl": null})).ok();
    set.claim(["ever"]);
    assert_eq!(set.entry("ever")["expires_at"], json!(null));
}

pub fn a_duplicate_does_not_extend_a_key(set: &Set) {
    let first = json!({"keys": ["a"], "ttl": "1h"});
    set.create(json!({})).claim_as("r1", first.clone());
    let entry = set.entry("a");
    assert_eq!(set.claim_as("r1", first), [true]);
    let longer = json!({"keys": ["a"], "ttl": "9h"});
    assert_eq!(set.claim_as("r2", longer), [false]);
    assert_eq!(set.claim(["a"]), [false]);
    assert_eq!(set.entry("a"), entry);
}

pub fn a_key_claimed_again_outlives_its_old_expiry(set: &Set) {
    let first = json!({"keys": ["expired"], "ttl": "1ms"});
    set.create(json!({})).claim_as("r1", first.clone());
    set.wait_until_absent("expired");
    set.claim_as("r2", json!({"keys": ["removed", "marker"], "ttl": "1s"}));
    set.remove(["removed"]);
    assert_eq!(set.claim(["expired", "removed"]), [true; 2]);
    assert_eq!(set.claim_as("r1", first), [false]);

    set.wait_until_absent("marker");
    set.wait_for_params(json!({"count": 2}));
    assert_eq!(set.export(), sorted(["expired", "removed"]));
}

pub fn an_unfinished_key_does_not_expire(set: &Set) {
    let all = ["acked", "set aside", "waiting", "released"];
    let lease = set.create(json!({"ttl": "1ms"})).lease("1h");
    set.claim_under(&lease, all);
    set.queue(["queued"]);
    set.claim(keys("finished", 20));
    set.wait_for_params(json!({"count": 5}));
    assert_eq!(set.claim(all), [false; 4]);
    assert_eq!(set.export().len(), 5);

    assert_eq!(set.ack(["acked"]), 1);
    assert_eq!(
        set.fail(&lease, json!({"key": "set aside", "retry": false})),
        1
    );
    assert_eq!(
        set.fail(&lease, json!({"key": "waiting", "retry_after": "1h"})),
        1
    );
    set.release(&lease);
    set.wait_until_absent("set aside");
    assert_eq!(set.check(all), [false, false, true, true]);
    assert_eq!(set.requeue(json!({"all": true})), 0);
    assert_eq!(set.reclaim(&set.lease("1h"), 9), ["queued", "released"]);
    set.wait_for_params(json!({"count": 3, "unfinished": 3, "set_aside": 0}));
}

pub fn a_key_that_is_set_aside_is_kept_for_its_ttl_from_then(set: &Set) {
    let lease = set.create(json!({"ttl": "1h"})).lease("1h");
    set.claim_under(&lease, ["a"]);
    let before = set.entry("a")["expires_at"].take();
    std::thread::sleep(std::time::Duration::from_millis(5));
    set.fail(&lease, json!({"key": "a", "retry": false}));
    assert!(set.entry("a")["expires_at"].as_str() > before.as_str());
    set.ack(["a"]);
    assert_eq!(set.entry("a")["expires_at"], before);
}
