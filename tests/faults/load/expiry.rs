//! Keys that expire: never new before their time, and never a duplicate after it.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::json;

use super::{Activity, Link};

const TTL: Duration = Duration::from_secs(1);

/// Each run of the server reads the wall clock anew, so its time is a little off ours.
const SLACK: Duration = Duration::from_millis(250);

pub struct Expiry {
    worker: u64,
    /// When each key's owner sent its claim, and when it had the answer.
    claimed: HashMap<String, (Instant, Instant)>,
}

impl Expiry {
    pub fn new(link: &Link, worker: u64) -> Self {
        let settings = json!({"ttl": format!("{}s", TTL.as_secs()), "capacity": 5000});
        link.call("PUT", "/sets/expiring", &settings);
        let claimed = HashMap::new();
        Self { worker, claimed }
    }
}

impl Activity for Expiry {
    fn act(&mut self, link: &Link, rng: &mut Rng) {
        let keys: BTreeSet<_> = (0..40)
            .map(|_| format!("https://w{}.example/news/{}", self.worker, rng.u32(..1000)))
            .collect();
        let sent = Instant::now();
        let answer = link.post("expiring", "check-and-add", &json!({"keys": keys}));
        let (answered, new) = (Instant::now(), answer.flags("new"));
        assert_eq!(new.len(), keys.len());
        for (key, is_new) in keys.into_iter().zip(new) {
            let claimed = self.claimed.get(&key);
            if is_new {
                let is_due = claimed.is_none_or(|(from, _)| answered + SLACK >= *from + TTL);
                assert!(is_due, "{key} expired early");
                self.claimed.insert(key, (sent, answered));
            } else {
                let may_live = claimed.is_some_and(|(_, by)| sent <= *by + TTL + SLACK);
                assert!(may_live, "{key} is a duplicate past its time");
            }
        }
    }
}
