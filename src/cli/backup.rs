//! `firstseen backup`

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use futures_util::TryStreamExt;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::connect::{ADMIN_TOKEN, ServerArgs};
use super::console::{ConsoleArgs, counted};
use super::files::is_standard_stream;
use super::interrupt::remove_on_interrupt;
use super::output::standard_output;
use super::{CommandError, Outcome};
use crate::backup::BackupReader;
use crate::model::Record;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  firstseen backup crawl.backup
  firstseen backup - | zstd > crawl.backup.zst

FILE is replaced only by a backup that has passed every check of `firstseen restore`.
Needs the admin token, if the server has tokens.")]
pub struct BackupArgs {
    /// Where to write the backup; `-` is standard output
    file: PathBuf,

    #[command(flatten)]
    console: ConsoleArgs,

    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: BackupArgs) -> Outcome {
    let console = args.console.start(None, false);
    let remote = args.server.connect(ADMIN_TOKEN, &console)?;
    let download = |out: &mut dyn Write| {
        let chunks = remote.call(remote.client.backup())?;
        let reader = StreamReader::new(chunks.map_err(io::Error::other));
        let bytes = SyncIoBridge::new_with_handle(reader, remote.runtime.handle().clone());
        copy_checked(console.bar.wrap_read(bytes), out)
    };

    let counts = if !is_standard_stream(&args.file) {
        replace(&args.file, download)?
    } else if io::stdout().is_terminal() {
        return Err(CommandError::new(
            "a backup is not text: name a file, or a pipe",
        ));
    } else {
        download(&mut standard_output()?)?
    };
    console.summary(format_args!("backed up {counts}"));
    Ok(ExitCode::SUCCESS)
}

/// Puts what `write` wrote at `path` in one durable step, or leaves `path` as it was.
fn replace<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Outcome<T>) -> Outcome<T> {
    let failed = |error: io::Error| format!("cannot write {}: {error}", path.display());
    // A rename onto a link or a device would replace the link or the device itself.
    let destination = match path.canonicalize() {
        Ok(existing) => existing,
        Err(_) => std::path::absolute(path).map_err(failed)?,
    };
    let folder = match destination.parent() {
        Some(folder) if destination.is_file() || !destination.exists() => folder,
        _ => {
            let why = io::Error::other("name a regular file, or `-` for a pipe");
            return Err(failed(why).into());
        }
    };
    let mut partial = tempfile::Builder::new()
        .prefix(".firstseen-backup-")
        .suffix(".partial")
        .tempfile_in(folder)
        .map_err(failed)?;
    remove_on_interrupt(partial.path().to_owned()).map_err(failed)?;

    let written = write(partial.as_file_mut())?;
    partial.as_file().sync_all().map_err(failed)?;
    partial.persist(&destination).map_err(|e| failed(e.error))?;
    let folder = File::open(folder).map_err(failed)?;
    folder.sync_all().map_err(failed)?;
    Ok(written)
}

/// Copies a backup, and checks it on the way.
fn copy_checked(from: impl Read, to: &mut dyn Write) -> Outcome<BackupCounts> {
    let mut tee = Tee {
        from,
        to,
        write_error: None,
    };
    let counts = BackupCounts::of(&mut tee);

    // A closed pipe is a failure too: part of a backup is of no use to anyone.
    let cannot_write = |error| CommandError::new(format!("cannot write the backup: {error}"));
    // A failed write also stops the reading, so it is the error to report.
    if let Some(error) = tee.write_error {
        return Err(cannot_write(error));
    }
    tee.to.flush().map_err(cannot_write)?;
    counts.map_err(|why| CommandError::new(format!("the download failed: {why}")))
}

/// Writes all that is read through it.
struct Tee<'a, R> {
    from: R,
    to: &'a mut dyn Write,
    write_error: Option<io::Error>,
}

impl<R: Read> Read for Tee<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.from.read(buffer)?;
        self.write_error = self.to.write_all(&buffer[..length]).err();
        match &self.write_error {
            None => Ok(length),
            Some(error) => Err(error.kind().into()),
        }
    }
}

/// How many sets and keys a backup holds.
#[derive(Default)]
pub struct BackupCounts {
    sets: u64,
    keys: u64,
}

impl BackupCounts {
    /// Reads a backup to its end, with every check.
    pub fn of(backup: impl Read) -> crate::Result<Self> {
        let mut counts = Self::default();
        for records in BackupReader::new(backup)? {
            counts.count(&records?);
        }
        Ok(counts)
    }

    pub fn count(&mut self, records: &[Record]) {
        for record in records {
            match record {
                Record::Set(_) => self.sets += 1,
                Record::Key(..) => self.keys += 1,
                Record::Lease(..) | Record::Receipt(..) => {}
            }
        }
    }
}

impl fmt::Display for BackupCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sets = counted(self.sets, "set");
        let keys = counted(self.keys, "key");
        write!(f, "{sets} with {keys}")
    }
}
