use serde_json::{Value, json};

use crate::support::set::{Set, keys, race, sorted};

pub fn a_key_is_new_once(set: &Set) {
    set.create(json!({}));
    assert_eq!(set.check(["a"]), [false]);
    assert_eq!(set.claim(["a", "b", "a"]), [true, true, false]);
    assert_eq!(set.claim(["b", "c", "A"]), [false, true, true]);
    assert_eq!(set.check(["c", "d", "c"]), [true, false, true]);
    let single = set.post("/check-and-add", json!({"url": "d"}));
    assert_eq!(single.ok(), json!({"new": true}));
    let added = set.post("/add", json!({"urls": ["d", "e", "e", "f"]}));
    assert_eq!(added.ok(), json!({"added": 2}));
    assert_eq!(set.claim([""; 0]), [false; 0]);
    assert_eq!(set.params()["count"], 7);
    assert_eq!(set.export(), sorted(["a", "b", "c", "d", "e", "f", "A"]));

    let entry = set.entry("a");
    let first_seen = humantime::parse_rfc3339(entry["first_seen"].as_str().unwrap()).unwrap();
    assert!(first_seen.elapsed().unwrap_or_default().as_secs() < 3600);
    assert_eq!(entry.as_object().unwrap().len(), 1, "{entry}");
    assert_eq!(set.entry("z"), json!(null));
}

pub fn a_retry_gets_its_first_answer(set: &Set) {
    set.create(json!({})).claim(["old"]);
    let body = json!({"keys": ["a", "old", "b", "a"]});
    for _ in 0..3 {
        assert_eq!(set.claim_as("r1", body.clone()), [true, false, true, false]);
    }
    assert_eq!(set.claim_as("r2", body.clone()), [false; 4]);
    assert_eq!(set.claim(&body["keys"]), [false; 4]);
    for _ in 0..2 {
        let added = set.post_as("r3", "/add", json!({"keys": ["a", "c", "d"]}));
        assert_eq!(added.ok()["added"], 2);
    }

    set.remove(["a"]);
    assert_eq!(set.claim(["a"]), [true]);
    assert_eq!(set.claim_as("r1", body), [false, false, true, false]);
    assert_eq!(set.params()["count"], 5);
}

pub fn another_body_is_another_request(set: &Set) {
    set.create(json!({}));
    assert_eq!(set.claim_as("r", json!({"keys": ["a", "b"]})), [true; 2]);
    for other in [
        json!({"keys": ["b", "a"]}),
        json!({"keys": ["a", "b"], "ttl": "1h"}),
        json!({"keys": ["a", "b"], "lease": set.lease("1h")}),
    ] {
        assert_eq!(set.claim_as("r", other), [false; 2]);
    }
    let added = set.post_as("r", "/add", json!({"keys": ["a", "b"]}));
    assert_eq!(added.ok()["added"], 0);
}

/// Sends the bodies as the claims `r0`, `r1` and so on of one request, and returns their answers.
fn merged(set: &Set, bodies: &[Value]) -> Value {
    let claim = |(at, body)| json!({"idempotency_key": format!("r{at}"), "body": body});
    let claims = Value::from_iter(bodies.iter().enumerate().map(claim));
    let reply = set.post("/check-and-add/merged", json!({"claims": claims}));
    reply.ok()["answers"].take()
}

pub fn a_merged_claim_is_retried_alone(set: &Set) {
    set.create(json!({})).claim(["old", "stale"]);
    let bodies = [
        json!({"keys": ["a", "old", "a", ""], "ttl": "1h"}),
        json!({"keys": ["b", "stale"], "version": "2", "queue": true, "payloads": [{"n": 1}, 2]}),
        json!({"key": "c", "lease": set.lease("1h")}),
    ];
    let rejected = json!([{"index": 3, "detail": "the key is empty"}]);
    let answers = json!([
        {"new": [true, false, false, null], "rejected": rejected},
        {"new": [true, true], "changed": [false, true]},
        {"new": true},
    ]);
    let alone = |at: usize| {
        set.post_as(&format!("r{at}"), "/check-and-add", bodies[at].clone())
            .ok()
    };
    // One claim lands alone before the merged request does, and the others after it.
    assert_eq!(alone(2), answers[2]);
    assert_eq!(merged(set, &bodies), answers);
    assert_eq!(Value::from_iter((0..3).map(alone)), answers);
    assert_eq!(merged(set, &bodies), answers);
    assert_eq!(set.entry("b")["payload"], json!({"n": 1}));
}

pub fn one_of_two_merged_claims_wins_their_common_key(set: &Set) {
    set.create(json!({"keys": "url"}));
    let bodies = ["http://a.example/", "HTTP://A.example/#top"].map(|url| json!({"keys": [url]}));
    let answers = merged(set, &bodies);
    assert_ne!(answers[0], answers[1]);
    for at in [1, 0] {
        let again = set.claim_as(&format!("r{at}"), bodies[at].clone());
        assert_eq!(json!({"new": again}), answers[at]);
    }
}

