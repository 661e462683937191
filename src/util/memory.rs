//! Allocating and prefetching the memory of large tables. It comes straight from the system, so
//! that untouched pages cost nothing and freed ones go back at once.

use memmap2::MmapMut;

use crate::{Error, Result};

/// Allocates zeroed, page-aligned memory, on huge pages where the system has them.
pub fn zeroed(bytes: usize) -> Result<MmapMut> {
    let map = MmapMut::map_anon(bytes).map_err(|e| {
        Error::Unavailable(format!("the system refused {bytes} bytes of memory: {e}"))
    })?;
    // Only a hint: a kernel without huge pages refuses it.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

/// Starts fetching `items[index]` into the processor's cache. The index may be out of bounds.
#[inline(always)]
pub fn prefetch<T>(items: &[T], index: usize) {
    prefetch_address(items.as_ptr().wrapping_add(index));
}

#[inline(always)]
pub(super) fn prefetch_address<T>(address: *const T) {
    // SAFETY: a prefetch is a hint that cannot fault, so any address will do. The instruction is
    // part of SSE, which every x86-64 processor has.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    // SAFETY: a prefetch is a hint that cannot fault, so any address will do. It changes no
    // register, flag or memory, as the options promise.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "prfm pldl1keep, [{}]",
            in(reg) address,
            options(nostack, readonly, preserves_flags)
        );
    }
    // Other processors get no hint.
    let _ = address;
}
