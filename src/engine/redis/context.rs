//! What all sets of one server share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::engine::EngineOptions;
use crate::engine::redis::catalog::store_replicas::ReplicaCounter;
use crate::engine::redis::store::client::RedisStore;
use crate::engine::redis::store::layout::Tag;
use crate::filter::MemoryBudget;
use crate::{Error, Result};

/// A limit on the calls that wait for the store, however much memory requests may use.
const MAX_QUEUED_BYTES: usize = 256 << 20;

pub struct Context {
    pub store: Arc<RedisStore>,
    /// The tag of each partition.
    pub tags: Vec<Tag>,
    pub replica_counter: ReplicaCounter,
    /// The memory for all sets' filters.
    pub budget: Arc<MemoryBudget>,
    pub options: EngineOptions,
    pub failed_commits: AtomicU64,
}

impl Context {
    /// Refuses a claim once the calls that wait for the store hold as much memory as requests may.
    /// The limit on requests is not enough, because a call outlives a request that times out.
    pub fn admit(&self) -> Result<()> {
        let requests = self.options.requests;
        let limit = (requests.in_flight + requests.largest).min(MAX_QUEUED_BYTES);
        if self.store.queued_bytes.load(Relaxed) >= limit as u64 {
            return Err(Error::Unavailable(
                "too many claims are waiting for the store: retry shortly".into(),
            ));
        }
        Ok(())
    }

    /// Runs a commit, and records its duration and any failure for the metrics.
    pub async fn timed<T>(&self, commit: impl Future<Output = Result<T>>) -> Result<T> {
        let started = Instant::now();
        let outcome = commit.await;
        self.options
            .commit_seconds
            .observe(started.elapsed().as_secs_f64());
        if let Err(Error::Unavailable(_)) = outcome {
            self.failed_commits.fetch_add(1, Relaxed);
        }
        outcome
    }
}
