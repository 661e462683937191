//! What a set should hold, as a plain map. Keys are numbers, which each test spells as it likes.
//!
//! A queued key's turn is zero here, since the queue's order is not promised.

use std::collections::BTreeMap;

use firstseen::internals::engine::{Claim, Entry, LeaseStats, Verdict};
use firstseen::internals::model::{Failure, Holder, LeaseId, RetryId, Row, Unfinished};
use firstseen::internals::util::{Millis, millis};

use super::rig::MAX_ATTEMPTS;

/// The version that is sent with each key, if the request has versions.
pub type Versions = Option<Vec<Option<String>>>;

#[derive(Clone, Default)]
pub struct SetModel {
    /// Live keys only.
    pub keys: BTreeMap<u64, (Row, Option<Unfinished>)>,
    /// Live leases, with their deadlines.
    pub leases: BTreeMap<LeaseId, Millis>,
    now: Millis,
}

impl SetModel {
    pub fn pass_time(&mut self, now: Millis) {
        self.now = now;
        for (lease, deadline) in self.leases.clone() {
            if deadline <= now {
                self.end_lease(lease, true);
            }
        }
        for key in self.held_by(|holder| holder == Holder::Delayed) {
            let work = self.work(key);
            if work.turn <= now {
                (work.holder, work.turn) = (Holder::Queue(0), 0);
            }
        }
        self.expire();
    }

    fn expire(&mut self) {
        self.keys.retain(|_, (row, work)| {
            let claimed_at = row.changed_at.unwrap_or(row.first_seen);
            let ttl_starts = match work {
                None => claimed_at,
                Some(work) if work.holder == Holder::SetAside => work.turn,
                Some(_) => return true,
            };
            row.expires_at
                .is_none_or(|end| self.now < ttl_starts + end - claimed_at)
        });
    }

    /// The keys are distinct.
    pub fn claim(&mut self, keys: &[u64], versions: &Versions, claim: &Claim) -> Vec<Verdict> {
        let claim_one = |(index, key): (usize, &u64)| {
            let version = versions.as_ref().and_then(|all| all[index].as_deref());
            let old = self.keys.get(key).map(|stored| stored.0.clone());
            if let Some(old) = &old
                && version.is_none_or(|version| Some(version) == old.version.as_deref())
            {
                return match old.changed_at {
                    _ if old.retry_id.is_none() || old.retry_id != claim.retry_id => {
                        Verdict::Duplicate
                    }
                    Some(_) => Verdict::Changed,
                    None => Verdict::New,
                };
            }
            let row = Row {
                first_seen: old.as_ref().map_or(self.now, |old| old.first_seen),
                expires_at: claim.ttl.map(|ttl| self.now + millis(ttl)),
                retry_id: claim.retry_id,
                version: version.map(Box::from),
                changed_at: old.as_ref().map(|_| self.now),
            };
            let payload = claim.payloads.get(index).and_then(Option::as_deref);
            let work = |holder| Unfinished::new(holder, b"", payload.unwrap_or(""));
            self.keys.insert(*key, (row, claim.holder.map(work)));
            old.map_or(Verdict::New, |_| Verdict::Changed)
        };
        keys.iter().enumerate().map(claim_one).collect()
    }

    pub fn remove(&mut self, matches: impl Fn(u64) -> bool) -> u64 {
        self.keys.extract_if(.., |&key, _| matches(key)).count() as u64
    }

    pub fn ack(&mut self, keys: &[u64], versions: &Versions) -> u64 {
        self.change(keys, versions, |_| true, |work| *work = None)
    }

    pub fn fail(
        &mut self,
        keys: &[u64],
        versions: &Versions,
        lease: LeaseId,
        failure: &Failure,
    ) -> u64 {
        let now = self.now;
        self.change(
            keys,
            versions,
            |holder| holder == Holder::Lease(lease),
            |work| {
                let work = work.as_mut().unwrap();
                (work.lapses, work.reason, work.last_lease) =
                    (0, failure.reason.clone(), Some(lease));
                match failure.retry_after.filter(|_| work.attempts < MAX_ATTEMPTS) {
                    None => set_aside(work, now),
                    Some(delay) if delay.is_zero() => work.holder = Holder::Queue(0),
                    Some(delay) => {
                        (work.holder, work.turn) = (Holder::Delayed, now + millis(delay))
                    }
                }
            },
        )
    }

