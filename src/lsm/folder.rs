//! The data folder: its lock, the names of its files, and errors that name them.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::DiskUse;
use crate::{Error, Result};

pub const LOG: &str = "log";
pub const TABLE: &str = "table";

/// A data folder that this process alone may use.
pub struct Folder {
    path: PathBuf,
    handle: File,
}

impl Folder {
    /// Makes the folder if it is missing, readable by its owner only, since keys may hold secrets.
    pub fn lock(path: &Path) -> Result<Self> {
        check_meant(path)?;
        create(path).map_err(cannot("create", path))?;
        let handle = File::open(path).map_err(cannot("open", path))?;
        match handle.try_lock() {
            Ok(()) => Ok(Self {
                path: path.into(),
                handle,
            }),
            Err(TryLockError::Error(error)) => Err(cannot("lock", path)(error)),
            Err(TryLockError::WouldBlock) => Err(Error::Conflict(format!(
                "the data folder {} is in use by another firstseen process: stop that one, or \
                 choose another folder",
                path.display()
            ))),
        }
    }

    pub fn unlock(&self) {
        // Closing the handle would do the same, only later.
        let _ = self.handle.unlock();
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn manifest(&self) -> PathBuf {
        self.path.join("manifest")
    }

    pub fn mark(&self) -> PathBuf {
        self.path.join("mark")
    }

    pub fn numbered(&self, number: u64, extension: &str) -> PathBuf {
        self.path.join(format!("{number:016}.{extension}"))
    }

    /// The numbers of the logs or of the tables, ascending.
    pub fn list(&self, extension: &str) -> Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.path).map_err(cannot("list", &self.path))? {
            let path = entry.map_err(cannot("list", &self.path))?.path();
            let number = path
                .file_stem()
                .and_then(|stem| stem.to_str()?.parse().ok());
            numbers.extend(number.filter(|&number| self.numbered(number, extension) == path));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// False for a new folder, and for what a crash while making one leaves.
    pub fn has_store(&self) -> Result<bool> {
        let written = |&number: &u64| {
            number > 1 || !fs::metadata(self.numbered(number, LOG)).is_ok_and(|wal| wal.len() == 0)
        };
        let manifest = self.manifest();
        Ok(manifest.try_exists().map_err(cannot("read", &manifest))?
            || !self.list(TABLE)?.is_empty()
            || self.list(LOG)?.iter().any(written))
    }

    /// Some may be missing.
    pub fn store_files(&self) -> Result<Vec<PathBuf>> {
        let staged = self.manifest().with_extension("new");
        let mut files = vec![self.manifest(), staged, self.mark()];
        for extension in [LOG, TABLE] {
            let numbers = self.list(extension)?.into_iter();
            files.extend(numbers.map(|number| self.numbered(number, extension)));
        }
        Ok(files)
    }

    pub fn delete_store(&self) -> Result<()> {
        self.store_files()?.iter().try_for_each(|file| remove(file))
    }

    /// Makes the creation, renaming and removal of files durable.
    pub fn sync(&self) -> Result<()> {
        self.handle.sync_all().map_err(cannot("sync", &self.path))
    }

    pub fn free_bytes(&self) -> Option<u64> {
        let disk = rustix::fs::fstatvfs(&self.handle).ok()?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    pub fn disk_use(&self) -> DiskUse {
        let files = fs::read_dir(&self.path).into_iter().flatten();
        DiskUse {
            used_bytes: files
                .filter_map(|file| Some(file.ok()?.metadata().ok()?.len()))
                .sum(),
            free_bytes: self.free_bytes().unwrap_or(0),
        }
    }
}

/// Refuses to make a folder whose name is surely a mistake.
fn check_meant(path: &Path) -> Result<()> {
    let why = if path.exists() {
        return Ok(());
    } else if path.starts_with("~") {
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
    let mut parents = missing.iter().filter_map(|folder| folder.parent());
    parents.try_for_each(|parent| File::open(parent)?.sync_all())
}

pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(cannot("delete", path)(error)),
        _ => Ok(()),
    }
}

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

/// For a file that must be there, whole.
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
