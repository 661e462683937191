//! What one transaction does to a set's counts, holders and filter.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::engine::embedded::schema::{Counts, Place, StoredRow};
use crate::engine::embedded::state::SetState;
use crate::model::Holder;
use crate::util::Millis;

pub struct TxnDelta {
    pub set: Arc<SetState>,
    pub counts: Counts,
    pub expiring_at: BTreeMap<Millis, i64>,
    pub held: HashMap<Holder, i64>,
    /// For holders with turns, the earliest that a key was given.
    first_turns: HashMap<Holder, Millis>,
    pub inserted: Vec<u64>,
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
        self.removed
            .drain(..)
            .for_each(|hash| *removals.entry(hash).or_default() += 1);
        self.inserted.retain(|hash| {
            let opposite = removals.get_mut(hash).filter(|left| **left > 0);
            opposite.map(|left| *left -= 1).is_none()
        });
        for (hash, left) in removals {
            self.removed.extend(std::iter::repeat_n(hash, left));
        }
    }

    pub fn apply(self) {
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
