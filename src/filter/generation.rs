//! One build of a set's filter, of whichever kind.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::bitmap::{Bitmap, EMPTY_BITMAP_BYTES};
use super::bloom::Counting;
use super::budget::MemoryBudget;
use super::cuckoo::Cuckoo;
use super::kind::{Filter, Layer};
use super::layered::Layered;
use crate::model::sizing::{FilterKind, Layout, Sizing};

pub(super) struct Generation {
    /// What it was built for; the set's spec may have changed since.
    pub sizing: Sizing,
    pub filter: Box<dyn Filter>,
    /// The rows that a scan has fed it, or the bytes that a saved filter has.
    pub work_done: AtomicU64,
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

    /// What it holds of the budget.
    pub fn reserved_bytes(&self) -> u64 {
        match self.layout() {
            Layout {
                kind: FilterKind::Bitmap,
                bytes,
                ..
            } => bytes + EMPTY_BITMAP_BYTES,
            layout => layout.bytes,
        }
    }

    pub fn layout(&self) -> Layout {
        self.filter.gauge().layout
    }
}