pub fn a_bad_key_spares_its_batch(set: &Set) {
    let (longest, too_long) = ("x".repeat(16 * 1024), "x".repeat(16 * 1024 + 1));
    let body = json!({"keys": ["a", "", too_long, longest]});
    let answer = set.create(json!({})).post("/check-and-add", body).ok();
    assert_eq!(answer["new"], json!([true, null, null, true]));
    assert_eq!(answer["rejected"][1]["index"], 2);
    assert_eq!(set.post("/check-and-add", json!({"key": ""})).status, 422);
    assert_eq!(set.export(), sorted(["a", &longest]));
}

pub fn any_bytes_are_a_key(set: &Set) {
    let odd = json!([
        "{tag}", "}{", "a\r\nb", "\u{0}", "\u{0}\u{0}", "é", "e\u{301}", " ", "*", "-", "+", "0",
        "00", "1e3", "1000", "fence", "firstseen:{catalog}:meta", {"hex": "ff"}, {"hex": "fffe"}
    ]);
    let count = odd.as_array().unwrap().len();
    assert_eq!(set.create(json!({})).claim(&odd), vec![true; count]);
    assert_eq!(set.claim(&odd), vec![false; count]);
    assert_eq!(set.export(), sorted(odd.as_array().unwrap()));
    assert_eq!(set.remove(&odd), count);

    set.abandon(json!({"keys": odd}));
    let reclaimed = set.reclaim(&set.lease("1h"), 100);
    assert_eq!(reclaimed, sorted(odd.as_array().unwrap()));
}

pub fn a_large_batch_keeps_its_order(set: &Set) {
    let all = keys("https://shop.example/", 12_000);
    let thirds: Vec<_> = all.iter().step_by(3).collect();
    assert!(!set.create(json!({})).claim(&thirds).contains(&false));
    let is_third: Vec<_> = (0..all.len()).map(|n| n % 3 == 0).collect();
    assert!(set.check(&all) == is_third);
    let new = set.claim(&all);
    assert!(new.iter().zip(is_third).all(|(&new, third)| new != third));
    assert!(set.export() == sorted(&all));
    assert_eq!(set.params()["count"], all.len());
}

pub fn racing_requests_share_no_key(set: &Set) {
    let all = keys("k", 1000);
    set.create(json!({}));
    let won = race(6, |thread| {
        let batches = all.chunks(40 + 7 * thread);
        let answers = batches.flat_map(|batch| batch.iter().zip(set.claim(batch)));
        let won = answers.filter_map(|(key, new)| new.then_some(key));
        won.collect::<Vec<_>>()
    });
    assert!(sorted(won.concat()) == sorted(&all));
}

pub fn racing_retries_all_hear_new(set: &Set) {
    set.create(json!({}));
    let answers = race(4, |_| set.claim_as("r", json!({"keys": keys("k", 300)})));
    assert_eq!(answers.concat(), [true; 1200]);
    assert_eq!(set.params()["count"], 300);
}

pub fn urls_are_compared_by_their_rules(set: &Set) {
    set.create(json!({"keys": "url", "drop_params": ["utm_*"]}));
    let sent = [
        "HTTP://Shop.Example:80/a#top",
        "http://shop.example/a?utm_source=x",
        "http://shop.example/A",
        "http://shop.example/a/",
        "not a url",
    ];
    assert_eq!(set.claim(sent), [true, false, true, true, true]);
    assert_eq!(set.check(["http://shop.example/%61"]), [true]);
    assert_eq!(set.remove(["http://SHOP.example/A#x"]), 1);
    let left = ["http://shop.example/a", sent[3], sent[4]];
    assert_eq!(set.export(), sorted(left));
    assert_eq!(set.remove_prefix("HTTP://SHOP.example:80/"), 2);
}

pub fn integers_are_compared_as_numbers(set: &Set) {
    let sent = json!({"keys": [42, "42", 0, u64::MAX, -1, 1.5, "18446744073709551616"]});
    set.create(json!({"keys": "integer"}));
    let answer = set.post("/check-and-add", sent).ok();
    let expected = json!([true, false, true, true, null, null, null]);
    assert_eq!(answer["new"], expected);
    assert_eq!(set.check(json!(["0", 1])), [true, false]);
    assert_eq!(set.export(), sorted([0, 42, u64::MAX]));
    assert_eq!(set.params()["filter"], "bitmap");
    assert_eq!(set.post("/remove", json!({"prefix": "4"})).status, 422);

    set.abandon(json!({"keys": [7]}));
    assert_eq!(set.reclaim(&set.lease("1h"), 9), [7]);
}
