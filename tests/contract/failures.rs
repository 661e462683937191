use serde_json::{Value, json};

use super::deployment::MAX_ATTEMPTS;
use crate::support::set::{Set, keys, keys_of, sorted};
use crate::support::wait_for;

const SHOWN: [&str; 3] = ["state", "attempts", "reason"];

pub fn each_failure_costs_one_attempt(set: &Set) {
    let (lease, other) = (set.create(json!({})).lease("1h"), set.lease("1h"));
    set.claim_under(&lease, ["a"]);
    set.claim_under(&other, ["theirs"]);
    set.claim(["done"]);
    let failure = json!({"keys": ["a", "a", "theirs", "done", "never"], "reason": "http_503"});
    for attempt in 1..MAX_ATTEMPTS {
        assert_eq!(set.fail(&lease, failure.clone()), 1);
        assert_eq!(set.fail(&lease, failure.clone()), 0);
        assert_eq!(
            set.fields("a", &SHOWN),
            json!(["reclaimable", attempt, "http_503"])
        );
        assert_eq!(set.entry("a")["lease"], lease);
        assert_eq!(set.reclaim(&lease, 9), ["a"]);
    }
    assert_eq!(
        set.fail(&lease, json!({"key": "a", "retry_after": "1h"})),
        1
    );
    assert_eq!(
        set.fields("a", &SHOWN),
        json!(["set_aside", MAX_ATTEMPTS, null])
    );
    assert_eq!(set.fields("theirs", &SHOWN), json!(["unfinished", 1, null]));
    assert_eq!(
        (set.reclaim(&lease, 9), set.claim(["a"])),
        (vec![], vec![false])
    );

    set.release(&other);
    for lease in [&other, "nonsense", "0000000000000200"] {
        assert_eq!(set.fail(lease, json!({"key": "theirs"})), 0);
    }
    assert_eq!((set.ack(["a"]), set.work_counts()), (json!(1), [1, 1, 0]));
}

pub fn a_failed_key_waits_for_its_retry(set: &Set) {
    let lease = set.create(json!({})).lease("1h");
    set.claim_under(&lease, ["late", "soon", "now"]);
    for (key, delay) in [("late", "1h"), ("soon", "300ms"), ("now", "0s")] {
        assert_eq!(
            set.fail(&lease, json!({"key": key, "retry_after": delay})),
            1
        );
    }
    let entry = set.entry("late");
    let time = |field: &str| humantime::parse_rfc3339(entry[field].as_str().unwrap()).unwrap();
    let wait = time("reclaimable_at").duration_since(time("first_seen"));
    assert!(wait.unwrap().as_secs() >= 3600 && entry["state"] == "waiting");

    set.wait_for_params(json!({"unfinished": 3, "reclaimable": 2}));
    assert_eq!(set.reclaim(&lease, 9), ["now", "soon"]);
    assert_eq!(set.work_counts(), [3, 0, 0]);
}

pub fn set_aside_keys_are_listed_in_pages_and_requeued(set: &Set) {
    let spelled = |group: &str, count| keys(&format!("HTTP://{group}.example/"), count);
    let groups = [
        (json!("gone"), spelled("a", 1200)),
        (json!("é\n"), spelled("b", 3)),
        (json!(null), spelled("c", 2)),
    ];
    let (lease, mut expected) = (set.create(json!({"keys": "url"})).lease("1h"), Vec::new());
    for (reason, keys) in &groups {
        set.claim_as(
            "r",
            json!({"keys": keys, "payloads": keys, "version": "v", "lease": lease}),
        );
        let failure = json!({"keys": keys, "reason": reason, "retry": false});
        assert_eq!(set.fail(&lease, failure), keys.len());
        expected.extend(keys.iter().map(|key| json!([key, key, "v", 1, reason])));
    }

    let (mut listed, mut query) = (Vec::new(), Some(String::new()));
    while let Some(cursor) = query {
        let page = set.get(&format!("/set-aside?limit=241{cursor}")).ok();
        assert_eq!(keys_of(&page).len(), 241);
        let columns = ["keys", "payloads", "versions", "attempts", "reasons"];
        listed.extend((0..241).map(|at| json!(columns.map(|name| &page[name][at]))));
        query = page["cursor"]
            .as_str()
            .map(|cursor| format!("&cursor={cursor}"));
    }
    assert!(sorted(listed) == sorted(expected));

    assert_eq!(
        set.requeue(json!({"keys": ["http://a.example/0", "unknown"]})),
        1
    );
    assert_eq!(set.requeue(json!({"keys": ["http://a.example/0"]})), 0);
    assert_eq!(
        set.fields("http://a.example/0", &SHOWN),
        json!(["reclaimable", 0, null])
    );
    assert_eq!(set.requeue(json!({"reasons": ["é\n", null, "other"]})), 5);
    assert_eq!(set.work_counts(), [6, 6, 1199]);
    assert_eq!(set.requeue(json!({"all": true})), 1199);
    let work = set.reclaim_as("r", &lease, 9999);
    assert!(keys_of(&work).len() == 1205 && work["payloads"] == work["keys"]);
    assert_eq!(set.get("/set-aside").ok()["cursor"], json!(null));
}

