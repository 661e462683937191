//! One set's filter through its whole life: growth, overflow, rebuilds and saved filters.
//!
//! An insert holds the state's read lock throughout, and a swap takes the write lock. So every
//! insert either ends before a rebuild begins or reaches the next filter too.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;

use super::budget::MemoryBudget;
use super::generation::Generation;
use super::kind::{Gauge, Layer};
use super::pages::SMALL_PAGE;
use super::rebuild::Rebuild;
use super::saved::{self, Header, OVER_BUDGET, SavedIdentity, unusable};
use super::state::{FilterState, Overflow};
use super::stats::FilterStats;
use crate::model::sizing::{FilterKind, FilterSpec, Layout, Sizing};
use crate::util::Size;
use crate::{Error, Result};

pub struct LiveFilter {
    state: Arc<RwLock<FilterState>>,
    seed: u64,
}

impl LiveFilter {
    /// A complete and empty filter, for a new set. Fails with `Invalid`, naming the field, if the
    /// spec is senseless or does not fit the budget.
    pub fn new(spec: FilterSpec, seed: u64, budget: &Arc<MemoryBudget>) -> Result<Self> {
        let sizing = Sizing::of(spec)?;
        let filter = Self::incomplete(spec, seed, budget);
        let mut state = filter.state.write();
        let Some(current) = filter.allocate(&state, sizing.layout, 0) else {
            return Err(too_large(&sizing, &state));
        };
        state.current = Some(current);
        drop(state);
        Ok(filter)
    }

    /// A filter for a stored set at start-up. It wants a rebuild, which makes the best filter that
    /// fits. A senseless stored spec gives way to the default one.
    pub fn incomplete(spec: FilterSpec, seed: u64, budget: &Arc<MemoryBudget>) -> Self {
        let state = FilterState::new(Sizing::of(spec).unwrap_or_default(), budget);
        let state = Arc::new(RwLock::new(state));
        Self { state, seed }
    }

    /// Whether each hash may be present, or `None` while the filter is incomplete.
    pub fn contains(&self, hashes: &[u64]) -> Option<Vec<bool>> {
        let state = self.state.read();
        let current = state.current.as_ref()?;
        debug_assert!(
            !state.is_next(current),
            "a filter that is still being filled never answers"
        );

        let mut present = vec![false; hashes.len()];
        current.filter.contains(hashes, &mut present);
        // This test must follow the probes, as an insert may overflow the filter during them.
        if current.filter.has_overflowed() {
            return None;
        }
        Some(present)
    }

    /// Adds to the current filter and the next. Call it for every new row, even one that the filter
    /// seems to hold already.
    pub fn insert(&self, hashes: &[u64]) {
        let state = self.state.read();
        state.changes.fetch_add(hashes.len() as u64, Relaxed);
        for generation in state.generations() {
            generation.filter.insert(hashes);
        }
        let has_overflowed = state.current.is_some() && state.complete().is_none();
        if has_overflowed {
            drop(state);
            self.drop_overflowed();
        }
    }

    /// Removes the keys of rows that have been durably deleted. The next filter may not hold them
    /// yet, so it is left alone. The caller orders this against the beginning and the finish of a
    /// rebuild, and before any later insert of the same key, as a bitmap does not count repeats.
    pub fn remove(&self, hashes: &[u64]) {
        let state = self.state.read();
        state.changes.fetch_add(hashes.len() as u64, Relaxed);
        if let Some(current) = state.complete() {
            current.filter.remove(hashes);
        }
    }

    /// Makes the filter incomplete until the next rebuild, and abandons one under way.
    pub fn invalidate(&self) {
        let mut state = self.state.write();
        let retired = [state.current.take(), state.next.take()];
        // Unmapping a large filter takes a while, so it happens outside the lock.
        drop(state);
        drop(retired);
    }

    pub fn is_complete(&self) -> bool {
        self.state.read().complete().is_some()
    }

