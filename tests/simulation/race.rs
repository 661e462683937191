//! A set in which all clients claim the same keys, and none is ever removed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use firstseen::internals::engine::{Claim, KeySet};
use firstseen::{Error, Result};

use crate::model::Key;
use crate::plan::Plan;
use crate::server::Connection;
use crate::set::Set;

/// Claims go to this many of the keys that are not yet known to be stored.
const WINDOW: Key = 30;

pub struct Race {
    pub set: Set,
    filter: &'static str,
    /// The keys that are stored, and whether a request has heard "new" for each.
    stored: Mutex<BTreeMap<Key, bool>>,
}

impl Race {
    pub fn new(plan: Plan) -> Self {
        let mut short_keys = plan;
        short_keys.key_padding = 0;
        Self {
            set: Set::new("race".into(), short_keys),
            filter: plan.filter,
            stored: Mutex::default(),
        }
    }

    pub fn claim(&self, server: &Connection, rng: &mut Rng) -> Result<()> {
        let known = self.stored.lock().unwrap().len() as Key;
        let mut keys = BTreeSet::from_iter((0..WINDOW).map(|_| rng.u32(known..known + WINDOW)));
        keys.extend((0..WINDOW).map(|_| rng.u32(..=known)));
        let keys = Vec::from_iter(keys);

        let claim =
            |set: Arc<dyn KeySet>, keys| async move { set.claim(keys, Claim::default()).await };
        let verdicts = match self.set.call_with_keys(server, &keys, None, claim) {
            Err(Error::UnknownSet(_)) => return self.set.put(server, self.filter),
            verdicts => verdicts?,
        };
        let mut stored = self.stored.lock().unwrap();
        for (key, verdict) in keys.into_iter().zip(verdicts) {
            let has_owner = stored.entry(key).or_default();
            assert!(!(*has_owner && verdict.is_new()), "{key} is new twice");
            *has_owner |= verdict.is_new();
        }
        Ok(())
    }

    /// Checks that the keys are stored, but for those that a repair may drop.
    pub fn check(&self, server: &Connection, hurt: &[Vec<u8>]) {
        let mut keys = Vec::from_iter(self.stored.lock().unwrap().keys().copied());
        let hurt = self.set.keys_in(hurt);
        keys.retain(|key| !hurt.contains(key));
        if keys.is_empty() {
            return;
        }
        let present = self
            .set
            .call_with_keys(server, &keys, None, |set, keys| async move {
                set.check(keys).await
            });
        assert!(!present.unwrap().contains(&false), "a raced key is gone");
    }

    pub fn forget(&self, hurt: &[Vec<u8>]) {
        for key in self.set.keys_in(hurt) {
            self.stored.lock().unwrap().remove(&key);
        }
    }
}
