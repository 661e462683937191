//! Keeps Ctrl-C, SIGTERM and SIGHUP from leaving a large temporary file or folder behind.

use std::path::{Path, PathBuf};
use std::{fs, io, process, thread};

use tokio::signal::unix::{SignalKind, signal};

/// A shell reports a process that a signal ended with this code plus the signal's number.
const SIGNAL_EXIT_BASE: i32 = 128;

const REMOVAL_TRIES: usize = 10;

/// From now on, each signal removes `path` and ends the process with the shell's usual code.
pub fn remove_on_interrupt(path: PathBuf) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    let _context = runtime.enter();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // A handler for SIGHUP would undo `nohup`.
    let mut hangup = if is_ignored(libc::SIGHUP) {
        None
    } else {
        Some(signal(SignalKind::hangup())?)
    };

    thread::spawn(move || {
        let kind = runtime.block_on(async {
            tokio::select! {
                _ = interrupt.recv() => SignalKind::interrupt(),
                _ = terminate.recv() => SignalKind::terminate(),
                Some(()) = async { hangup.as_mut()?.recv().await } => SignalKind::hangup(),
            }
        });
        remove(&path);
        process::exit(SIGNAL_EXIT_BASE + kind.as_raw_value());
    });
    Ok(())
}

/// Tries several times, because a store that is still running may add a file while its folder is
/// being emptied.
fn remove(path: &Path) {
    for _ in 0..REMOVAL_TRIES {
        if fs::remove_file(path).is_ok() || fs::remove_dir_all(path).is_ok() {
            return;
        }
    }
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
