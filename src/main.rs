//! The `firstseen` program, whose commands are in the library's `cli` module.

fn main() -> std::process::ExitCode {
    firstseen::internals::cli::main()
}

/// Before `main`, Rust replaces a closed standard output with `/dev/null`, and keys that went nowhere
/// would count as printed. This runs earlier, and puts a file there that cannot be written.
#[cfg(target_os = "linux")]
#[used]
// SAFETY: the section holds pointers to functions that the loader calls, which this is.
#[unsafe(link_section = ".init_array")]
static KEEP_OUTPUT_CLOSED: extern "C" fn() = {
    extern "C" fn keep_output_closed() {
        // SAFETY: the path is a C string, no other thread runs yet, and nothing owns the descriptor.
        unsafe {
            if libc::fcntl(libc::STDOUT_FILENO, libc::F_GETFD) < 0 {
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY);
                libc::dup2(null, libc::STDOUT_FILENO);
            }
        }
    }
    keep_output_closed
};
