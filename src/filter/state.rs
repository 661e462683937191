//! A live filter's state, and the policy that decides when a rebuild is worth its scan.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::bitmap::EMPTY_BITMAP_BYTES;
use super::budget::MemoryBudget;
use super::generation::Generation;
use super::kind::Gauge;
use crate::model::sizing::{FilterKind, Layout, Sizing};

/// Stale keys call for a rebuild once the rate is this many times both the target and what a fresh
/// filter would have.
const STALE_RATE_FACTOR: f64 = 1.5;

pub(super) struct FilterState {
    pub sizing: Sizing,
    pub budget: Arc<MemoryBudget>,
    /// Covers every stored row, unless it has just overflowed.
    pub current: Option<Arc<Generation>>,
    /// Being filled by a scan or a saved filter, and by every insert.
    pub next: Option<Arc<Generation>>,
    /// Whether a rebuild has been asked for, whatever the policy says.
    pub requested: bool,
    /// The last overflow, until a rebuild ends without one.
    pub overflow: Option<Overflow>,
    /// The rows that the last scan was begun for.
    pub rows_at_scan: Option<u64>,
    /// Keys inserted or removed since then.
    pub changes: AtomicU64,
}

#[derive(Clone, Copy)]
pub(super) struct Overflow {
    /// The filter as it was when it overflowed.
    pub gauge: Gauge,
    /// Whether the filter overflowed while it was being built, and so never became current.
    pub in_rebuild: bool,
}

impl FilterState {
    pub fn new(sizing: Sizing, budget: &Arc<MemoryBudget>) -> Self {
        Self {
            sizing,
            budget: budget.clone(),
            current: None,
            next: None,
            requested: false,
            overflow: None,
            rows_at_scan: None,
            changes: AtomicU64::new(0),
        }
    }

    /// The current filter, if it covers every stored row.
    pub fn complete(&self) -> Option<&Arc<Generation>> {
        let current = self.current.as_ref()?;
        debug_assert!(
            !self.is_next(current),
            "a filter that is still being filled is not complete"
        );
        if current.filter.has_overflowed() {
            return None;
        }
        Some(current)
    }

    pub fn is_next(&self, generation: &Arc<Generation>) -> bool {
        self.next
            .as_ref()
            .is_some_and(|next| Arc::ptr_eq(next, generation))
    }

    /// The current filter and the next, as far as they exist.
    pub fn generations(&self) -> impl Iterator<Item = &Arc<Generation>> {
        self.current.iter().chain(&self.next)
    }

    /// The bytes that a filter could have in place of this set's present ones.
    pub fn available_bytes(&self) -> u64 {
        let free = self.budget.free();
        let own = self.generations().map(|own| own.reserved_bytes()).sum();
        free.saturating_add(own)
    }

    /// The filter that a rebuild would make now, or `None` if none fits.
    pub fn plan(&self, rows: u64) -> Option<Layout> {
        let outgrown = match &self.current {
            Some(current) => current.sizing == self.sizing && current.filter.gauge().is_outgrown(),
            None => false,
        };
        let allowance = self.allowance();
        if self.sizing.layout.kind == FilterKind::Bitmap && allowance < EMPTY_BITMAP_BYTES {
            return None;
        }
        let layout = self
            .sizing
            .refit(rows, outgrown || self.overflow.is_some(), allowance)?;

        // A filter that cannot stand beside the current one leaves the set with none while it is
        // built. It takes the whole allowance, so that this happens only once.
        let evicts_current = outgrown && layout.bytes > self.budget.free();
        if evicts_current
            && let Some(largest) = self.sizing.largest_at_target(allowance)
            && largest.capacity > layout.capacity
        {
            return Some(largest);
        }
        Some(layout)
    }

    /// The most bytes that a rebuild may take. Beyond the size that was asked for, a filter leaves
    /// an eighth of the available memory for the sets that come later.
    fn allowance(&self) -> u64 {
        let available = self.available_bytes();
        let asked = self.sizing.layout.bytes;
        let fair = available - available / 8;
        if asked <= available {
            fair.max(asked)
        } else {
            fair
        }
    }

    /// Records that no filter could be built. If the current one is from earlier settings, it may
    /// be past the present limit, so it is taken out and returned.
    pub fn give_up(&mut self, gauge: Gauge) -> Option<Arc<Generation>> {
        self.overflow = Some(Overflow {
            gauge,
            in_rebuild: true,
        });
        self.current.take_if(|old| old.sizing != self.sizing)
    }

    pub fn wants_rebuild(&self, rows: u64) -> bool {
        if self.next.is_some() {
            return false;
        }
        if self.requested {
            return true;
        }
        let planned = match self.complete() {
            None => self.plan(rows),
            Some(_) if self.is_as_last_scanned(rows) => None,
            Some(current) => self.improvement(current.filter.gauge(), rows),
        };
        planned.is_some_and(|planned| self.may_hold(planned, rows))
    }

    fn is_as_last_scanned(&self, rows: u64) -> bool {
        self.rows_at_scan == Some(rows) && self.changes.load(Relaxed) == 0
    }

    /// The filter that a rebuild would make, if it is clearly better than the present one.
    fn improvement(&self, now: Gauge, rows: u64) -> Option<Layout> {
        let is_well_past = |rate: f64| now.estimated_fpr > STALE_RATE_FACTOR * rate;
        // The filter still counts keys that have no row, and they cost it its rate.
        let is_stale = now.keys > rows + rows / 4 && is_well_past(self.sizing.target_fpr);
        if !is_stale && !now.is_outgrown() {
            return None;
        }

        let planned = self.plan(rows)?;
        let lowers_rate = || is_well_past(planned.rate(rows));
        let is_better = match planned.kind {
            FilterKind::Bitmap => false,
            _ if now.layers > 1 || (is_stale && lowers_rate()) => true,
            FilterKind::Cuckoo => is_clearly_larger(planned.capacity, now.layout.capacity),
            FilterKind::Bloom | FilterKind::Counting => {
                // With no memory to grow into, fewer hash functions lower the rate. A filter whose
                // memory was given keeps the shape that was asked for.
                let may_reshape = self.sizing.spec.memory.is_none();
                is_clearly_larger(planned.bytes, now.layout.bytes) || (may_reshape && lowers_rate())
            }
        };
        if is_better { Some(planned) } else { None }
    }

    /// After an overflow, whether enough has changed that another try could end differently.
    fn may_hold(&self, planned: Layout, rows: u64) -> bool {
        let Some(Overflow { gauge, in_rebuild }) = self.overflow else {
            return true;
        };
        if planned.kind == FilterKind::Bitmap {
            // A bitmap needs a quarter more memory than it had, or a quarter fewer rows.
            let for_chunks = self.available_bytes().saturating_sub(EMPTY_BITMAP_BYTES);
            let has_more_memory = for_chunks.min(self.sizing.limit) / 5 * 4 > gauge.layout.bytes;
            let has_fewer_rows =
                rows < gauge.keys - gauge.keys / 4 && !self.is_as_last_scanned(rows);
            return has_more_memory || has_fewer_rows;
        }
        // After a failed rebuild, the next needs a larger filter, or a quarter of the rows changed.
        !in_rebuild
            || planned.capacity > gauge.layout.capacity
            || self.changes.load(Relaxed) > rows / 4
    }
}

/// Whether `planned` is more than a tenth above `present`. The 10 makes up for rounding down.
fn is_clearly_larger(planned: u64, present: u64) -> bool {
    planned > present / 10 * 11 + 10
}
