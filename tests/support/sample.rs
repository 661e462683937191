//! A small deployment's worth of data, for tests that restart or move it.

use serde_json::{Value, json};

use super::Server;
use super::set::{Set, keys, keys_of, sorted};

/// One of everything that a deployment keeps, and what it looked like.
pub struct Sample {
    claim: Value,
    lease: String,
    reclaimed: Value,
    state: Value,
}

const SPELLED: [&str; 3] = ["HTTP://A.example/1", "HTTP://A.example/2", "not a url"];

const JOBS: [&str; 4] = ["changed", "waiting", "set aside", "lapsed"];

impl Sample {
    pub fn write(server: &Server) -> Self {
        let numbers = Set::at(&[server], "numbers");
        numbers.create(json!({"keys": "integer", "ttl": "7d"}));
        numbers.claim([0, 7, u64::MAX]);

        let pages = Set::at(&[server], "pages");
        pages.create(json!({"keys": "url", "filter": "counting", "sort_query": true}));
        let claim = json!({"keys": keys("http://b.example/", 2500)});
        pages.claim_as("claim", claim.clone());
        pages.claim(["removed"]);
        pages.remove(["removed"]);
        pages.abandon(json!({"keys": SPELLED, "payloads": [1, [2], {"n": 3}]}));
        let lease = pages.lease("1h");

        let jobs = Set::at(&[server], "jobs");
        let worker = jobs.create(json!({"ttl": "7d"})).lease("1h");
        jobs.claim(["changed"]);
        let claim_jobs = json!({"keys": JOBS, "version": "2", "payloads": JOBS, "lease": worker});
        jobs.claim_as("jobs", claim_jobs);
        jobs.ack(["changed"]);
        jobs.fail(
            &worker,
            json!({"key": "waiting", "reason": "busy", "retry_after": "1d"}),
        );
        jobs.fail(
            &worker,
            json!({"key": "set aside", "reason": "gone", "retry": false}),
        );
        jobs.lapse(&worker);
        Self {
            reclaimed: pages.reclaim_as("reclaim", &lease, 2),
            state: state(server),
            claim,
            lease,
        }
    }

    pub fn verify(&self, server: &Server) {
        let pages = Set::at(&[server], "pages");
        assert!(state(server) == self.state);
        assert_eq!(pages.claim_as("claim", self.claim.clone()), [true; 2500]);
        assert_eq!(pages.claim(&self.claim["keys"]), [false; 2500]);
        assert_eq!(pages.renew(&self.lease), 200);
        assert_eq!(pages.reclaim_as("reclaim", &self.lease, 2), self.reclaimed);
        pages.wait_for_filter();
        assert_eq!(pages.maybe(&self.claim["keys"]), [true; 2500]);
    }

    pub fn finish_its_work(&self, server: &Server) {
        let pages = Set::at(&[server], "pages");
        let all = [pages.reclaim(&self.lease, 9), keys_of(&self.reclaimed)];
        assert_eq!(sorted(all.concat()), sorted(SPELLED));
        assert_eq!(pages.ack(SPELLED), 3);

        let jobs = Set::at(&[server], "jobs");
        assert_eq!(jobs.requeue(json!({"reasons": ["gone"]})), 1);
        assert_eq!(jobs.reclaim(&jobs.lease("1h"), 9), ["lapsed", "set aside"]);
    }
}

fn state(server: &Server) -> Value {
    let describe = |(name, keys): (&str, Value)| {
        let set = Set::at(&[server], name);
        let entries = set.post("/lookup", json!({"keys": keys})).ok();
        let counts = (set.params()["count"].take(), set.work_counts());
        json!([set.get("").ok(), set.export(), entries, counts])
    };
    let sets = [
        ("numbers", json!([0, 7])),
        ("pages", json!(SPELLED)),
        ("jobs", json!(JOBS)),
    ];
    json!(sets.map(describe))
}
