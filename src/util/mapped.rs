//! Copies bytes from a file's pages in the page cache, without a system call.
//!
//! Touching a mapped page that the disk cannot deliver, or that was cut off the file, raises
//! SIGBUS. A handler turns such a page into zeros, so the caller must check what it has copied.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::mem::transmute;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::memory::prefetch_address;

const CACHE_LINE: usize = 64;

/// A range of addresses.
#[derive(Clone, Copy)]
struct Addresses {
    start: usize,
    len: usize,
}

impl Addresses {
    const NONE: Self = Self { start: 0, len: 0 };

    fn contains(self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.len
    }
}

thread_local! {
    /// The mapped memory that this thread is copying. The signal handler may read this, because it
    /// has a constant initialiser and no destructor.
    static COPYING: Cell<Addresses> = const { Cell::new(Addresses::NONE) };
}

/// What the signal handler needs to know. It is set before the first file is mapped.
static HANDLER_STATE: OnceLock<HandlerState> = OnceLock::new();

struct HandlerState {
    page_size: usize,
    /// What handled SIGBUS before.
    previous: libc::sigaction,
}

/// The forms of a signal handler with `SA_SIGINFO`, and without.
type InfoHandler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
type PlainHandler = extern "C" fn(c_int);

/// A read-only mapping that is only ever copied from. It lends no reference, because its bytes can
/// change: another process may write the file, and the handler may replace a page.
pub struct MappedFile(MmapRaw);

impl MappedFile {
    /// Maps the first `len` bytes.
    pub fn new(file: &File, len: usize) -> io::Result<Self> {
        HANDLER_STATE.get_or_init(|| HandlerState {
            page_size: rustix::param::page_size(),
            previous: install_handler(),
        });
        let map = MmapOptions::new().len(len).map_raw_read_only(file)?;
        // Otherwise a page that is not cached would bring many neighbours with it.
        map.advise(Advice::Random)?;
        Ok(Self(map))
    }

    /// Starts fetching a range of the file into the processor's cache.
    #[inline]
    pub fn prefetch(&self, range: Range<usize>) {
        let first_line = range.start / CACHE_LINE * CACHE_LINE;
        for offset in (first_line..range.end).step_by(CACHE_LINE) {
            prefetch_address(self.0.as_ptr().wrapping_add(offset));
        }
    }

    /// Fills `into` from `offset` on. It waits for the disk if a page is not cached.
    ///
    /// # Panics
    /// If the bytes are not all mapped.
    #[inline]
    pub fn copy(&self, offset: usize, into: &mut [u8]) {
        assert!(
            offset <= self.0.len() && into.len() <= self.0.len() - offset,
            "a copy must stay inside the mapping"
        );
        let from = self.0.as_ptr().wrapping_add(offset);

        // The fences keep the copy between the two writes, as a handler on this thread sees them.
        COPYING.set(Addresses {
            start: from.addr(),
            len: into.len(),
        });
        compiler_fence(SeqCst);
        // SAFETY: the assertion keeps the source inside the mapping, which lives as long as `self`.
        // No reference ever points into the mapping, so it does not overlap `into`. Any bytes are a
        // valid result, and `on_bus_error` mends a page that faults.
        unsafe { from.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        compiler_fence(SeqCst);
        COPYING.set(Addresses::NONE);
    }
}

/// Makes `on_bus_error` handle SIGBUS, and returns the previous action.
fn install_handler() -> libc::sigaction {
    // SAFETY: `sigaction` is a C struct of numbers and nullable pointers, so all zeros are valid.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    let mut previous = action;
    let handler: InfoHandler = on_bus_error;
    action.sa_sigaction = handler as usize;
    action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
    // SAFETY: both pointers are to live values, and the handler has the form that SA_SIGINFO asks
    // for. The call cannot fail for SIGBUS.
    unsafe { libc::sigaction(libc::SIGBUS, &action, &mut previous) };
    previous
}

/// Mends a fault in [`MappedFile::copy`], and passes any other to the previous handler. On return,
/// the instruction that faulted runs again. As a signal handler, it must not allocate or lock.
extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some(HandlerState {
        page_size,
        previous,
    }) = HANDLER_STATE.get()
    else {
        // The handler is still being installed. The fault will repeat, and find the state then.
        return;
    };

    // SAFETY: the system passes a valid `info` to a handler with SA_SIGINFO. The address is only
    // compared and rounded, and never followed.
    let address = unsafe { (*info).si_addr() };
    if COPYING.get().contains(address.addr()) {
        let page = address.map_addr(|at| at / page_size * page_size);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the page is in the mapping that this thread has borrowed for its copy, so
        // MAP_FIXED replaces nothing else, and no reference points into it. The mapping still
        // unmaps the page when it is dropped. `mmap` is a plain system call, which a handler may
        // make.
        let zeros = unsafe { libc::mmap(page, *page_size, libc::PROT_READ, flags, -1, 0) };
        if zeros == page {
            return;
        }
    }

    match previous.sa_sigaction {
        // The raised signal stays blocked until this handler returns, and then ends the process.
        // SAFETY: both calls are async-signal-safe, and neither is given a pointer to follow.
        libc::SIG_DFL | libc::SIG_IGN => unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        },
        handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
            // SAFETY: any other value is a function's address, and SA_SIGINFO says it has this
            // form.
            let handler = unsafe { transmute::<usize, InfoHandler>(handler) };
            handler(signal, info, context);
        }
        handler => {
            // SAFETY: any other value is a function's address, and without SA_SIGINFO it has this
            // form.
            let handler = unsafe { transmute::<usize, PlainHandler>(handler) };
            handler(signal);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn pages_that_are_cut_off_the_file_read_as_zeros() {
        const LEN: usize = 1 << 18;
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[7; 2 * LEN]).unwrap();
        let mapped = MappedFile::new(&file, 2 * LEN).unwrap();
        let mut read = vec![1; 2 * LEN];
        file.set_len(LEN as u64).unwrap();
        mapped.copy(0, &mut read);
        assert!(read == [[7; LEN], [0; LEN]].concat());
    }
}