    pub fn requeue(&mut self, keys: &[u64]) -> u64 {
        self.change(
            keys,
            &None,
            |holder| holder == Holder::SetAside,
            |work| {
                let payload = work.take().unwrap().payload;
                *work = Some(Unfinished::new(
                    Holder::Queue(0),
                    b"",
                    &payload.unwrap_or_default(),
                ));
            },
        )
    }

    fn change(
        &mut self,
        keys: &[u64],
        versions: &Versions,
        may_hold: impl Fn(Holder) -> bool,
        change: impl Fn(&mut Option<Unfinished>),
    ) -> u64 {
        let mut changed = 0;
        for (index, key) in keys.iter().enumerate() {
            if let Some((row, work)) = self.keys.get_mut(key)
                && work.as_ref().is_some_and(|work| may_hold(work.holder))
                && versions
                    .as_ref()
                    .is_none_or(|all| all[index].as_deref() == row.version.as_deref())
            {
                change(work);
                changed += 1;
            }
        }
        self.expire();
        changed
    }

    pub fn end_lease(&mut self, lease: LeaseId, has_lapsed: bool) {
        self.leases.remove(&lease);
        let held = self.held_by(|holder| holder == Holder::Lease(lease));
        let (is_alone, now) = (held.len() == 1, self.now);
        for key in held {
            let work = self.work(key);
            let is_to_blame = has_lapsed && (is_alone || work.lapses == 5);
            work.lapses = (work.lapses + u8::from(has_lapsed)).min(5);
            (work.holder, work.last_lease) = (Holder::Queue(work.lapses), Some(lease));
            if !is_to_blame {
                work.attempts -= 1;
                continue;
            }
            work.reason = Some("lease_lapsed".into());
            if work.attempts >= MAX_ATTEMPTS {
                set_aside(work, now);
            }
        }
        self.expire();
    }

    /// The keys that a reclaim may give to a lease next.
    pub fn available_to(&self, lease: LeaseId) -> Vec<u64> {
        let held = self.held_by(|holder| holder == Holder::Lease(lease)).len();
        let mut available = Vec::new();
        for (lapses, most) in [usize::MAX, usize::MAX, 512, 64, 8, 1]
            .into_iter()
            .enumerate()
        {
            let queued = self.held_by(|holder| holder == Holder::Queue(lapses as u8));
            if held < most {
                available.extend(queued);
            } else if held == most && !queued.is_empty() {
                available.clear();
            }
        }
        available
    }

    pub fn holds_an_isolated_key(&self, lease: LeaseId) -> bool {
        let mut all = self.keys.values().filter_map(|stored| stored.1.as_ref());
        all.any(|work| work.holder == Holder::Lease(lease) && work.lapses == 5)
    }

    /// Gives a key to a lease, and returns what is then kept about it.
    pub fn reclaim(
        &mut self,
        key: u64,
        lease: LeaseId,
        retry_id: Option<RetryId>,
    ) -> (Row, Unfinished) {
        assert!(
            self.available_to(lease).contains(&key),
            "{key} may not be taken"
        );
        let (row, work) = self.keys.get_mut(&key).unwrap();
        let work = work.as_mut().unwrap();
        (row.retry_id, work.holder, work.last_lease) = (retry_id, Holder::Lease(lease), None);
        work.attempts += 1;
        (row.clone(), work.clone())
    }

    pub fn entry(&self, key: u64) -> Option<Entry> {
        let (row, unfinished) = self.keys.get(&key)?.clone();
        Some(Entry {
            reclaimable: unfinished
                .as_ref()
                .is_some_and(|work| is_queue(work.holder)),
            row,
            unfinished,
        })
    }

    pub fn lease_stats(&self) -> LeaseStats {
        LeaseStats {
            leases: self.leases.len() as u64,
            unfinished: self.held_by(|holder| holder != Holder::SetAside).len() as u64,
            reclaimable: self.held_by(is_queue).len() as u64,
            set_aside: self.held_by(|holder| holder == Holder::SetAside).len() as u64,
        }
    }

    pub fn held_by(&self, chosen: impl Fn(Holder) -> bool) -> Vec<u64> {
        let keys = self.keys.iter();
        keys.filter_map(|(&key, (_, held))| chosen(held.as_ref()?.holder).then_some(key))
            .collect()
    }

    fn work(&mut self, key: u64) -> &mut Unfinished {
        self.keys.get_mut(&key).unwrap().1.as_mut().unwrap()
    }
}

fn is_queue(holder: Holder) -> bool {
    matches!(holder, Holder::Queue(_))
}

fn set_aside(work: &mut Unfinished, now: Millis) {
    (work.holder, work.turn, work.last_lease) = (Holder::SetAside, now, None);
}
