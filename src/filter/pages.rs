//! A filter's zeroed memory, straight from the system, so that untouched pages cost nothing. A
//! small filter is on the heap instead, where it is not rounded up to whole pages.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};

use memmap2::{MmapMut, MmapRaw};

use super::budget::{MemoryBudget, Reservation};

pub(super) const SMALL_PAGE: u64 = 4096;

const MAPPED_FROM: u64 = 16 * SMALL_PAGE;

/// A filter of this size is expected to fill, so it gets huge pages at once.
const HUGE_FROM_THE_START: u64 = 32 << 20;

/// An atomic integer: any bytes are a valid value, and it can be written through a shared
/// reference.
pub(super) trait Atomic: Default {}
impl Atomic for AtomicU8 {}
impl Atomic for AtomicU64 {}

pub(super) struct Pages<T> {
    items: Items<T>,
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
        let (huge, length) = (bytes >= HUGE_FROM_THE_START, usize::try_from(bytes).ok()?);
        let items = if bytes < MAPPED_FROM {
            Items::Heap((0..length / size_of::<T>()).map(|_| T::default()).collect())
        } else {
            Items::Mapped(MmapMut::map_anon(length).ok()?.into())
        };
        let pages = Self {
            items,
            huge: huge.into(),
            _reservation: reservation,
        };
        pages.advise(huge);
        Some(pages)
    }

    /// Huge pages make probes cheaper, but a few keys would make a whole filter resident. So they
    /// wait until the scattered `writes`, past and coming, touch most small pages anyway.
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
        // SAFETY: the mapping is private, writable, page-aligned and zeroed, it lives as long as
        // `self`, and it is only ever reached as atomics of this one type.
        unsafe { std::slice::from_raw_parts(map.as_mut_ptr().cast(), items) }
    }
}
