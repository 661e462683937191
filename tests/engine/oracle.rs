//! What a set should hold, as a plain map.

use std::collections::BTreeMap;

use firstseen::clock::{Millis, millis};
use firstseen::engine::{Claim, Holder, LeaseId, Row, Unfinished};

#[derive(Default)]
pub struct Oracle {
    /// Live keys only.
    pub keys: BTreeMap<u64, (Row, Option<Unfinished>)>,
    /// Live leases, with their deadlines.
    pub leases: BTreeMap<LeaseId, Millis>,
}

impl Oracle {
    pub fn pass_time(&mut self, now: Millis) {
        self.keys.retain(|_, (row, _)| row.is_live(now));
        self.leases.retain(|_, deadline| now < *deadline);
    }

    pub fn claim(&mut self, keys: &[u64], claim: &Claim, now: Millis) -> Vec<bool> {
        let row = Row {
            first_seen: now,
            expires_at: claim.ttl.map(|ttl| now + millis(ttl)),
            token: claim.token,
        };
        let claim_one = |(index, key): (usize, &u64)| {
            if let Some((stored, _)) = self.keys.get(key) {
                return stored.token.is_some() && stored.token == claim.token;
            }
            let unfinished = claim.lease.map(|lease| Unfinished {
                holder: Holder::Lease(lease),
                attempts: 1,
                spelling: None,
                payload: claim.payloads[index].clone(),
            });
            self.keys.insert(*key, (row, unfinished));
            true
        };
        keys.iter().enumerate().map(claim_one).collect()
    }

    pub fn remove(&mut self, matches: impl Fn(u64) -> bool) -> u64 {
        self.keys.extract_if(.., |&key, _| matches(key)).count() as u64
    }

    pub fn ack(&mut self, keys: &[u64]) -> u64 {
        keys.iter()
            .filter_map(|key| self.keys.get_mut(key)?.1.take())
            .count() as u64
    }

    pub fn is_reclaimable(&self, unfinished: &Option<Unfinished>) -> bool {
        let holder = unfinished.as_ref().map(|unfinished| unfinished.holder);
        matches!(holder, Some(Holder::Lease(id)) if !self.leases.contains_key(&id))
    }

    pub fn reclaimable(&self) -> Vec<u64> {
        self.keys
            .iter()
            .filter(|(_, key)| self.is_reclaimable(&key.1))
            .map(|(&key, _)| key)
            .collect()
    }
}
