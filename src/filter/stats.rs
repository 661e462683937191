//! What a filter reports.

use serde::{Deserialize, Serialize};

use crate::model::sizing::FilterKind;

/// The filter's part of `/params`. A field that means nothing for its kind is `null`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "client", derive(utoipa::ToSchema))]
pub struct FilterStats {
    pub filter: FilterKind,
    /// Bits really allocated.
    pub m: Option<u64>,
    /// Hash functions of the newest layer.
    pub k: Option<u32>,
    /// Bits of a cuckoo filter's fingerprints.
    pub fingerprint_bits: Option<u32>,
    /// What the present filter is sized for, over all layers.
    pub capacity: u64,
    pub target_fpr: f64,
    /// From the present fill, over all layers.
    pub estimated_fpr: f64,
    pub fill_ratio: f64,
    pub memory_bytes: u64,
    pub shards: u32,
    pub layers: u32,
    /// Whether the filter's "no" is being trusted.
    pub filter_complete: bool,
    /// Whether a rebuild is under way or about to start.
    pub rebuilding: bool,
    /// The share of rows that a rebuild under way has read.
    pub rebuild_progress: Option<f64>,
}
