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

thread_local! {
    /// The start and the length of the memory that this thread is copying.
    static COPYING: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// The size of a page, and what handled SIGBUS before.
static HANDLER: OnceLock<(usize, libc::sigaction)> = OnceLock::new();

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

pub struct MappedFile(MmapRaw);

impl MappedFile {
    /// Maps the first `len` bytes.
    pub fn new(file: &File, len: usize) -> io::Result<Self> {
        HANDLER.get_or_init(|| (rustix::param::page_size(), install_handler()));
        let map = MmapOptions::new().len(len).map_raw_read_only(file)?;
        // Otherwise a page that is not cached would bring many neighbours with it.
        map.advise(Advice::Random)?;
        Ok(Self(map))
    }

    #[inline]
    pub fn prefetch(&self, place: Range<usize>) {
        let lines = (place.start / CACHE_LINE * CACHE_LINE..place.end).step_by(CACHE_LINE);
        lines.for_each(|at| prefetch_address(self.0.as_ptr().wrapping_add(at)));
    }

    /// Fills `into` from `offset` on. It waits for the disk if a page is not cached.
    ///
    /// # Panics
    /// If the bytes are not all mapped.
    #[inline]
    pub fn copy(&self, offset: usize, into: &mut [u8]) {
        assert!(offset <= self.0.len() && into.len() <= self.0.len() - offset);
        let from = self.0.as_ptr().wrapping_add(offset);
        COPYING.set((from.addr(), into.len()));
        compiler_fence(SeqCst);
        // SAFETY: the source is inside the mapping, which no reference ever points into, so it does
        // not overlap `into`. Any bytes will do for the result, and `on_bus_error` mends a fault.
        unsafe { from.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        compiler_fence(SeqCst);
        COPYING.set((0, 0));
    }
}

/// Returns the previous action.
fn install_handler() -> libc::sigaction {
    let handler: Handler = on_bus_error;
    // SAFETY: all zeros are a valid `sigaction`, and the handler has the form that SA_SIGINFO asks
    // for. The call cannot fail for SIGBUS.
    unsafe {
        let [mut action, mut previous]: [libc::sigaction; 2] = std::mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

/// On return, the instruction that faulted runs again. Other faults go to the previous handler.
extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some((page_size, previous)) = HANDLER.get() else {
        return;
    };
    let (start, len) = COPYING.get();
    // SAFETY: the system passes a valid `info`. Only a page of the mapping that this thread has
    // borrowed is replaced, and that mapping still unmaps it. The calls are plain system calls,
    // and the previous handler has the form that its flags say.
    unsafe {
        let address = (*info).si_addr();
        let page = address.map_addr(|at| at / page_size * page_size);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        let is_mended = address.addr().wrapping_sub(start) < len
            && libc::mmap(page, *page_size, libc::PROT_READ, flags, -1, 0) == page;
        match previous.sa_sigaction {
            _ if is_mended => {}
            // The signal stays blocked until this returns.
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            other if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                transmute::<usize, Handler>(other)(signal, info, context);
            }
            other => transmute::<usize, extern "C" fn(c_int)>(other)(signal),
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
        let (mapped, mut read) = (MappedFile::new(&file, 2 * LEN).unwrap(), vec![1; 2 * LEN]);
        file.set_len(LEN as u64).unwrap();
        mapped.copy(0, &mut read);
        assert!(read == [[7; LEN], [0; LEN]].concat());
    }
}
