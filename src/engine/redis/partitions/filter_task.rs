//! The background task that fills a set's filter: one scan or load at a time.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinHandle;

#[derive(Default)]
pub struct FilterTask {
    state: Mutex<TaskState>,
}

#[derive(Default)]
struct TaskState {
    task: Option<JoinHandle<()>>,
    /// How long the last scan took.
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
        self.state.lock().is_busy()
    }

    /// Spawns `work`, unless earlier work still runs or the task has been stopped.
    pub fn start(&self, work: impl Future<Output = ()> + Send + 'static) {
        let mut state = self.state.lock();
        if !state.stopped && !state.is_busy() {
            state.task = Some(tokio::spawn(work));
        }
    }

    pub fn last_scan(&self) -> Duration {
        self.state.lock().last_scan
    }

    pub fn note_scan(&self, took: Duration) {
        self.state.lock().last_scan = took;
    }

    pub fn is_stopped(&self) -> bool {
        self.state.lock().stopped
    }

    /// Aborts the present work, and refuses any more.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.stopped = true;
        if let Some(task) = &state.task {
            task.abort();
        }
    }
}
