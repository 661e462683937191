//! What a set should hold, as a plain map. Keys are numbers, which each test spells as it likes.

use std::collections::BTreeMap;

use firstseen::internals::engine::{Claim, Entry, LeaseStats};
use firstseen::internals::model::{Holder, LeaseId, RetryId, Row, Unfinished};
use firstseen::internals::util::{Millis, millis};

#[derive(Clone, Default)]
pub struct SetModel {
    /// Live keys only.
    pub keys: BTreeMap<u64, (Row, Option<Unfinished>)>,
    /// Live leases, with their deadlines.
    pub leases: BTreeMap<LeaseId, Millis>,
}

impl SetModel {
    pub fn pass_time(&mut self, now: Millis) {
        self.keys.retain(|_, (row, _)| row.is_live(now));
        self.leases.retain(|_, deadline| now < *deadline);
    }

    /// Whether each key is new. The keys are distinct.
    pub fn claim(&mut self, keys: &[u64], claim: &Claim, now: Millis) -> Vec<bool> {
        let row = Row {
            first_seen: now,
            expires_at: claim.ttl.map(|ttl| now + millis(ttl)),
            retry_id: claim.retry_id,
        };
        let claim_one = |(index, key): (usize, &u64)| {
            if let Some((stored, _)) = self.keys.get(key) {
                return stored.retry_id.is_some() && stored.retry_id == claim.retry_id;
            }
            let unfinished = claim.lease.map(|lease| Unfinished {
                holder: Holder::Lease(lease),
                attempts: 1,
                spelling: None,
                payload: claim.payloads.get(index).cloned().flatten(),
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

    /// Gives a reclaimable key to another holder, and returns what is then kept about it.
    pub fn hand_over(&mut self, key: u64, to: Holder, retry_id: Option<RetryId>) -> Unfinished {
        assert!(
            self.reclaimable().contains(&key),
            "{key} is not reclaimable"
        );
        let (row, unfinished) = self.keys.get_mut(&key).unwrap();
        let unfinished = unfinished.as_mut().unwrap();
        (row.retry_id, unfinished.holder) = (retry_id, to);
        unfinished.attempts += u32::from(to != Holder::SetAside);
        unfinished.clone()
    }

    pub fn entry(&self, key: u64) -> Option<Entry> {
        let (row, unfinished) = self.keys.get(&key)?.clone();
        let reclaimable = (unfinished.as_ref()).is_some_and(|key| self.has_lapsed(key.holder));
        Some(Entry {
            row,
            unfinished,
            reclaimable,
        })
    }

    pub fn reclaimable(&self) -> Vec<u64> {
        self.held_by(|holder| self.has_lapsed(holder))
    }

    pub fn set_aside(&self) -> Vec<u64> {
        self.held_by(|holder| holder == Holder::SetAside)
    }

    pub fn lease_stats(&self) -> LeaseStats {
        LeaseStats {
            leases: self.leases.len() as u64,
            unfinished: self.held_by(|holder| holder != Holder::SetAside).len() as u64,
            reclaimable: self.reclaimable().len() as u64,
            set_aside: self.set_aside().len() as u64,
        }
    }

    fn has_lapsed(&self, holder: Holder) -> bool {
        matches!(holder, Holder::Lease(id) if !self.leases.contains_key(&id))
    }

    fn held_by(&self, chosen: impl Fn(Holder) -> bool) -> Vec<u64> {
        let keys = self.keys.iter();
        keys.filter_map(|(&key, (_, held))| chosen(held.as_ref()?.holder).then_some(key))
            .collect()
    }
}
