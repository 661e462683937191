//! The limit on all filters together.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Debug)]
pub struct MemoryBudget {
    limit: u64,
    /// The sum of all reservations, which is never more than `limit`.
    used: AtomicU64,
}

impl MemoryBudget {
    pub fn new(limit: u64) -> Arc<Self> {
        let used = AtomicU64::new(0);
        Arc::new(Self { limit, used })
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub(super) fn free(&self) -> u64 {
        let used = self.used();
        debug_assert!(used <= self.limit, "the free memory never goes below zero");
        self.limit - used
    }
}

/// A part of the budget, given back on drop.
pub(super) struct Reservation {
    budget: Arc<MemoryBudget>,
    bytes: AtomicU64,
}

impl Reservation {
    /// `None` if the budget has less than `bytes` free.
    pub fn new(budget: &Arc<MemoryBudget>, bytes: u64) -> Option<Self> {
        let reservation = Self {
            budget: budget.clone(),
            bytes: AtomicU64::new(0),
        };
        if reservation.grow(bytes) {
            Some(reservation)
        } else {
            None
        }
    }

    /// Takes `bytes` more from the budget, or takes nothing and returns false.
    pub fn grow(&self, bytes: u64) -> bool {
        let MemoryBudget { limit, used } = &*self.budget;
        let add = |used: u64| used.checked_add(bytes).filter(|sum| sum <= limit);
        let granted = used.fetch_update(Relaxed, Relaxed, add).is_ok();
        if granted {
            self.bytes.fetch_add(bytes, Relaxed);
        }
        granted
    }

    /// Gives back `bytes`, or the whole reservation if that is less. A bitmap that has overflowed
    /// may give back growth that it was refused.
    pub fn shrink(&self, bytes: u64) {
        let less = |held: u64| held.saturating_sub(bytes);
        let held_before = self.bytes.update(Relaxed, Relaxed, less);
        let returned = held_before.min(bytes);
        let used_before = self.budget.used.fetch_sub(returned, Relaxed);
        debug_assert!(
            used_before >= returned,
            "the used memory never goes below zero"
        );
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(u64::MAX);
    }
}
