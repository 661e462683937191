//! The data folder: its lock, the names of its files, and errors that name them.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::{Error, Result};

// The extensions of numbered files.
pub const LOG: &str = "log";
pub const TABLE: &str = "table";

pub const RESTORING: &str = "restoring";
pub const FILTERS: &str = "filters";

/// A data folder that this process alone may use.
///
/// Both the folder and its `mark` are locked: a new folder has no `mark` yet, and on NFS only the
/// lock of a regular file is seen by other hosts.
pub struct Folder {
    path: PathBuf,
    handle: File,
    locked_mark: Mutex<Option<File>>,
}

impl Folder {
    /// Makes the folder if it is missing, readable by its owner only, since keys may hold secrets.
    pub fn lock(path: &Path) -> Result<Self> {
        check_meant(path)?;
        create(path).map_err(cannot("create", path))?;
        let folder = Self {
            path: path.into(),
            handle: File::open(path).map_err(cannot("open", path))?,
            locked_mark: Mutex::default(),
        };
        folder.try_lock(&folder.handle)?;
        // If `mark` cannot be opened, the code that reads it later reports that.
        if let Ok(mark) = File::options().write(true).open(folder.mark()) {
            folder.try_lock(&mark)?;
            *folder.locked_mark.lock() = Some(mark);
        }
        Ok(folder)
    }

    /// Creates and locks `mark`, unless it is locked already.
    pub(in crate::lsm) fn lock_new_mark(&self) -> Result<()> {
        let mut locked = self.locked_mark.lock();
        if locked.is_none() {
            let path = self.mark();
            let mark = File::create_new(&path).map_err(cannot("create", &path))?;
            self.try_lock(&mark)?;
            *locked = Some(mark);
        }
        Ok(())
    }

