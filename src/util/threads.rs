//! Starting work that may block.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::LazyLock;
use std::thread::{Builder, JoinHandle, available_parallelism};

use crate::{Error, Result};

/// Starts a thread whose panic ends the process. Our threads are vital, and their state cannot be
/// trusted after a panic. Ending the process loses nothing, and lets a supervisor restart it.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = Builder::new().name(name.into()).spawn(|| {
        if let Err(_panic) = catch_unwind(AssertUnwindSafe(work)) {
            std::process::abort();
        }
    });
    thread.map_err(|e| Error::Unavailable(format!("cannot start the {name} thread: {e}")))
}

/// Like [`spawn`], at a lower priority, for work that may wait while requests need the cores.
pub fn spawn_background(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    spawn(name, || {
        // Only Linux has a priority for each thread. At 5, a thread gets a third of the usual
        // share.
        #[cfg(target_os = "linux")]
        let _ = rustix::process::nice(5);
        work();
    })
}

/// Into how many parts to divide a lock or a background job. Requests keep half of the cores.
pub fn parallelism() -> usize {
    static PARTS: LazyLock<usize> =
        LazyLock::new(|| available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)));
    *PARTS
}

/// Does the first part on this thread, and each other on a thread of its own. Returns the results
/// in order, or the first error, once every part has ended.
pub fn in_parallel<P: Send, T: Send>(
    parts: impl IntoIterator<Item = P>,
    work: impl Fn(P) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let work = &work;
    let mut parts = parts.into_iter();
    let first = parts.next();
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for part in parts {
            let thread = Builder::new()
                .spawn_scoped(scope, move || work(part))
                .map_err(|e| Error::Unavailable(format!("cannot start a thread: {e}")))?;
            threads.push(thread);
        }

        let mut results = Vec::with_capacity(1 + threads.len());
        if let Some(part) = first {
            results.push(work(part)?);
        }
        for thread in threads {
            match thread.join() {
                Ok(result) => results.push(result?),
                Err(panic) => resume_unwind(panic),
            }
        }
        Ok(results)
    })
}

/// Runs `work` off the async workers. It runs to its end even if the future is dropped.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(e) => Err(Error::Unavailable(format!(
            "the work was cut short ({e}): retry"
        ))),
    }
}
