//! Claims and removals in the sets whose filters can forget. No other worker sends these keys, so
//! a plain set gives every answer.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::json;

use super::{Activity, Link};

pub struct Removals {
    set: &'static str,
    worker: u64,
    stored: BTreeSet<String>,
}

impl Removals {
    pub fn new(link: &Link, worker: u64) -> Self {
        let set = ["counting", "cuckoo"][worker as usize % 2];
        let settings = json!({"filter": set, "capacity": 5000});
        link.call("PUT", &format!("/sets/{set}"), &settings);
        Self {
            set,
            worker,
            stored: BTreeSet::new(),
        }
    }

    fn prefix(&self, rng: &mut Rng) -> String {
        format!("https://w{}.example/{}/", self.worker, rng.u32(..20))
    }
}

impl Activity for Removals {
    fn act(&mut self, link: &Link, rng: &mut Rng) {
        let keys: Vec<_> = (0..rng.usize(1..60))
            .map(|_| format!("{}{}", self.prefix(rng), rng.u32(..100)))
            .collect();
        let (set, body) = (self.set, json!({"keys": keys}));
        match rng.u32(..20) {
            0 => {
                let (prefix, before) = (self.prefix(rng), self.stored.len());
                self.stored.retain(|key| !key.starts_with(&prefix));
                let answer = link.post(set, "remove", &json!({"prefix": prefix}));
                answer.assert_count("removed", before - self.stored.len());
            }
            1..6 => {
                let removed = keys.iter().filter(|key| self.stored.remove(*key)).count();
                (link.post(set, "remove", &body)).assert_count("removed", removed);
            }
            6..10 => {
                let present: Vec<_> = keys.iter().map(|key| self.stored.contains(key)).collect();
                let answer = link.post(set, "check", &body);
                assert_eq!(answer.flags("present"), present, "{body} in {set}");
            }
            _ => {
                let new: Vec<_> = keys.into_iter().map(|k| self.stored.insert(k)).collect();
                let answer = link.post(set, "check-and-add", &body);
                assert_eq!(answer.flags("new"), new, "{body} in {set}");
            }
        }
    }
}
