//! A set that is filled, deleted and made again under the same name, with nothing of the last one.

use fastrand::Rng;
use serde_json::json;

use super::{Activity, Link};

const BATCH: usize = 100;

pub struct Deletions {
    set: String,
    batches: usize,
}

impl Deletions {
    pub fn new(worker: u64) -> Self {
        let set = format!("job-{worker}");
        Self { set, batches: 0 }
    }
}

impl Activity for Deletions {
    fn act(&mut self, link: &Link, rng: &mut Rng) {
        let path = format!("/sets/{}", self.set);
        if self.batches == 0 {
            link.call("PUT", &path, &json!({}));
        }
        let numbers = self.batches * BATCH..(self.batches + 1) * BATCH;
        let keys = Vec::from_iter(numbers.map(|n| format!("https://job.example/{n}")));
        let body = json!({"keys": keys, "queue": true, "payloads": vec!["x".repeat(200); BATCH]});
        let answer = link.post(&self.set, "check-and-add", &body);
        assert_eq!(answer.flags("new"), [true; BATCH]);
        self.batches += 1;
        if rng.u32(..20) == 0 {
            let params = link.call("GET", &format!("{path}/params"), &json!({})).body;
            assert_eq!(
                [&params["count"], &params["unfinished"]],
                [self.batches * BATCH; 2]
            );
            link.call("DELETE", &path, &json!({}));
            self.batches = 0;
        }
    }
}