    /// Whether the filter is complete, and has a row for each page. An emptier filter is quicker to
    /// rebuild than to load.
    pub fn is_worth_saving(&self, rows: u64) -> bool {
        let state = self.state.read();
        state
            .complete()
            .is_some_and(|current| rows > current.layout().bytes / SMALL_PAGE)
    }

    /// The filter's size, if it is a complete Bloom filter. Only that kind is still right after it
    /// has been saved during inserts and removals, and has then been given some keys twice.
    pub fn bloom_bytes(&self) -> Option<u64> {
        let layout = self.state.read().complete()?.layout();
        match layout.kind {
            FilterKind::Bloom => Some(layout.bytes),
            _ => None,
        }
    }

    /// Whether `spec` makes sense and fits in place of the present filter. Changes nothing.
    pub fn check_spec(&self, spec: FilterSpec) -> Result<()> {
        let sizing = Sizing::of(spec)?;
        let state = self.state.read();
        if sizing != state.sizing && sizing.layout.bytes > state.available_bytes() {
            return Err(too_large(&sizing, &state));
        }
        Ok(())
    }

    /// Requests a rebuild if `spec` differs from the present one. The old filter serves until then.
    pub fn set_spec(&self, spec: FilterSpec) {
        let sizing = Sizing::of(spec).unwrap_or_default();
        let mut state = self.state.write();
        if sizing != state.sizing {
            state.sizing = sizing;
            state.requested = true;
            state.overflow = None;
        }
    }

    pub fn request_rebuild(&self) {
        self.state.write().requested = true;
    }

    /// Whether to begin a rebuild now. `rows` counts expired rows too. This is cheap to ask.
    pub fn wants_rebuild(&self, rows: u64) -> bool {
        self.state.read().wants_rebuild(rows)
    }

    /// Allocates the next filter, which `insert` feeds from now on. If the budget cannot hold both,
    /// the current one goes first. `None` if a rebuild is under way or nothing fits.
    pub fn begin_rebuild(&self, rows: u64) -> Option<Rebuild> {
        let mut state = self.state.write();
        if state.next.is_some() {
            return None;
        }
        let requested = std::mem::take(&mut state.requested);
        state.rows_at_scan = Some(rows);
        *state.changes.get_mut() = 0;

        let Some(layout) = state.plan(rows) else {
            // A filter from earlier settings may be past the present limit, so it cannot stay.
            let sizing = state.sizing;
            state.current.take_if(|old| old.sizing != sizing);
            return None;
        };

        // A bitmap takes its memory as it fills. Allow it a quarter more than the current filter
        // has.
        let needed = match (&state.current, layout.kind) {
            (Some(current), FilterKind::Bitmap) => current.reserved_bytes() / 4 * 5,
            _ => layout.bytes,
        };
        if needed > state.budget.free() {
            state.current = None;
        }

        let Some(next) = self.allocate(&state, layout, rows) else {
            state.give_up(Gauge::empty(layout));
            return None;
        };
        Some(self.begin(&mut state, next, None, requested))
    }

    /// Swaps the rebuilt filter in. False if it was abandoned, has overflowed or was never loaded.
    pub fn finish_rebuild(&self, rebuild: Rebuild) -> bool {
        rebuild.finish()
    }

    /// While no filter is complete, the sizes are those of the coming one and the rate is 1.
    pub fn stats(&self, rows: u64) -> FilterStats {
        let state = self.state.read();
        let complete = state.complete();
        let (sizing, gauge) = match complete.or(state.next.as_ref()) {
            Some(generation) => (generation.sizing, generation.filter.gauge()),
            None => {
                let planned = state.plan(rows).unwrap_or(state.sizing.layout);
                (state.sizing, Gauge::empty(planned))
            }
        };
        let layout = gauge.layout;
        let is_allocated = complete.is_some() || state.next.is_some();

        let mut stats = FilterStats {
            filter: layout.kind,
            m: None,
            k: None,
            fingerprint_bits: None,
            capacity: layout.capacity,
            target_fpr: sizing.target_fpr,
            estimated_fpr: if complete.is_some() {
                gauge.estimated_fpr
            } else {
                1.0
            },
            fill_ratio: gauge.fill_ratio,
            memory_bytes: if is_allocated { layout.bytes } else { 0 },
            shards: layout.shards,
            layers: gauge.layers,
            filter_complete: complete.is_some(),
            rebuilding: state.next.is_some() || state.wants_rebuild(rows),
            rebuild_progress: state.next.as_ref().map(|next| next.progress()),
        };
        match layout.kind {
            FilterKind::Bloom | FilterKind::Counting => {
                stats.m = Some(layout.m());
                stats.k = Some(layout.k);
            }
            FilterKind::Cuckoo => {
                stats.m = Some(layout.m());
                stats.fingerprint_bits = Some(layout.k);
            }
            FilterKind::Bitmap => {}
        }
        stats
    }