    fn try_lock(&self, file: &File) -> Result<()> {
        file.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => cannot("lock", &self.path)(error),
            TryLockError::WouldBlock => Error::Conflict(format!(
                "the data folder {} is in use by another firstseen process: stop that one, or \
                 choose another folder",
                self.path.display()
            )),
        })
    }

    pub fn unlock(&self) {
        // Closing the handles would do the same, but a child process may have copies of them.
        if let Some(mark) = self.locked_mark.lock().take() {
            let _ = mark.unlock();
        }
        let _ = self.handle.unlock();
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn manifest(&self) -> PathBuf {
        self.path.join("manifest")
    }

    /// A copy of the manifest, which only a repair reads.
    pub fn manifest_copy(&self) -> PathBuf {
        self.path.join("manifest.copy")
    }

    pub fn reserve(&self) -> PathBuf {
        self.path.join("reserve")
    }

    pub fn mark(&self) -> PathBuf {
        self.path.join("mark")
    }

    /// An empty file that is there while a restore is unfinished.
    pub fn restore_marker(&self) -> PathBuf {
        self.path().join(RESTORING)
    }

    /// A file that is there while a repair is unfinished.
    pub fn repair_marker(&self) -> PathBuf {
        self.path().join("repairing")
    }

    /// Where a repair keeps the files that it could not read whole.
    pub fn damaged(&self) -> PathBuf {
        self.path().join("damaged")
    }

    /// The folder of the saved filters.
    pub fn filters(&self) -> PathBuf {
        self.path().join(FILTERS)
    }

    /// The path of a log or a table.
    pub fn numbered(&self, number: u64, extension: &str) -> PathBuf {
        self.path.join(format!("{number:016}.{extension}"))
    }

    /// The numbers of the logs or of the tables, ascending.
    pub fn list(&self, extension: &str) -> Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.path).map_err(cannot("list", &self.path))? {
            let path = entry.map_err(cannot("list", &self.path))?.path();
            if let Some(stem) = path.file_stem().and_then(OsStr::to_str)
                && let Ok(number) = stem.parse()
                && self.numbered(number, extension) == path
            {
                numbers.push(number);
            }
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// False for a new folder, and for what a crash leaves while a store is being created: an empty
    /// first log, and no manifest.
    pub fn has_store(&self) -> Result<bool> {
        let manifest = self.manifest();
        if manifest.try_exists().map_err(cannot("read", &manifest))?
            || !self.list(TABLE)?.is_empty()
        {
            return Ok(true);
        }
        let is_empty =
            |number| fs::metadata(self.numbered(number, LOG)).is_ok_and(|log| log.len() == 0);
        let logs = self.list(LOG)?;
        Ok(logs
            .into_iter()
            .any(|number| number > 1 || !is_empty(number)))
    }

    /// The paths of the store's files, some of which may not exist.
    pub fn store_files(&self) -> Result<Vec<PathBuf>> {
        let mut files = vec![
            self.manifest(),
            self.manifest().with_extension("new"),
            self.mark(),
            self.manifest_copy(),
            self.reserve(),
        ];
        for extension in [LOG, TABLE] {
            for number in self.list(extension)? {
                files.push(self.numbered(number, extension));
            }
        }
        Ok(files)
    }

    /// Deletes the store's files. `mark` holds the lock, so it is only emptied.
    pub fn delete_store(&self) -> Result<()> {
        if let Some(mark) = &*self.locked_mark.lock() {
            mark.set_len(0).map_err(cannot("write", &self.mark()))?;
        }
        for file in self.store_files()? {
            if file != self.mark() {
                remove(&file)?;
            }
        }
        Ok(())
    }

    /// Makes the creation, renaming and removal of files durable.
    pub fn sync(&self) -> Result<()> {
        self.handle.sync_all().map_err(cannot("sync", &self.path))
    }

    pub fn free_bytes(&self) -> Option<u64> {
        let disk = rustix::fs::fstatvfs(&self.handle).ok()?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// The size of the folder's files and saved filters, without the reserve. What cannot be read
    /// is not counted.
    pub fn used_bytes(&self) -> u64 {
        let mut bytes = 0;
        for folder in [&self.path, &self.filters()] {
            let Ok(files) = fs::read_dir(folder) else {
                continue;
            };
            for file in files.flatten() {
                if file.path() != self.reserve()
                    && let Ok(metadata) = file.metadata()
                {
                    bytes += metadata.len();
                }
            }
        }
        bytes
    }
}

/// Refuses to make a folder whose name is surely a mistake.
fn check_meant(path: &Path) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    let why = if path.starts_with("~") {
        "starts with a `~` that no shell has expanded: write the whole path"
    } else if path.to_string_lossy().contains("://") {
        "is a URL: a shared store goes in --store"
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!(
        "the data folder (`data_dir`) {why}"
    )))
}

/// Each new folder's entry is synced, or a power cut could take the whole store with it.
fn create(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing: Vec<_> = path
        .ancestors()
        .take_while(|folder| !folder.exists())
        .collect();
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)?;
    for folder in missing {
        if let Some(parent) = folder.parent() {
            File::open(parent)?.sync_all()?;
        }
    }
    Ok(())
}

/// Deletes a file, unless it is missing already.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(cannot("delete", path)(error)),
        _ => Ok(()),
    }
}

/// For `map_err`: words an I/O error with the file, what was tried, and the remedy.
pub fn cannot(verb: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        let remedy = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some space on its disk",
            _ => "check its disk and permissions",
        };
        Error::Unavailable(format!(
            "cannot {verb} {}: {error}; {remedy}",
            path.display()
        ))
    }
}

/// Like `cannot`, for a file that must be there and whole: a missing or short one is damage.
pub fn cannot_read(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| match error.kind() {
        ErrorKind::NotFound => damaged(path, "it is not there"),
        ErrorKind::UnexpectedEof | ErrorKind::InvalidData => damaged(path, error),
        _ => cannot("read", path)(error),
    }
}

pub fn damaged(path: &Path, detail: impl ToString) -> Error {
    Error::Damaged {
        file: path.into(),
        detail: detail.to_string(),
    }
}
