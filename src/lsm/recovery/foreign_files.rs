//! Tells our files from other people's, so that a new store never overwrites or deletes theirs.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use crate::lsm::files::folder::{FILTERS, Folder, LOG, RESTORING, TABLE, cannot};
use crate::lsm::log::mark::MARK_BYTES;
use crate::lsm::run::manifest::HEADER;
use crate::{Error, Result};

impl Folder {
    /// Whether a restore is unfinished. A file of the marker's name that is not empty is not ours.
    pub fn is_restoring(&self) -> bool {
        start_of(&self.restore_marker()).is_some_and(|bytes| bytes.is_empty())
    }

    /// Refuses a folder with no store in which something else has one of a store's names.
    pub fn check_no_clash(&self) -> Result<()> {
        let names: &[&str] = if !self.has_store()? {
            &[
                "manifest.new",
                "manifest.copy",
                "mark",
                "reserve",
                FILTERS,
                RESTORING,
            ]
        } else if self.list(LOG)?.is_empty() && self.list(TABLE)?.is_empty() {
            // A file named `manifest` is the only sign of a store, and may be someone else's.
            &["manifest"]
        } else {
            &[]
        };
        for name in names {
            let path = self.path().join(name);
            let is_foreign = path.symlink_metadata().is_ok()
                && !start_of(&path).is_some_and(|start| is_of_a_new_store(name, &start));
            if is_foreign {
                return Err(Error::Conflict(format!(
                    "{} is not a data folder, and a store would need the name of its `{name}`: \
                     choose a new or empty folder",
                    self.path().display()
                )));
            }
        }
        Ok(())
    }

    /// Refuses a folder with anything but a store's own files, hidden files and `lost+found`.
    pub fn check_no_strangers(&self) -> Result<()> {
        let mut ours = self.store_files()?;
        ours.push(self.restore_marker());
        for entry in fs::read_dir(self.path()).map_err(cannot("list", self.path()))? {
            let entry = entry.map_err(cannot("list", self.path()))?;
            let name = entry.file_name();
            let ignored = name == "lost+found" || name.as_encoded_bytes().starts_with(b".");
            if !ignored && !ours.contains(&entry.path()) {
                return Err(Error::Conflict(format!(
                    "{} is not empty, as it holds {name:?}: restore into a new or empty folder",
                    self.path().display()
                )));
            }
        }
        Ok(())
    }
}

/// Whether a file could be what a first start wrote before it crashed, or a torn part of that.
fn is_of_a_new_store(name: &str, start: &[u8]) -> bool {
    let is_blank = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
    match name {
        // A new mark names commit 0, in its first 8 bytes.
        "mark" => start.len() <= MARK_BYTES && is_blank(&start[..start.len().min(8)]),
        "manifest" | "manifest.new" => HEADER.as_bytes().starts_with(start) || is_blank(start),
        RESTORING => start.is_empty(),
        _ => false,
    }
}

/// The first bytes of a regular file, as many as a manifest's header has.
fn start_of(path: &Path) -> Option<Vec<u8>> {
    if !path.is_file() {
        return None;
    }
    let file = File::open(path).ok()?;
    let mut start = Vec::new();
    file.take(HEADER.len() as u64)
        .read_to_end(&mut start)
        .ok()?;
    Some(start)
}
