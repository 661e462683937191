//! What the four kinds of filter have in common.

use std::io::{self, Read, Write};

use crate::model::sizing::Layout;

/// One layer as a saved filter's header lists it. Only a Bloom filter has more than one.
#[derive(Debug, Clone, Copy)]
pub(super) struct Layer {
    pub layout: Layout,
    pub keys: u64,
}

/// A filter's present state, from counters that are kept as it changes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Gauge {
    /// The newest layer's layout, with the capacity and bytes of all layers.
    pub layout: Layout,
    pub layers: u32,
    /// Inserts, less the removals that took effect.
    pub keys: u64,
    pub fill_ratio: f64,
    pub estimated_fpr: f64,
}

impl Gauge {
    pub fn empty(layout: Layout) -> Self {
        Self {
            layout,
            layers: 1,
            keys: 0,
            fill_ratio: 0.0,
            estimated_fpr: 0.0,
        }
    }

    pub fn is_outgrown(&self) -> bool {
        self.layers > 1 || self.keys > self.layout.capacity
    }
}

pub(super) trait Filter: Send + Sync {
    /// Sets `present[i]` where `hashes[i]` may be present, and never clears one.
    fn contains(&self, hashes: &[u64], present: &mut [bool]);

    fn insert(&self, hashes: &[u64]);

    /// Each hash must have been inserted more often than it was removed.
    fn remove(&self, hashes: &[u64]);

    /// Whether a key has been dropped for lack of a slot or of memory. This turns true before
    /// `contains` can miss the key, so ask after calling `contains`. It never turns false again.
    fn has_overflowed(&self) -> bool {
        false
    }

    fn gauge(&self) -> Gauge;

    fn layers(&self) -> Vec<Layer> {
        let Gauge { layout, keys, .. } = self.gauge();
        vec![Layer { layout, keys }]
    }

    /// Writes the contents of `layers`, an earlier answer of [`Filter::layers`].
    fn save(&self, layers: &[Layer], to: &mut dyn Write) -> io::Result<()>;

    /// Adds what `save` wrote to a filter that was built with the same `layers`, keeping the keys
    /// that have been inserted since. The bytes are outside input, and their checksum is verified
    /// only afterwards, so no bytes may cause a panic.
    fn merge(&self, layers: &[Layer], from: &mut dyn Read) -> io::Result<()>;
}

/// Saved filters keep numbers as 8 little-endian bytes.
pub(super) fn read_word(from: &mut dyn Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    from.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}
