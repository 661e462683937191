//! What a set asks of its filter, and what the filter reports.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum FilterKind {
    #[default]
    Bloom,
    Counting,
    Cuckoo,
    Bitmap,
}

/// A filter as asked for. Any two sizes give the third, and defaults fill in for fewer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct FilterSpec {
    pub kind: FilterKind,
    pub capacity: Option<u64>,
    pub fpr: Option<f64>,
    /// Bytes. Also caps growth.
    pub memory: Option<u64>,
}

/// The filter's part of `/params`. A field that means nothing for its kind is `null`.
#[derive(Debug, Clone, Default, Serialize, utoipa::ToSchema)]
pub struct FilterStats {
    pub filter: FilterKind,
    /// Bits really allocated.
    pub m: Option<u64>,
    /// Hash functions of the newest layer.
    pub k: Option<u32>,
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