    /// Streams a checksummed saved filter that is tied to `nonce`. Writes nothing and returns false
    /// if the filter is incomplete. A key inserted after this call begins may be missing from it.
    pub fn save(&self, nonce: u64, to: &mut dyn Write) -> io::Result<bool> {
        let Some(current) = self.state.read().complete().cloned() else {
            return Ok(false);
        };
        saved::save(self.identity(nonce, &current.sizing), &current, to)?;
        Ok(true)
    }

    /// Reads a saved filter's header and makes its layout the next filter, which `insert` feeds
    /// from now on. [`Rebuild::load`] and [`Self::finish_rebuild`] do the rest.
    pub fn begin_load(&self, nonce: u64, from: &mut dyn Read) -> Result<Rebuild> {
        let sizing = self.state.read().sizing;
        let header =
            Header::read(self.identity(nonce, &sizing), &sizing, from).map_err(unusable)?;

        let mut state = self.state.write();
        if state.next.is_some() {
            return Err(unusable("a rebuild is under way"));
        }
        let work = header.table_bytes();
        let next = Generation::new(sizing, &header.layers, work, self.seed, &state.budget)
            .ok_or_else(|| unusable(OVER_BUDGET))?;
        Ok(self.begin(&mut state, next, Some(header), false))
    }

    fn begin(
        &self,
        state: &mut FilterState,
        generation: Arc<Generation>,
        header: Option<Header>,
        requested: bool,
    ) -> Rebuild {
        assert!(
            state.next.is_none(),
            "only one rebuild is under way at a time"
        );
        state.next = Some(generation.clone());
        Rebuild {
            state: self.state.clone(),
            generation,
            header,
            requested,
        }
    }

    fn allocate(&self, state: &FilterState, layout: Layout, rows: u64) -> Option<Arc<Generation>> {
        let layers = [Layer { layout, keys: 0 }];
        Generation::new(state.sizing, &layers, rows, self.seed, &state.budget)
    }

    fn identity(&self, nonce: u64, sizing: &Sizing) -> SavedIdentity {
        SavedIdentity {
            nonce,
            seed: self.seed,
            spec: sizing.spec,
        }
    }

    #[cold]
    fn drop_overflowed(&self) {
        let mut state = self.state.write();
        let retired = state.current.take_if(|old| old.filter.has_overflowed());
        if let Some(old) = &retired
            && old.sizing == state.sizing
        {
            state.overflow = Some(Overflow {
                gauge: old.filter.gauge(),
                in_rebuild: false,
            });
        }
        // The filter is unmapped outside the lock.
        drop(state);
        drop(retired);
    }
}

fn too_large(sizing: &Sizing, state: &FilterState) -> Error {
    let spec = sizing.spec;
    let is_sized_by_rate = spec.memory.is_none() || (spec.capacity.is_some() && spec.fpr.is_some());
    let (cause, remedy) = if is_sized_by_rate {
        ("`capacity` and `fpr` ask", "lower `capacity`, raise `fpr`")
    } else {
        ("`memory` asks", "lower `memory`")
    };
    Error::Invalid(format!(
        "{cause} for a filter of {}, but {} of the {} for all filters is free: {remedy}, or raise \
         the server's `total_filter_memory`",
        Size(sizing.layout.bytes),
        Size(state.available_bytes()),
        Size(state.budget.limit()),
    ))
}
