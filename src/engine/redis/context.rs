//! What all sets of one replica share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::engine::EngineOptions;
use crate::engine::redis::catalog::store_replicas::ReplicaCounter;
use crate::engine::redis::store::layout::Tag;
use crate::engine::redis::store::scripts::RedisStore;
use crate::filter::MemoryBudget;
use crate::{Error, Result};

const MAX_QUEUED_BYTES: usize = 256 << 20;

pub struct Context {
    pub store: Arc<RedisStore>,
    /// One for each partition.
    pub tags: Vec<Tag>,
    pub replica_counter: ReplicaCounter,
    pub budget: Arc<MemoryBudget>,
    pub options: EngineOptions,
    pub failed_commits: AtomicU64,
}

impl Context {
    /// Calls outlive requests that time out, so claims are refused once they hold as much memory as
    /// requests may.
    pub fn admit(&self) -> Result<()> {
        let requests = self.options.requests;
        let most = (requests.in_flight + requests.largest).min(MAX_QUEUED_BYTES);
        if self.store.queued_bytes.load(Relaxed) < most as u64 {
            return Ok(());
        }
        Err(Error::Unavailable(
            "too many claims are waiting for the store: retry shortly".into(),
        ))
    }

    pub async fn timed<T>(&self, commit: impl Future<Output = Result<T>>) -> Result<T> {
        let started = Instant::now();
        let outcome = commit.await;
        (self.options.commit_seconds).observe(started.elapsed().as_secs_f64());
        if let Err(Error::Unavailable(_)) = outcome {
            self.failed_commits.fetch_add(1, Relaxed);
        }
        outcome
    }
}
