//! Fits the process's allocator and threads to its memory.

use tokio::runtime::{Builder, Runtime};

use crate::cli::{Failure, Outcome};
use crate::util::{Size, memory_within};

/// The memory to keep to: what was asked for, unless the machine or the container has less.
pub fn memory(asked: Option<Size>) -> u64 {
    memory_within(asked.map(|size| size.0))
}

/// Each thread has a stack and an allocator's cache, however many cores the host has.
pub fn runtime_within(memory: u64) -> Outcome<Runtime> {
    let per = |bytes: u64, least: u64, most: u64| (memory / bytes).clamp(least, most) as usize;
    let mut builder = Builder::new_multi_thread();
    let workers = per(32 << 20, 2, 1024);
    if std::thread::available_parallelism().is_ok_and(|cores| cores.get() > workers) {
        builder.worker_threads(workers);
    }
    let runtime = builder.max_blocking_threads(per(4 << 20, 16, 512));
    (runtime.enable_all().build()).map_err(|e| Failure::new(format!("cannot start threads: {e}")))
}

/// By default glibc keeps up to 64 MiB of freed memory in each of eight arenas per core. That is
/// quickest, but only a large memory has room for it. Call this before starting threads.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn fit_allocator(memory: u64) {
    if memory >= 4 << 30 {
        return;
    }
    let own_mapping = (memory / 512).max(128 << 10);
    for (parameter, value) in [
        (libc::M_ARENA_MAX, (memory >> 28).max(1)),
        (libc::M_MMAP_THRESHOLD, own_mapping),
        (libc::M_TRIM_THRESHOLD, 4 * own_mapping),
    ] {
        // SAFETY: it takes two numbers, and changes only how later allocations are made.
        unsafe { libc::mallopt(parameter, value as libc::c_int) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn fit_allocator(_: u64) {}
