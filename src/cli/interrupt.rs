//! Keeps Ctrl-C, SIGTERM and SIGHUP from leaving a large temporary file or folder behind.

use std::path::PathBuf;
use std::{fs, io, process, thread};

use tokio::signal::unix::{SignalKind, signal};

/// From now on, each signal removes `path` and ends the process with the shell's usual code.
pub fn remove_on_interrupt(path: PathBuf) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    let _context = runtime.enter();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // A handler would undo `nohup`.
    let hangup = (!is_ignored(libc::SIGHUP)).then(|| signal(SignalKind::hangup()));
    let mut hangup = hangup.transpose()?;
    thread::spawn(move || {
        let kind = runtime.block_on(async {
            tokio::select! {
                _ = interrupt.recv() => SignalKind::interrupt(),
                _ = terminate.recv() => SignalKind::terminate(),
                Some(()) = async { hangup.as_mut()?.recv().await } => SignalKind::hangup(),
            }
        });
        // A store that is still running may add a file while its folder is being emptied.
        let removed = || fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        let _ = (0..10).find(|_| removed().is_ok());
        process::exit(128 + kind.as_raw_value());
    });
    Ok(())
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
