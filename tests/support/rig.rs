//! An engine on a clock that the test moves, which can be crashed or stopped and started again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use firstseen::internals::engine::embedded::EmbeddedEngine;
use firstseen::internals::engine::{Chunks, Claim, Engine, EngineOptions, KeySet, Params};
use firstseen::internals::model::{Holder, KeyBatch, LeaseId, Reclaim, RetryId};
use firstseen::internals::util::{Clock, Millis, millis};
use futures_util::TryStreamExt;
use tempfile::TempDir;

use super::fake_store::FakeDisk;
use super::model::Versions;

pub const START: u64 = 1_700_000_000_000;
pub const MAX_ATTEMPTS: u32 = 3;

/// A clock that moves only when told to.
pub struct ManualClock(AtomicU64);

impl ManualClock {
    pub fn at(now: Millis) -> Self {
        Self(AtomicU64::new(now))
    }

    pub fn advance(&self, by: Duration) {
        self.0.fetch_add(millis(by), Ordering::SeqCst);
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Millis {
        self.0.load(Ordering::SeqCst)
    }
}

pub struct Rig {
    engine: Option<EmbeddedEngine>,
    pub clock: Arc<ManualClock>,
    /// `None` on the real store.
    pub disk: Option<FakeDisk>,
    pub dir: TempDir,
}

impl Rig {
    pub fn on_fake_disk(seed: u64) -> Self {
        Self::start(Some(FakeDisk::new(seed)))
    }

    pub fn on_real_disk() -> Self {
        Self::start(None)
    }

    fn start(disk: Option<FakeDisk>) -> Self {
        let clock = Arc::new(ManualClock::at(START));
        let mut rig = Self {
            engine: None,
            clock,
            disk,
            dir: TempDir::new().unwrap(),
        };
        rig.crash();
        rig
    }

    pub fn engine(&self) -> &EmbeddedEngine {
        self.engine.as_ref().unwrap()
    }

    pub fn fake(&self) -> &FakeDisk {
        self.disk.as_ref().unwrap()
    }

    /// Starts again with no clean stop.
    pub fn crash(&mut self) {
        self.disk.iter().for_each(FakeDisk::power_off);
        self.engine = None;
        self.disk.iter().for_each(FakeDisk::power_on);
        // A cache of a few pages and a small buffer, so that every path is taken.
        let options = EngineOptions {
            clock: self.clock.clone(),
            cache_memory: 0,
            write_buffer: 32 << 10,
            max_attempts: MAX_ATTEMPTS,
            ..EngineOptions::default()
        };
        let engine = match self.disk.clone() {
            Some(disk) => EmbeddedEngine::on_store(Box::new(disk), self.dir.path(), options),
            None => EmbeddedEngine::open(self.dir.path(), options),
        };
        self.engine = Some(engine.unwrap());
    }

    pub async fn restart(&mut self) {
        self.engine().close().await.unwrap();
        self.crash();
    }

    /// Waits until each maintenance thread has made a whole round, first the one for deadlines and
    /// then the one for scans. It moves the clock on by two seconds.
    pub async fn wait_for_maintenance(&self) {
        let probe = self.put("maintenance-probe", "{}").await;
        // Once a thread has done a second job, the round of its first is over.
        for _ in 0..2 {
            let keys = batch(&*probe, [self.clock.now()]);
            let lease = probe.open_lease(Duration::from_secs(1)).await.unwrap();
            let holder = Holder::Lease(lease);
            let claim = Claim {
                holder: Some(holder),
                ..Claim::default()
            };
            probe.claim(keys.clone(), claim).await.unwrap();
            self.clock.advance(Duration::from_secs(1));
            eventually("a lapsed lease's key is queued", async || {
                let entry = probe.lookup(keys.clone()).await.unwrap().remove(0);
                entry.unwrap().unfinished.unwrap().holder != holder
            })
            .await;
        }
        for _ in 0..2 {
            probe.rebuild().await.unwrap();
            settled(&*probe).await;
        }
        self.engine().delete_set("maintenance-probe").await.unwrap();
    }

    pub async fn put(&self, name: &str, json: &str) -> Arc<dyn KeySet> {
        let change = serde_json::from_str(json).unwrap();
        self.engine().put_set(name, change, true).await.unwrap();
        self.set(name).await
    }

    pub async fn set(&self, name: &str) -> Arc<dyn KeySet> {
        self.engine().set(name).await.unwrap()
    }
}

pub fn batch<K: ToString>(set: &dyn KeySet, keys: impl IntoIterator<Item = K>) -> Arc<KeyBatch> {
    Arc::new(KeyBatch::of(
        set.rules(),
        keys.into_iter().map(|key| key.to_string()),
    ))
}

pub fn batch_with_versions(set: &dyn KeySet, keys: &[u64], versions: &Versions) -> Arc<KeyBatch> {
    let mut batch = Arc::unwrap_or_clone(batch(set, keys));
    if let Some(versions) = versions {
        batch.set_versions(versions.iter().map(Option::as_deref).collect());
    }
    Arc::new(batch)
}

pub fn with_retry_id(retry_id: u64) -> Claim {
    Claim {
        retry_id: RetryId::from_stored(retry_id),
        ..Claim::default()
    }
}

pub async fn collect<T>(chunks: Chunks<T>) -> Vec<T> {
    chunks.try_concat().await.unwrap()
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds().await {
        assert!(Instant::now() < deadline, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// The set's parameters once its filter is complete and at rest.
pub async fn settled(set: &dyn KeySet) -> Params {
    eventually("the filter settles", async || {
        let filter = set.params().await.unwrap().filter;
        filter.filter_complete && !filter.rebuilding
    })
    .await;
    set.params().await.unwrap()
}

pub fn reclaim(lease: LeaseId, limit: usize, retry_id: Option<RetryId>) -> Reclaim {
    Reclaim {
        lease,
        limit,
        retry_id,
    }
}
