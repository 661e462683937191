//! One build of a set's filter, of whichever kind.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::bitmap::{Bitmap, EMPTY_BITMAP_BYTES};
use super::bloom::Counting;
use super::budget::MemoryBudget;
use super::cuckoo::Cuckoo;
use super::kind::{Filter, Layer};
use super::layered::Layered;
use crate::model::sizing::{FilterKind, Layout, Sizing};

pub(super) struct Generation {
    /// The sizing that the filter was built for. The set's spec may have changed since.
    pub sizing: Sizing,
    pub filter: Box<dyn Filter>,
    /// The rows that a scan has fed to the filter so far, or the bytes read from a saved filter.
    pub work_done: AtomicU64,
    /// What `work_done` is expected to reach.
    pub work: u64,
}

impl Generation {
    /// An empty filter with these layers, or `None` if there is no memory for it.
    pub fn new(
        sizing: Sizing,
        layers: &[Layer],
        work: u64,
        seed: u64,
        budget: &Arc<MemoryBudget>,
    ) -> Option<Arc<Self>> {
        let layout = layers.first()?.layout;
        let filter: Box<dyn Filter> = match layout.kind {
            FilterKind::Bloom => Box::new(Layered::new(layers, sizing, budget)?),
            FilterKind::Counting => Box::new(Counting::new(layout, budget)?),
            FilterKind::Cuckoo => Box::new(Cuckoo::new(layout, budget)?),
            FilterKind::Bitmap => Box::new(Bitmap::new(layout, seed, sizing.limit, budget)?),
        };
        Some(Arc::new(Self {
            sizing,
            filter,
            work_done: AtomicU64::new(0),
            work,
        }))
    }

    /// How much of the budget the filter holds.
    pub fn reserved_bytes(&self) -> u64 {
        let layout = self.layout();
        if layout.kind == FilterKind::Bitmap {
            layout.bytes + EMPTY_BITMAP_BYTES
        } else {
            layout.bytes
        }
    }

    pub fn layout(&self) -> Layout {
        self.filter.gauge().layout
    }

    /// The share of the work of filling the filter that is done, from 0 to 1.
    pub fn progress(&self) -> f64 {
        let done = self.work_done.load(Relaxed);
        (done as f64 / self.work.max(1) as f64).min(1.0)
    }
}
