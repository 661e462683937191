//! The allocator, which measures the heap of the machine's threads, and preempts them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use super::{CURRENT, Visit};

/// Both count from the last reset.
static IN_USE: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: the system's allocator does all the work, with the caller's own arguments.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: see above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: see above.
        unsafe { System.realloc(memory, layout, size) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: see above.
        unsafe { System.dealloc(memory, layout) };
        // Not when allocating: parking_lot does that under locks that it chooses by address, and
        // addresses differ from run to run.
        if let Some(mut visit) = Visit::begin() {
            visit.count_free();
        }
    }
}

fn count(bytes: isize) {
    if CURRENT.get().is_some() {
        let in_use = IN_USE.fetch_add(bytes, Relaxed) + bytes;
        PEAK.fetch_max(in_use, Relaxed);
    }
}

/// The most by which the heap has grown since the last reset.
pub fn heap_peak() -> u64 {
    PEAK.load(Relaxed) as u64
}

pub fn reset_heap_peak() {
    IN_USE.store(0, Relaxed);
    PEAK.store(0, Relaxed);
}