/// Runs workers one after another until nothing is unfinished, and counts those that died. `work`
/// returns the keys that it finished, or `None` if it dies.
fn deaths(set: &Set, work: impl Fn(&str) -> Option<Vec<Value>>) -> usize {
    let (mut lease, mut deaths) = (set.lease("1h"), 0);
    while set.work_counts()[0] > 0 {
        match work(&lease) {
            Some(finished) => drop(set.ack(finished)),
            None => {
                set.lapse(&lease);
                (lease, deaths) = (set.lease("1h"), deaths + 1);
                assert!(deaths < 50);
            }
        }
    }
    deaths
}

pub fn only_the_keys_that_kill_their_workers_are_set_aside(set: &Set) {
    let poison = [json!("k17"), json!("k333")];
    let is_deadly = |taken: &[Value]| taken.iter().any(|key| poison.contains(key));
    set.create(json!({})).queue(keys("k", 400));
    let one_batch = |lease: &str| Some(set.reclaim(lease, 100)).filter(|taken| !is_deadly(taken));
    // This worker asks until it has 100, so only the server can keep a suspect alone.
    let full_buffer = |lease: &str| {
        let mut taken = Vec::new();
        while let more @ [_, ..] = &set.reclaim(lease, 25)[..] {
            taken.extend_from_slice(more);
            if taken.len() >= 100 {
                break;
            }
        }
        Some(taken).filter(|taken| !is_deadly(taken))
    };
    for worker in [&one_batch as &dyn Fn(&str) -> _, &full_buffer] {
        assert!(deaths(set, worker) <= 2 * (5 + MAX_ATTEMPTS as usize));
        assert_eq!(keys_of(&set.get("/set-aside").ok()), poison);
        assert_eq!(
            set.fields("k17", &SHOWN),
            json!(["set_aside", MAX_ATTEMPTS, "lease_lapsed"])
        );
        assert_eq!(set.requeue(json!({"reasons": ["lease_lapsed"]})), 2);
        set.queue(keys("more", 200));
    }
}

pub fn lapses_shrink_the_groups_but_blame_nobody(set: &Set) {
    set.create(json!({})).queue(keys("k", 600));
    for most in [600, 600, 512, 64, 8] {
        let lease = set.lease("1h");
        assert_eq!(set.reclaim(&lease, 999).len(), most);
        set.lapse(&lease);
    }
    let (alone, busy) = (set.lease("1h"), set.lease("1h"));
    let suspect = set.reclaim(&alone, 999);
    assert_eq!((suspect.len(), set.reclaim(&alone, 999).len()), (1, 0));
    assert_eq!(set.entry(&suspect[0])["attempts"], 1);
    // Beside two keys of its own it has room for six with four lapses, and waits for the rest.
    set.claim_under(&busy, ["its", "own"]);
    assert_eq!([0, 1].map(|_| set.reclaim(&busy, 999).len()), [6, 0]);
    set.ack(suspect);
    assert_eq!(set.reclaim(&alone, 999).len(), 1);
}

pub fn a_key_that_claims_a_link_before_each_kill_is_set_aside(set: &Set) {
    set.create(json!({})).queue(["poison"]);
    let worker = |lease: &str| {
        let taken = set.reclaim(lease, 100);
        if !taken.contains(&json!("poison")) {
            return Some(taken);
        }
        set.claim_under(lease, [format!("link?session={lease}")]);
        None
    };
    assert_eq!(deaths(set, worker), 5 + MAX_ATTEMPTS as usize);
    assert_eq!(keys_of(&set.get("/set-aside").ok()), ["poison"]);
}

pub fn a_lapse_is_noticed_with_no_request(set: &Set) {
    set.create(json!({})).queue(["a"]);
    for _ in 1..MAX_ATTEMPTS {
        let lease = set.lease("1h");
        set.reclaim(&lease, 1);
        set.fail(&lease, json!({"key": "a"}));
    }
    wait_for("a reclaim within its lease's time", || {
        let reclaim = set.post("/reclaim", json!({"lease": set.lease("500ms")}));
        (reclaim.status == 200).then_some(())
    });
    set.wait_for_params(json!({"unfinished": 0, "set_aside": 1}));
}
