//! A Bloom filter that grows: a full layer is frozen as history, and a larger one takes new keys.

use std::io::{self, Read, Write};
use std::sync::Arc;

use parking_lot::{RwLock, RwLockUpgradableReadGuard};

use super::bloom::Bloom;
use super::budget::MemoryBudget;
use super::kind::{Filter, Gauge, Layer};
use crate::model::sizing::Sizing;

/// Each layer doubles the capacity, so memory runs out long before this many.
pub(super) const MAX_LAYERS: usize = 48;

/// Threads that race see the same spare capacity, so each fills a layer in at least this many
/// steps.
const STEPS_PER_LAYER: u64 = 32;

/// What [`Layered::fill_newest`] did.
struct Filled {
    /// How many of the keys were inserted.
    keys: usize,
    /// How many layers there were.
    layers: usize,
}

pub(super) struct Layered {
    /// Oldest first, never empty, and only ever added to.
    layers: RwLock<Vec<Arc<Bloom>>>,
    sizing: Sizing,
    budget: Arc<MemoryBudget>,
}

impl Layered {
    pub fn new(layers: &[Layer], sizing: Sizing, budget: &Arc<MemoryBudget>) -> Option<Self> {
        let allocate = |layer: &Layer| Bloom::new(layer.layout, budget).map(Arc::new);
        Some(Self {
            layers: RwLock::new(layers.iter().map(allocate).collect::<Option<_>>()?),
            sizing,
            budget: budget.clone(),
        })
    }

    /// Inserts the first of the keys into the newest layer, or none if that layer is full.
    fn fill_newest(&self, hashes: &[u64]) -> Filled {
        let layers = self.layers.read();
        let newest = &layers[layers.len() - 1];
        let step = newest.layout().capacity / STEPS_PER_LAYER + 1;
        let keys = newest.spare_capacity().min(step).min(hashes.len() as u64) as usize;
        if keys > 0 {
            newest.insert(&hashes[..keys]);
        }
        Filled {
            keys,
            layers: layers.len(),
        }
    }

    /// Adds a layer after the first `full_layers`, unless another thread has. Returns false if no
    /// further layer fits.
    fn grow(&self, full_layers: usize) -> bool {
        let layers = self.layers.upgradable_read();
        if layers.len() > full_layers {
            return true;
        }

        let all = combined_gauge(&layers).layout;
        let Some(layout) = self.sizing.next_layer(full_layers, all.capacity) else {
            return false;
        };
        if full_layers >= MAX_LAYERS || all.bytes + layout.bytes > self.sizing.limit {
            return false;
        }
        let Some(layer) = Bloom::new(layout, &self.budget) else {
            return false;
        };
        RwLockUpgradableReadGuard::upgrade(layers).push(Arc::new(layer));
        true
    }

    /// A copy of the list of layers, so that I/O can be done without its lock.
    fn list(&self) -> Vec<Arc<Bloom>> {
        self.layers.read().clone()
    }
}

fn combined_gauge(layers: &[Arc<Bloom>]) -> Gauge {
    let mut all = layers[layers.len() - 1].gauge();
    for older in layers[..layers.len() - 1].iter().map(|layer| layer.gauge()) {
        let share = older.layout.bytes as f64 / (all.layout.bytes + older.layout.bytes) as f64;
        all.fill_ratio += (older.fill_ratio - all.fill_ratio) * share;
        all.estimated_fpr += older.estimated_fpr * (1.0 - all.estimated_fpr);
        all.layout.bytes += older.layout.bytes;
        all.layout.capacity += older.layout.capacity;
        all.keys = all.keys.saturating_add(older.keys);
        all.layers += 1;
    }
    all
}

impl Filter for Layered {
    fn contains(&self, hashes: &[u64], present: &mut [bool]) {
        for layer in self.layers.read().iter().rev() {
            layer.contains(hashes, present);
        }
    }

    fn insert(&self, mut hashes: &[u64]) {
        while !hashes.is_empty() {
            let filled = self.fill_newest(hashes);
            if filled.keys == 0 && !self.grow(filled.layers) {
                // With no memory to grow into, the false positive rate rises instead.
                self.layers.read()[filled.layers - 1].insert(hashes);
                return;
            }
            hashes = &hashes[filled.keys..];
        }
    }

    /// Other keys may share the bits, so they stay, and the key goes on counting as a stale one.
    fn remove(&self, _: &[u64]) {}

    fn gauge(&self) -> Gauge {
        combined_gauge(&self.layers.read())
    }

    fn layers(&self) -> Vec<Layer> {
        self.list().iter().flat_map(|one| one.layers()).collect()
    }

    /// Leaves out any layer that has been added since `layers` was taken.
    fn save(&self, layers: &[Layer], to: &mut dyn Write) -> io::Result<()> {
        let blooms = self.list();
        assert!(
            blooms.len() >= layers.len(),
            "the body has every layer that the header lists"
        );
        for (bloom, &layer) in blooms.iter().zip(layers) {
            bloom.save(&[layer], to)?;
        }
        Ok(())
    }

    fn merge(&self, layers: &[Layer], from: &mut dyn Read) -> io::Result<()> {
        let blooms = self.list();
        assert!(
            blooms.len() >= layers.len(),
            "the filter was built with every saved layer"
        );
        for (bloom, &layer) in blooms.iter().zip(layers) {
            bloom.merge(&[layer], from)?;
        }
        Ok(())
    }
}
