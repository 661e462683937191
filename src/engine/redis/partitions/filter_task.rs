//! The background task that fills a set's filter: one scan or load at a time.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinHandle;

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

    pub fn last_scan(&self) -> Duration {
        self.0.lock().last_scan
    }

    pub fn note_scan(&self, took: Duration) {
        self.0.lock().last_scan = took;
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
