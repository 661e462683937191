//! Fits the process's allocator and threads to its memory.

use tokio::runtime::{Builder, Runtime};

use crate::cli::{CommandError, Outcome};
use crate::util::{Size, memory_within};

/// The memory to keep to: what was asked for, unless the machine or the container has less.
pub fn memory(asked: Option<Size>) -> u64 {
    memory_within(asked.map(|size| size.0))
}

/// A runtime with no more threads than the memory allows. Each thread has a stack and an
/// allocator's cache, however many cores the host has.
pub fn runtime_within(memory: u64) -> Outcome<Runtime> {
    const MEMORY_PER_WORKER: u64 = 32 << 20;
    const MEMORY_PER_BLOCKING_THREAD: u64 = 4 << 20;
    let workers = (memory / MEMORY_PER_WORKER).clamp(2, 1024) as usize;
    let blocking_threads = (memory / MEMORY_PER_BLOCKING_THREAD).clamp(16, 512) as usize;

    let mut builder = Builder::new_multi_thread();
    if std::thread::available_parallelism().is_ok_and(|cores| cores.get() > workers) {
        builder.worker_threads(workers);
    }
    builder
        .max_blocking_threads(blocking_threads)
        .enable_all()
        .build()
        .map_err(|e| CommandError::new(format!("cannot start threads: {e}")))
}

/// By default glibc keeps up to 64 MiB of freed memory in each of eight arenas per core. That is
/// quickest, but only a large memory can afford it. Call this before starting threads.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn fit_allocator(memory: u64) {
    const LARGE_MEMORY: u64 = 4 << 30;
    const MEMORY_PER_ARENA: u64 = 256 << 20;
    const GLIBC_MMAP_THRESHOLD: u64 = 128 << 10;
    if memory >= LARGE_MEMORY {
        return;
    }
    // An allocation of this size gets a mapping of its own, which is given back when it is freed.
    let own_mapping = (memory / 512).max(GLIBC_MMAP_THRESHOLD);
    for (parameter, value) in [
        (libc::M_ARENA_MAX, (memory / MEMORY_PER_ARENA).max(1)),
        (libc::M_MMAP_THRESHOLD, own_mapping),
        (libc::M_TRIM_THRESHOLD, 4 * own_mapping),
    ] {
        // SAFETY: `mallopt` takes two numbers, and changes only how later allocations are made.
        unsafe { libc::mallopt(parameter, value as libc::c_int) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn fit_allocator(_: u64) {}
