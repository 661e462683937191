//! Standard output, and knowing when lines have really left through it.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::thread;
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};

use crate::cli::input::Lines;
use crate::cli::{CommandError, Outcome};
use crate::model::KeyKind;
use crate::wire::json;
use crate::wire::key::JsonKey;

/// A table's cells are padded to at most this width.
const WIDEST_COLUMN: usize = 80;

/// The pauses between two looks at an unread pipe start at this length, and grow to the longest.
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

pub struct Output {
    /// Standard output, with no buffer of its own.
    file: File,
    is_terminal: bool,
    /// The lines that wait to be printed.
    lines: Vec<u8>,
}

impl Output {
    pub fn new() -> Outcome<Self> {
        Ok(Self {
            file: standard_output()?,
            is_terminal: io::stdout().is_terminal(),
            lines: Vec::new(),
        })
    }

    /// Adds a line. A terminal would obey the control characters in it, so there they are escaped.
    #[inline]
    pub fn push(&mut self, line: &[u8]) {
        if self.is_terminal {
            self.lines.extend(printable(line).bytes());
        } else {
            self.lines.extend_from_slice(line);
        }
        self.lines.push(b'\n');
    }

    pub fn push_json(&mut self, key: &[u8]) {
        let mut line = Vec::with_capacity(key.len() + 2);
        json::write(&mut line, &JsonKey(KeyKind::Bytes, key.into()));
        self.push(&line);
    }

    /// The size of the lines that wait to be printed.
    pub fn waiting_bytes(&self) -> usize {
        self.lines.len()
    }

    /// Adds the chosen keys, and counts them.
    pub fn gather(&mut self, batch: &Lines, chosen: impl IntoIterator<Item = bool>) -> u64 {
        let mut count = 0;
        for (index, is_chosen) in chosen.into_iter().enumerate() {
            if !is_chosen {
                continue;
            }
            if batch.is_json {
                self.push_json(batch.key(index));
            } else {
                self.push(batch.key(index));
            }
            count += 1;
        }
        count
    }

    pub fn print(&mut self) -> Outcome<()> {
        let printed = self.file.write_all(&self.lines);
        self.lines.clear();
        printed.map_err(CommandError::stdout)
    }

    /// Prints, and returns only once the lines are safe to forget: on disk, or taken by the
    /// reader of a pipe or a socket.
    pub fn deliver(&mut self) -> Outcome<()> {
        let kind = self
            .file
            .metadata()
            .map_err(CommandError::stdout)?
            .file_type();
        if kind.is_fifo() || kind.is_socket() {
            return self
                .hand_over(kind.is_socket())
                .map_err(CommandError::stdout);
        }
        self.print()?;
        if kind.is_file() {
            self.file.sync_data().map_err(CommandError::stdout)?;
        }
        Ok(())
    }

    /// A write to a pipe succeeds though nobody ever reads it, and `head` reads more than it uses.
    /// So the last newline follows only once the rest is read: a reader that comes back for it
    /// wanted every line before it.
    fn hand_over(&mut self, is_socket: bool) -> io::Result<()> {
        let (most, last) = self.lines.split_at(self.lines.len().saturating_sub(1));
        for part in [most, last] {
            self.file.write_all(part)?;
            wait_until_read(&self.file, is_socket)?;
        }
        self.lines.clear();
        Ok(())
    }
}

/// On a terminal the columns line up under their headings. Elsewhere tabs separate the cells.
pub fn print_table<const N: usize>(headings: [&str; N], mut rows: Vec<[String; N]>) -> Outcome<()> {
    let mut output = Output::new()?;
    if output.is_terminal && !rows.is_empty() {
        rows.insert(0, headings.map(String::from));
        for column in 0..N - 1 {
            let width = rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
            let width = width.min(WIDEST_COLUMN);
            for row in &mut rows {
                row[column] = format!("{:width$}", row[column]);
            }
        }
    }

    let gap = if output.is_terminal { "  " } else { "\t" };
    for row in &rows {
        output.push(row.join(gap).as_bytes());
    }
    output.print()
}

/// Standard output as a file. Unlike `io::stdout`, this fails if the output is closed.
pub fn standard_output() -> Outcome<File> {
    let file = io::stdout()
        .as_fd()
        .try_clone_to_owned()
        .map_err(CommandError::stdout)?;
    if fcntl_getfl(&file).is_ok_and(|flags| flags & OFlags::RWMODE == OFlags::RDONLY) {
        return Err(CommandError::new(
            "standard output is closed: send it to a file, a pipe or /dev/null",
        ));
    }
    Ok(file.into())
}

fn printable(line: &[u8]) -> String {
    let mut text = String::new();
    for chunk in line.utf8_chunks() {
        for letter in chunk.valid().chars() {
            if letter.is_control() && letter != '\t' {
                text.extend(letter.escape_default());
            } else {
                text.push(letter);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// No system call waits for a pipe or a socket to empty, so this polls.
fn wait_until_read(output: &File, is_socket: bool) -> io::Result<()> {
    let mut pause = FIRST_PAUSE;
    loop {
        // Look for a hang-up first, so that a reader which takes everything and then leaves counts
        // as served.
        let abandoned = poll_faults(output) != 0;
        let is_empty = if is_socket {
            // A socket that is closed with bytes unread empties too, but reports an error.
            unread_in_socket(output)? == 0 && poll_faults(output) & libc::POLLERR == 0
        } else {
            rustix::io::ioctl_fionread(output)? == 0
        };
        if is_empty {
            return Ok(());
        }
        if abandoned {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause + pause / 4);
    }
}

/// The bytes in the send queue. Over TCP, those are only what the other machine has not received.
fn unread_in_socket(socket: &File) -> io::Result<libc::c_int> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int` through the pointer, which is live and not kept.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(bytes)
}

/// With no event asked for, only an error or a hang-up is reported.
fn poll_faults(output: &File) -> libc::c_short {
    let mut request = libc::pollfd {
        fd: output.as_raw_fd(),
        events: 0,
        revents: 0,
    };
    // SAFETY: the pointer is to one live `pollfd`, as the count says, and is not kept.
    unsafe { libc::poll(&mut request, 1, 0) };
    request.revents
}
