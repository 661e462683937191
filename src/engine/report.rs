//! What an engine reports about itself.

use serde::{Deserialize, Serialize};

use crate::filter::FilterStats;
use crate::model::{Holder, KeyKind, LeaseId};

/// The answer to `GET /params`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "client", derive(utoipa::ToSchema))]
pub struct Params {
    pub keys: KeyKind,
    /// Keys stored.
    pub count: u64,
    #[serde(flatten)]
    pub filter: FilterStats,
    #[serde(flatten)]
    pub traffic: Traffic,
    #[serde(flatten)]
    pub leases: LeaseStats,
    /// On a shared store: whether this server is the set's only writer, and so uses its filter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sole_writer: Option<bool>,
    /// The damaged blocks that may hold data of this set, if any have been found.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub damage: Vec<String>,
}

/// A set's traffic since this process started.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "client", derive(utoipa::ToSchema))]
pub struct Traffic {
    /// Keys sent in claims that were new.
    pub claimed_new: u64,
    /// Keys sent in claims that were duplicates.
    pub claimed_duplicate: u64,
    /// The share of absent keys that the present filter let through; `null` before there are any.
    pub observed_fpr: Option<f64>,
    /// Lookups that the filter or the cache answered.
    pub store_reads_saved: u64,
    pub cache_hits: u64,
    pub store_reads: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "client", derive(utoipa::ToSchema))]
pub struct LeaseStats {
    /// Leases that have not lapsed.
    pub leases: u64,
    /// Keys not yet acknowledged: held, waiting for a retry or reclaimable, but not set aside.
    pub unfinished: u64,
    /// Unfinished keys that a reclaim could take now.
    pub reclaimable: u64,
    /// Keys that failed for good.
    pub set_aside: u64,
}

impl LeaseStats {
    /// Counts a holder's keys. `is_live` is called only if the holder is a lease.
    pub(super) fn count(&mut self, holder: Holder, keys: u64, is_live: impl Fn(LeaseId) -> bool) {
        match holder {
            Holder::SetAside => self.set_aside += keys,
            Holder::Delayed => self.unfinished += keys,
            Holder::Lease(id) if is_live(id) => self.unfinished += keys,
            Holder::Lease(_) | Holder::Queue(_) => {
                self.unfinished += keys;
                self.reclaimable += keys;
            }
        }
    }
}

/// Server-wide gauges. A gauge that does not apply to the store is zero.
#[derive(Debug, Clone, Default)]
pub struct EngineStats {
    pub sets: u64,
    pub queued_jobs: u64,
    pub queued_bytes: u64,
    pub failed_commits: u64,
    pub filter_bytes: u64,
    pub filter_limit_bytes: u64,
    pub cache_bytes: u64,
    pub disk_bytes: u64,
    pub disk_free_bytes: u64,
    /// The name of the file of each damaged block.
    pub damaged_files: Vec<String>,
    pub store_replicas: Vec<StoreReplicas>,
}

/// The replicas of one primary of a shared store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StoreReplicas {
    /// The primary's address.
    pub primary: String,
    pub required: u32,
    pub in_step: u32,
}
