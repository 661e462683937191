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
    pub requested: bool,
    /// The last overflow, until a filter is built that holds.
    pub overflow: Option<Overflow>,
    /// The rows that the last scan was begun for.
    pub rows_at_scan: Option<u64>,
    /// Keys inserted or removed since then.
    pub changes: AtomicU64,
}

#[derive(Clone, Copy)]
pub(super) struct Overflow {
    /// The filter as it was when it ran out of room.
    pub gauge: Gauge,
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

    pub fn complete(&self) -> Option<&Arc<Generation>> {
        (self.current.as_ref()).filter(|current| !current.filter.has_overflowed())
    }

    /// The bytes that a filter could have in place of this set's present ones.
    pub fn available_bytes(&self) -> u64 {
        let own = self.current.iter().chain(&self.next);
        (self.budget.free()).saturating_add(own.map(|filter| filter.reserved_bytes()).sum())
    }

    /// The filter that a rebuild would make now.
    pub fn plan(&self, rows: u64) -> Option<Layout> {
        let outgrown = match &self.current {
            Some(current) => current.sizing == self.sizing && current.filter.gauge().is_outgrown(),
            None => false,
        };
        // Beyond the size that was asked for, a filter leaves some room for the sets that come later.
        let (available, asked) = (self.available_bytes(), self.sizing.layout.bytes);
        let fair = available - available / 8;
        let available = if asked <= available {
            fair.max(asked)
        } else {
            fair
        };
        if self.sizing.layout.kind == FilterKind::Bitmap && available < EMPTY_BITMAP_BYTES {
            return None;
        }
        let layout = (self.sizing).refit(rows, outgrown || self.overflow.is_some(), available)?;
        // One that cannot stand beside the current filter leaves the set with none while it is
        // built. It takes all the room, so that this happens only once.
        let evicts = outgrown && layout.bytes > self.budget.free();
        let largest = evicts
            .then(|| self.sizing.largest_at_target(available))
            .flatten();
        Some(
            largest
                .filter(|it| it.capacity > layout.capacity)
                .unwrap_or(layout),
        )
    }

    /// Records that no filter could be built. If the current one is from earlier settings, it may
    /// be past the present limit, so it is taken out and returned.
    pub fn give_up(&mut self, gauge: Gauge) -> Option<Arc<Generation>> {
        let in_rebuild = true;
        self.overflow = Some(Overflow { gauge, in_rebuild });
        self.current.take_if(|old| old.sizing != self.sizing)
    }

    pub fn wants_rebuild(&self, rows: u64) -> bool {
        if self.next.is_some() || self.requested {
            return self.next.is_none();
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
        let stale = now.keys > rows + rows / 4 && is_well_past(self.sizing.target_fpr);
        if !stale && !now.is_outgrown() {
            return None;
        }
        let planned = self.plan(rows)?;
        let is_larger =
            |size: fn(&Layout) -> u64| size(&planned) > size(&now.layout) / 10 * 11 + 10;
        let better = match planned.kind {
            FilterKind::Bitmap => false,
            _ if now.layers > 1 || stale && is_well_past(planned.rate(rows)) => true,
            FilterKind::Cuckoo => is_larger(|layout| layout.capacity),
            FilterKind::Bloom | FilterKind::Counting => {
                // With no room to grow, fewer hash functions lower the rate. A filter whose memory
                // was given keeps the shape that was asked for.
                let may_reshape = self.sizing.spec.memory.is_none();
                is_larger(|layout| layout.bytes) || may_reshape && is_well_past(planned.rate(rows))
            }
        };
        better.then_some(planned)
    }

    /// After an overflow, whether enough has changed that another try could end differently.
    fn may_hold(&self, planned: Layout, rows: u64) -> bool {
        let Some(Overflow { gauge, in_rebuild }) = self.overflow else {
            return true;
        };
        if planned.kind == FilterKind::Bitmap {
            let available = self.available_bytes().saturating_sub(EMPTY_BITMAP_BYTES);
            let has_more_memory = available.min(self.sizing.limit) / 5 * 4 > gauge.layout.bytes;
            let fewer_rows = rows < gauge.keys - gauge.keys / 4 && !self.is_as_last_scanned(rows);
            return has_more_memory || fewer_rows;
        }
        !in_rebuild
            || planned.capacity > gauge.layout.capacity
            || self.changes.load(Relaxed) > rows / 4
    }
}
