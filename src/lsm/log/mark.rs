//! The number of the last commit, kept outside the log.
//!
//! A log that ends early looks just like one whose last write was torn; the mark tells them apart.
//! It is written after each sync of the log and before the reply, so it is exact after a crash of
//! the process. It is synced a few times per second, so after a power cut it may lag, but never
//! lead.

use std::fs::File;
use std::os::unix::fs::FileExt;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Result;
use crate::lsm::files::folder::{Folder, cannot, cannot_read, damaged};

/// The file holds a commit's number and its checksum.
pub const MARK_BYTES: usize = 16;

pub struct Mark {
    file: File,
    salt: u64,
    unsynced: bool,
}

impl Mark {
    pub fn create(folder: &Folder, salt: u64, commit: u64) -> Result<()> {
        folder.lock_new_mark()?;
        let path = folder.mark();
        let file = File::create(&path).map_err(cannot("write", &path))?;
        file.write_all_at(&encode(commit, salt), 0)
            .map_err(cannot("write", &path))?;
        file.sync_all().map_err(cannot("write", &path))
    }

    /// The commit that the folder's mark names.
    pub fn read(folder: &Folder, salt: u64) -> Result<u64> {
        let path = folder.mark();
        let mut bytes = [0; MARK_BYTES];
        let file = File::open(&path).map_err(cannot_read(&path))?;
        file.read_exact_at(&mut bytes, 0)
            .map_err(cannot_read(&path))?;

        let commit = u64::from_le_bytes(bytemuck::pod_read_unaligned(&bytes[..8]));
        if encode(commit, salt) != bytes {
            return Err(damaged(&path, "its checksum does not match"));
        }
        Ok(commit)
    }

    pub fn open(folder: &Folder, salt: u64) -> Result<Self> {
        let path = folder.mark();
        let file = File::options().write(true).open(&path);
        Ok(Self {
            file: file.map_err(cannot("write", &path))?,
            salt,
            unsynced: false,
        })
    }

    /// Ignores a failure: the commit is durable already, and a mark that lags is still true.
    pub fn advance(&mut self, commit: u64) {
        let written = self.file.write_all_at(&encode(commit, self.salt), 0);
        if written.is_ok() {
            self.unsynced = true;
        }
    }

    /// After a failure, the next call tries again.
    pub fn sync(&mut self) {
        if self.unsynced && self.file.sync_data().is_ok() {
            self.unsynced = false;
        }
    }
}

fn encode(commit: u64, salt: u64) -> [u8; MARK_BYTES] {
    let number = commit.to_le_bytes();
    bytemuck::cast([number, xxh3_64_with_seed(&number, salt).to_le_bytes()])
}
