//! The functions of the C library that the machine replaces.
//!
//! Each has the signature that C gives it, and follows only the pointers that its manual page says
//! the caller must provide. That is the reason why all the `unsafe` in this folder is sound. A
//! variadic function is declared with the most arguments that it takes, which are passed alike.

use std::ffi::c_int;

/// Defines each function. Its body runs as a [`super::Visit`], on a thread of the machine and if the
/// condition holds. Otherwise the real function is called.
macro_rules! replace {
    ($(
        fn $name:ident($visit:ident $(, $argument:ident: $type:ty)* $(,)?) -> $answer:ty
        $(where ($condition:expr))? $body:block
    )*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_mut, unused_unsafe, unused_variables)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $answer {
            use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
            static REAL: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());

            if $(($condition) &&)? let Some(mut $visit) = $crate::machine::Visit::begin() {
                let mut answer = || -> Result<$answer, std::ffi::c_int> { unsafe { $body } };
                let outcome = answer();
                drop($visit);
                return outcome.unwrap_or_else($crate::machine::calls::Failed::with);
            }
            unsafe {
                if REAL.load(Relaxed).is_null() {
                    let name = concat!(stringify!($name), "\0");
                    REAL.store(libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()), Relaxed);
                }
                type Real = unsafe extern "C" fn($($type),*) -> $answer;
                std::mem::transmute::<*mut std::ffi::c_void, Real>(REAL.load(Relaxed))($($argument),*)
            }
        }
    )*};
}

mod files;
mod threads;

/// What a function returns once it has set `errno`.
trait Failed: Sized {
    const VALUE: Self;

    fn with(errno: c_int) -> Self {
        // SAFETY: the address is that of this thread's `errno`.
        unsafe { *libc::__errno_location() = errno };
        Self::VALUE
    }
}

impl Failed for i32 {
    const VALUE: Self = -1;
}

impl Failed for i64 {
    const VALUE: Self = -1;
}

impl Failed for isize {
    const VALUE: Self = -1;
}

impl<T> Failed for *mut T {
    const VALUE: Self = std::ptr::null_mut();
}
