//! What one transaction does to a set's counts, holders and filter.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::engine::embedded::schema::{Counts, Place, StoredRow};
use crate::engine::embedded::state::SetState;
use crate::model::Holder;
use crate::util::Millis;

pub struct TxnDelta {
    pub set: Arc<SetState>,
    /// The counts as they will be after the commit.
    pub counts: Counts,
    /// The change in the number of rows that expire at each time.
    pub expiring_at: BTreeMap<Millis, i64>,
    /// The change in each holder's number of keys.
    pub held: HashMap<Holder, i64>,
    /// For holders with turns, the earliest that a key was given.
    first_turns: HashMap<Holder, Millis>,
    /// The hashes to add to the filter.
    pub inserted: Vec<u64>,
    /// The hashes to take out of the filter.
    pub removed: Vec<u64>,
}

impl TxnDelta {
    pub fn new(set: &Arc<SetState>) -> Self {
        Self {
            set: set.clone(),
            counts: set.counts(),
            expiring_at: BTreeMap::new(),
            held: HashMap::new(),
            first_turns: HashMap::new(),
            inserted: Vec::new(),
            removed: Vec::new(),
        }
    }

    /// Adds a row to the counts if `change` is 1, and takes it out if it is -1. See [`Counts`] for
    /// why they saturate.
    #[inline]
    pub fn count(&mut self, stored: &StoredRow, change: i64) {
        self.counts.rows = self.counts.rows.saturating_add_signed(change);
        if let Some(time) = stored.expiry() {
            self.count_expiry(time, change);
        }
        if let Some(Place { holder, turn }) = stored.place {
            *self.held.entry(holder).or_default() += change;
            if change > 0 && holder.has_turns() {
                let first = self.first_turns.entry(holder).or_insert(turn);
                *first = turn.min(*first);
            }
        }
    }

    #[inline]
    pub fn count_expiry(&mut self, time: Millis, change: i64) {
        let count = if time <= self.counts.folded_through {
            &mut self.counts.expired
        } else {
            *self.expiring_at.entry(time).or_default() += change;
            self.counts.next_expiry = self.counts.next_expiry.min(time);
            if time <= self.counts.tallied_through {
                self.counts.tallied = self.counts.tallied.saturating_add_signed(change);
            }
            &mut self.counts.expiring
        };
        *count = count.saturating_add_signed(change);
    }

    /// Removals reach the filter after inserts, whatever their order here. So a key that is deleted
    /// and claimed again must do neither, or a bitmap would lose it.
    pub fn cancel_opposites(&mut self) {
        if self.inserted.is_empty() || self.removed.is_empty() {
            return;
        }
        let mut removals = HashMap::<u64, usize>::new();
        for hash in self.removed.drain(..) {
            *removals.entry(hash).or_default() += 1;
        }
        self.inserted.retain(|hash| match removals.get_mut(hash) {
            Some(left) if *left > 0 => {
                *left -= 1;
                false
            }
            _ => true,
        });
        for (hash, left) in removals {
            self.removed.extend(std::iter::repeat_n(hash, left));
        }
    }

    /// Whether the filter lets through every row that the transaction adds. A set that has been
    /// swept is not checked, because a sweep removes keys from the filter beside the writer.
    fn is_in_filter(&self) -> bool {
        if self.counts.swept_through > 0 {
            return true;
        }
        let maybe = self.set.filter.contains(&self.inserted);
        maybe.is_none_or(|maybe| !maybe.contains(&false))
    }

    /// Brings the set's state in memory up to date with the commit.
    pub fn apply(self) {
        debug_assert!(
            self.is_in_filter(),
            "keys enter the filter before their commit"
        );
        *self.set.counts.lock() = self.counts;
        if !self.removed.is_empty() {
            self.set.filter.remove(&self.removed);
        }
        if !self.held.is_empty() {
            // Under one lock, so that nobody sees new keys counted behind a head that hides them.
            let mut holders = self.set.holders.lock();
            holders.apply(self.held);
            self.set.queue.record_turns(self.first_turns);
        }
    }
}
