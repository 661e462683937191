//! Keeps Ctrl-C and SIGTERM from leaving a large temporary file or folder behind.

use std::path::PathBuf;
use std::{fs, io, process, thread};

use tokio::signal::unix::{SignalKind, signal};

/// From now on, either signal removes `path` and ends the process with the shell's usual code.
pub fn remove_on_interrupt(path: PathBuf) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    let _context = runtime.enter();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    thread::spawn(move || {
        let kind = runtime.block_on(async {
            tokio::select! {
                _ = interrupt.recv() => SignalKind::interrupt(),
                _ = terminate.recv() => SignalKind::terminate(),
            }
        });
        // A store that is still running may add a file while its folder is being emptied.
        let removed = || fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        let _ = (0..10).find(|_| removed().is_ok());
        process::exit(128 + kind.as_raw_value());
    });
    Ok(())
}
