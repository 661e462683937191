//! Starting work that may block.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{Builder, JoinHandle};

use crate::{Error, Result};

/// Our threads are vital and their state cannot be trusted after a panic, so one ends the process,
/// which loses nothing and lets a supervisor restart it.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let vital = || catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| std::process::abort());
    let thread = Builder::new().name(name.into()).spawn(vital);
    thread.map_err(|e| Error::Unavailable(format!("cannot start the {name} thread: {e}")))
}

/// Runs `work` off the async workers. It runs to its end even if the future is dropped.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.unwrap_or_else(|e| {
        Err(Error::Unavailable(format!(
            "the work was cut short ({e}): retry"
        )))
    })
}
