//! Standard output, and knowing when lines have really left through it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::thread;
use std::time::Duration;

use crate::cli::input::Lines;
use crate::cli::{Failure, Outcome};

pub struct Output {
    /// Unbuffered.
    file: File,
    lines: Vec<u8>,
}

impl Output {
    pub fn new() -> Outcome<Self> {
        let file = io::stdout().as_fd().try_clone_to_owned();
        Ok(Self {
            file: file.map_err(Failure::stdout)?.into(),
            lines: Vec::new(),
        })
    }

    /// Makes the chosen keys the next lines to go out, and counts them.
    pub fn gather(&mut self, batch: &Lines, chosen: impl IntoIterator<Item = bool>) -> u64 {
        self.lines.clear();
        let mut count = 0;
        for (index, _) in chosen.into_iter().enumerate().filter(|&(_, chosen)| chosen) {
            self.lines.extend_from_slice(batch.key(index));
            self.lines.push(b'\n');
            count += 1;
        }
        count
    }

    pub fn print(&mut self) -> Outcome<()> {
        self.file.write_all(&self.lines).map_err(Failure::stdout)
    }

    /// Prints, and returns only once the lines are safe to forget: on disk, or taken by a pipe's
    /// reader.
    pub fn deliver(&mut self) -> Outcome<()> {
        let kind = self.file.metadata().map_err(Failure::stdout)?.file_type();
        if kind.is_fifo() {
            return self.hand_over().map_err(Failure::stdout);
        }
        self.print()?;
        if kind.is_file() {
            self.file.sync_data().map_err(Failure::stdout)
        } else {
            Ok(())
        }
    }

    /// A write to a pipe succeeds though nobody ever reads it, and `head` reads more than it uses.
    /// So the last newline follows only once the rest is read: a reader that comes back for it
    /// wanted every line before it.
    fn hand_over(&mut self) -> io::Result<()> {
        let (most, last) = self.lines.split_at(self.lines.len().saturating_sub(1));
        for part in [most, last] {
            self.file.write_all(part)?;
            wait_until_read(&self.file)?;
        }
        Ok(())
    }
}

/// No system call waits for a pipe to empty, so this polls.
fn wait_until_read(pipe: &File) -> io::Result<()> {
    let mut pause = Duration::from_micros(20);
    loop {
        // Asked first, so that a reader which takes everything and then leaves counts as served.
        let abandoned = has_no_reader(pipe);
        if rustix::io::ioctl_fionread(pipe)? == 0 {
            return Ok(());
        }
        if abandoned {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        thread::sleep(pause);
        pause = Duration::from_millis(20).min(pause + pause / 4);
    }
}

fn has_no_reader(pipe: &File) -> bool {
    // With no event asked for, only an error or a hang-up is reported.
    let mut request = libc::pollfd {
        fd: pipe.as_raw_fd(),
        events: 0,
        revents: 0,
    };
    // SAFETY: the pointer is to one live `pollfd`, as the count says, and is not kept.
    unsafe { libc::poll(&mut request, 1, 0) > 0 }
}
