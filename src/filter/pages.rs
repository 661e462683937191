//! A filter's zeroed memory, straight from the system, so that untouched pages cost nothing. A
//! small filter is on the heap instead, where it is not rounded up to whole pages.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};

use memmap2::{MmapMut, MmapRaw};

use super::budget::{MemoryBudget, Reservation};

pub(super) const SMALL_PAGE: u64 = 4096;

/// A filter of this size is mapped, and a smaller one is on the heap.
const MAPPED_FROM: u64 = 16 * SMALL_PAGE;

/// A filter of this size is expected to fill, so it gets huge pages at once.
const HUGE_FROM_THE_START: u64 = 32 << 20;

/// An atomic integer, as which a mapping can be viewed.
///
/// # Safety
///
/// Any bytes must be a valid value of the type, every write through a shared reference must be
/// atomic, and its alignment must be at most a page.
pub(super) unsafe trait Atomic: Default {}

// SAFETY: this is an atomic with the size and the valid values of `u8`, aligned to 1 byte.
unsafe impl Atomic for AtomicU8 {}
// SAFETY: this is an atomic with the size and the valid values of `u64`, aligned to 8 bytes.
unsafe impl Atomic for AtomicU64 {}

pub(super) struct Pages<T> {
    items: Items<T>,
    /// Whether huge pages have been asked for.
    huge: AtomicBool,
    _reservation: Reservation,
}

enum Items<T> {
    Heap(Box<[T]>),
    Mapped(MmapRaw),
}

impl<T: Atomic> Pages<T> {
    /// `None` if the budget or the system refuses.
    pub fn new(bytes: u64, budget: &Arc<MemoryBudget>) -> Option<Self> {
        let reservation = Reservation::new(budget, bytes)?;
        let length = usize::try_from(bytes).ok()?;
        let items = if bytes < MAPPED_FROM {
            Items::Heap((0..length / size_of::<T>()).map(|_| T::default()).collect())
        } else {
            Items::Mapped(MmapMut::map_anon(length).ok()?.into())
        };

        let huge = bytes >= HUGE_FROM_THE_START;
        let pages = Self {
            items,
            huge: huge.into(),
            _reservation: reservation,
        };
        pages.advise(huge);
        Some(pages)
    }

    /// Asks for huge pages once the scattered `writes`, past and coming, touch most small pages
    /// anyway. Huge pages make probes cheaper, but with them a few keys would make a whole filter
    /// resident.
    pub fn expect_writes(&self, writes: u64) {
        if !self.huge.load(Relaxed) && writes >= size_of_val(&**self) as u64 / SMALL_PAGE {
            self.huge.store(true, Relaxed);
            self.advise(true);
        }
    }

    #[cfg(target_os = "linux")]
    fn advise(&self, huge: bool) {
        use memmap2::Advice::{HugePage, NoHugePage};
        if let Items::Mapped(map) = &self.items {
            // Only a hint: a kernel without huge pages refuses it.
            let _ = map.advise(if huge { HugePage } else { NoHugePage });
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn advise(&self, _huge: bool) {}
}

impl<T: Atomic> Deref for Pages<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        let map = match &self.items {
            Items::Heap(items) => return items,
            Items::Mapped(map) => map,
        };
        let items = map.len() / size_of::<T>();
        // SAFETY: the mapping is page-aligned and zeroed, so by the contract of `Atomic` it holds
        // `items` valid, aligned values. It is writable, and lives as long as `self`, which the
        // slice borrows. It is private and anonymous, and only ever reached as atomics of this one
        // type, so there is no data race.
        unsafe { std::slice::from_raw_parts(map.as_mut_ptr().cast(), items) }
    }
}
