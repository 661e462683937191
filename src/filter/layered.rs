//! A Bloom filter that grows: a full layer is frozen as history, and a larger one takes new keys.

use std::io::{self, Read, Write};
use std::sync::Arc;

use parking_lot::RwLock;

use super::bloom::Bloom;
use super::budget::MemoryBudget;
use super::kind::{Filter, Gauge, Layer};
use crate::model::sizing::Sizing;

/// Each layer doubles the capacity, so memory runs out long before this many.
pub(super) const MAX_LAYERS: usize = 48;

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

    /// Inserts as many keys as the newest layer has room for, and returns how many, with the number
    /// of layers.
    fn fill_newest(&self, hashes: &[u64]) -> (usize, usize) {
        let layers = self.layers.read();
        let newest = &layers[layers.len() - 1];
        // Threads that race see the same room, so each takes a small part of the layer at a time.
        let step = newest
            .spare_capacity()
            .min(newest.layout().capacity / 32 + 1);
        let taken = step.min(hashes.len() as u64) as usize;
        if taken > 0 {
            newest.insert(&hashes[..taken]);
        }
        (taken, layers.len())
    }

    /// Whether there are more than `full` layers afterwards.
    fn grow(&self, full: usize) -> bool {
        let layers = self.layers.upgradable_read();
        if layers.len() > full {
            return true;
        }
        let all = gauge(&layers).layout;
        let layer = (self.sizing.next_layer(full, all.capacity))
            .filter(|layout| full < MAX_LAYERS && all.bytes + layout.bytes <= self.sizing.limit)
            .and_then(|layout| Bloom::new(layout, &self.budget));
        let Some(layer) = layer else { return false };
        parking_lot::RwLockUpgradableReadGuard::upgrade(layers).push(Arc::new(layer));
        true
    }

    /// The layers, free of the lock, for work that does I/O.
    fn list(&self) -> Vec<Arc<Bloom>> {
        self.layers.read().clone()
    }
}

fn gauge(layers: &[Arc<Bloom>]) -> Gauge {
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
            let (taken, layers) = self.fill_newest(hashes);
            if taken == 0 && !self.grow(layers) {
                // With no memory to grow into, the rate rises instead.
                return self.layers.read()[layers - 1].insert(hashes);
            }
            hashes = &hashes[taken..];
        }
    }

    /// Other keys may share the bits, so they stay, and the key goes on counting as a stale one.
    fn remove(&self, _: &[u64]) {}

    fn gauge(&self) -> Gauge {
        gauge(&self.layers.read())
    }

    fn layers(&self) -> Vec<Layer> {
        self.list().iter().flat_map(|one| one.layers()).collect()
    }

    fn save(&self, layers: &[Layer], to: &mut dyn Write) -> io::Result<()> {
        (self.list().iter().zip(layers.chunks(1))).try_for_each(|(one, layer)| one.save(layer, to))
    }

    fn merge(&self, layers: &[Layer], from: &mut dyn Read) -> io::Result<()> {
        (self.list().iter().zip(layers.chunks(1)))
            .try_for_each(|(one, layer)| one.merge(layer, from))
    }
}
