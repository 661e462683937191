//! The limit on all filters together.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Debug)]
pub struct MemoryBudget {
    limit: u64,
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
        self.limit - self.used()
    }
}

/// A part of the budget, given back on drop.
pub(super) struct Reservation {
    budget: Arc<MemoryBudget>,
    bytes: AtomicU64,
}

impl Reservation {
    pub fn new(budget: &Arc<MemoryBudget>, bytes: u64) -> Option<Self> {
        let reservation = Self {
            budget: budget.clone(),
            bytes: AtomicU64::new(0),
        };
        reservation.grow(bytes).then_some(reservation)
    }

    pub fn grow(&self, bytes: u64) -> bool {
        let MemoryBudget { limit, used } = &*self.budget;
        let add = |used: u64| used.checked_add(bytes).filter(|sum| sum <= limit);
        let granted = used.fetch_update(Relaxed, Relaxed, add).is_ok();
        if granted {
            self.bytes.fetch_add(bytes, Relaxed);
        }
        granted
    }

    /// Gives back `bytes`, or all that it holds if that is less.
    pub fn shrink(&self, bytes: u64) {
        let less = |held: u64| held.saturating_sub(bytes);
        let held = self.bytes.update(Relaxed, Relaxed, less);
        self.budget.used.fetch_sub(held.min(bytes), Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(u64::MAX);
    }
}
