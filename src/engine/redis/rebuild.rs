//! Making a set's filter complete by a scan, in the background.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::scan::{Form, KeyScan};
use super::set::RedisSet;
use crate::Result;

/// How long other writers must have been silent before the filter is built again. After a long scan
/// it is longer, so that replicas which take turns spend at most a tenth of their time scanning.
const QUIET_PERIOD: Duration = Duration::from_secs(5);

/// Runs one scan or load at a time.
#[derive(Default)]
pub struct FilterTask(Mutex<TaskState>);

#[derive(Default)]
struct TaskState {
    task: Option<JoinHandle<()>>,
    last_scan: Duration,
    stopped: bool,
}

impl TaskState {
    fn is_busy(&self) -> bool {
        self.task.as_ref().is_some_and(|task| !task.is_finished())
    }
}

impl FilterTask {
    pub fn is_busy(&self) -> bool {
        self.0.lock().is_busy()
    }

    /// Does nothing while other work runs.
    pub fn start(&self, work: impl Future<Output = ()> + Send + 'static) {
        let mut state = self.0.lock();
        if !state.stopped && !state.is_busy() {
            state.task = Some(tokio::spawn(work));
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.0.lock().stopped
    }

    pub fn stop(&self) {
        let mut state = self.0.lock();
        state.stopped = true;
        state.task.iter().for_each(JoinHandle::abort);
    }
}

impl RedisSet {
    pub fn rebuild_if_due(&self, rows: u64) {
        let quiet = QUIET_PERIOD.max(10 * self.filter_task.0.lock().last_scan);
        if self.mirror.quiet_for(quiet) && self.mirror.filter.wants_rebuild(rows) {
            self.start_rebuild();
        }
    }

    pub fn start_rebuild(&self) {
        let set = self.shared();
        self.filter_task.start(async move {
            let started = Instant::now();
            match set.scan_into_filter().await {
                Ok(true) => tracing::info!(set = set.name(), "rebuilt the filter"),
                Ok(false) => {}
                Err(why) => tracing::warn!(set = set.name(), "the filter's rebuild failed: {why}"),
            }
            set.filter_task.0.lock().last_scan = started.elapsed();
        });
    }

    /// Completes the filter of an empty set on the spot, and returns whether it is empty. It must
    /// come before the set is served, so that no key is added in between.
    pub async fn complete_if_empty(&self) -> Result<bool> {
        let empty = self.set_status().await?.rows() == 0;
        if empty && let Some(rebuild) = self.mirror.filter.begin_rebuild(0) {
            self.mirror.finish(rebuild);
        }
        Ok(empty)
    }

    /// False if it gave way to another writer, or no filter fits.
    async fn scan_into_filter(&self) -> Result<bool> {
        let rows = self.set_status().await?.rows();
        let Some(rebuild) = self.mirror.filter.begin_rebuild(rows) else {
            return Ok(false);
        };
        let mut scan = KeyScan::new(self.shared(), Form::All, Vec::new());
        while !rebuild.is_futile()
            && let Some((_, keys)) = scan.next().await?
        {
            rebuild.feed(&self.mirror.hashes(&keys));
        }
        Ok(self.mirror.finish(rebuild))
    }
}
