//! A set's leases, and how many unfinished keys each holder has. Of the calls that requests make,
//! only `stats` takes longer as leases multiply.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZeroU64;
use std::time::Duration;

use crate::Result;
use crate::engine::LeaseStats;
use crate::engine::embedded::schema::{self, SetId, Space, StoredLease};
use crate::lsm::Snapshot;
use crate::model::{Ending, Holder, LeaseId};
use crate::util::{Millis, millis};

/// A lease *lapses* at its deadline, and *ends* with the commit that records its lapse or its
/// release. No key joins an ended lease, so only those give their keys to the queue.
#[derive(Default)]
pub struct Holders {
    open: HashMap<LeaseId, OpenLease>,
    /// The open leases again, by deadline.
    deadlines: BTreeSet<(Millis, LeaseId)>,
    /// Ended leases that may still have keys or receipts.
    ended: BTreeMap<LeaseId, Ending>,
    /// Ended leases whose refill met a failed read, until it is tried again.
    postponed: BTreeMap<LeaseId, Ending>,
    /// How many unfinished keys each holder has; never zero.
    held: HashMap<Holder, u64>,
}

struct OpenLease {
    ttl: Duration,
    /// Kept in memory only, so a renewal writes nothing and a restart gives the full `ttl` again.
    deadline: Millis,
}

impl Holders {
    pub fn read(snapshot: &dyn Snapshot, set: SetId, now: Millis) -> Result<Self> {
        let mut holders = Self::default();
        for pair in snapshot.scan(&Space::Lease.prefix(set)) {
            let (key, value) = pair?;
            let id = NonZeroU64::new(schema::number_in(&key, 0)?);
            let id = LeaseId(id.ok_or_else(schema::malformed)?);
            match StoredLease::decode(&value)? {
                StoredLease::Open { ttl } => holders.start(id, Duration::from_millis(ttl), now),
                StoredLease::Ended(ending) => holders.end(id, ending),
            }
        }
        for pair in snapshot.scan(&Space::HolderCount.prefix(set)) {
            let (key, value) = pair?;
            let holder = Holder::from_stored(schema::number_in(&key, 0)?);
            holders.held.insert(holder, schema::decode_number(&value)?);
        }
        holders.release_orphans();
        Ok(holders)
    }

    /// Ends, as released, each lease that has keys but no record. A restore leaves such leases, and
    /// so does a repair that has lost the record.
    fn release_orphans(&mut self) {
        let leases = self.held.keys().filter_map(|holder| holder.lease());
        for id in leases.filter(|id| !self.open.contains_key(id)) {
            self.ended.entry(id).or_insert(Ending::Released);
        }
    }

    /// Opens a lease, or gives it its whole time again.
    pub fn start(&mut self, id: LeaseId, ttl: Duration, now: Millis) {
        let deadline = now.saturating_add(millis(ttl));
        if let Some(old) = self.open.insert(id, OpenLease { ttl, deadline }) {
            self.deadlines.remove(&(old.deadline, id));
        }
        self.deadlines.insert((deadline, id));
        debug_assert_eq!(
            self.deadlines.len(),
            self.open.len(),
            "each open lease has one deadline"
        );
    }

    pub fn end(&mut self, id: LeaseId, ending: Ending) {
        if let Some(old) = self.open.remove(&id) {
            self.deadlines.remove(&(old.deadline, id));
        }
        self.ended.insert(id, ending);
    }

    /// Forgets an ended lease that has nothing left.
    pub fn forget(&mut self, id: LeaseId) {
        self.ended.remove(&id);
    }

    pub fn postpone(&mut self, id: LeaseId) {
        self.postponed.extend(self.ended.remove_entry(&id));
    }

    pub fn resume_postponed(&mut self) {
        self.ended.append(&mut self.postponed);
    }

    /// Gives every open lease its whole time again.
    pub fn restart_all(&mut self, now: Millis) {
        for (id, ttl) in Vec::from_iter(self.open_leases()) {
            self.start(id, ttl, now);
        }
    }

    pub fn lapse_all(&mut self) {
        for lease in self.open.values_mut() {
            lease.deadline = 0;
        }
        self.deadlines = self.open.keys().map(|&id| (0, id)).collect();
    }

    /// Open leases, and ended ones that are not yet forgotten.
    pub fn lease_count(&self) -> u64 {
        (self.open.len() + self.ended.len() + self.postponed.len()) as u64
    }

    pub fn is_open(&self, id: LeaseId) -> bool {
        self.open.contains_key(&id)
    }

    /// The `ttl` of a lease that has not lapsed.
    pub fn live_ttl(&self, id: LeaseId, now: Millis) -> Option<Duration> {
        match self.open.get(&id) {
            Some(lease) if now < lease.deadline => Some(lease.ttl),
            _ => None,
        }
    }

    pub fn is_live(&self, id: LeaseId, now: Millis) -> bool {
        self.live_ttl(id, now).is_some()
    }

    pub fn open_leases(&self) -> impl Iterator<Item = (LeaseId, Duration)> {
        self.open.iter().map(|(&id, lease)| (id, lease.ttl))
    }

    /// The leases that have lapsed but not yet ended.
    pub fn lapsed(&self, now: Millis) -> impl Iterator<Item = LeaseId> {
        let lapsed = self
            .deadlines
            .iter()
            .take_while(move |&&(deadline, _)| deadline <= now);
        lapsed.map(|&(_, id)| id)
    }

    pub fn ended(&self) -> impl Iterator<Item = (LeaseId, Ending)> {
        self.ended.iter().map(|(&id, &ending)| (id, ending))
    }

    pub fn held(&self, holder: Holder) -> u64 {
        self.held.get(&holder).copied().unwrap_or(0)
    }

    /// Takes in the change that a commit made to each holder's number of keys.
    pub fn apply(&mut self, changes: HashMap<Holder, i64>) {
        for (holder, change) in changes {
            // The counts were read from the store, which may disagree with its own rows.
            match self.held(holder).saturating_add_signed(change) {
                0 => self.held.remove(&holder),
                keys => self.held.insert(holder, keys),
            };
        }
    }

    /// Delayed keys are not counted as reclaimable, even if they are due.
    pub fn stats(&self, now: Millis) -> LeaseStats {
        let mut stats = LeaseStats {
            leases: (self.open.len() - self.lapsed(now).count()) as u64,
            ..LeaseStats::default()
        };
        for (&holder, &keys) in &self.held {
            stats.count(holder, keys, |id| self.is_live(id, now));
        }
        stats
    }
}
