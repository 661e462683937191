//! Starting work that may block.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::LazyLock;
use std::thread::{Builder, JoinHandle, available_parallelism};

use crate::{Error, Result};

/// Our threads are vital and their state cannot be trusted after a panic, so one ends the process,
/// which loses nothing and lets a supervisor restart it.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let vital = || catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| std::process::abort());
    let thread = Builder::new().name(name.into()).spawn(vital);
    thread.map_err(|e| Error::Unavailable(format!("cannot start the {name} thread: {e}")))
}

/// The same for work that may wait while requests need the cores.
pub fn spawn_background(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    spawn(name, || {
        // Only Linux has a priority for each thread. This one gets a third of another's share.
        #[cfg(target_os = "linux")]
        let _ = rustix::process::nice(5);
        work();
    })
}

/// Into how many parts to divide a lock or a job of the background. Requests keep half of the cores.
pub fn parallelism() -> usize {
    static PARTS: LazyLock<usize> =
        LazyLock::new(|| available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)));
    *PARTS
}

/// Does the first part on this thread, and each other on a thread of its own.
pub fn in_parallel<P: Send, T: Send>(
    parts: impl IntoIterator<Item = P>,
    work: impl Fn(P) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (mut parts, work) = (parts.into_iter(), &work);
    let first = parts.next();
    std::thread::scope(|scope| {
        let start = |part| Builder::new().spawn_scoped(scope, move || work(part));
        let others: Result<Vec<_>, _> = parts.map(start).collect();
        let others =
            others.map_err(|e| Error::Unavailable(format!("cannot start a thread: {e}")))?;
        let first = first.map(work);
        let others =
            (others.into_iter()).map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)));
        first.into_iter().chain(others).collect()
    })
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
