//! A table's file: the lengths of its parts, and when it is deleted.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};

/// The size of the checksum that ends each block.
pub const CHECKSUM_BYTES: usize = size_of::<u64>();

/// What the manifest says of a table.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableMeta {
    pub id: u64,
    // The lengths of the file's four parts, in order.
    pub block_bytes: u64,
    pub index_bytes: u64,
    pub filter_bytes: u64,
    pub directory_bytes: u64,
    /// The checksum of the directory.
    pub checksum: u64,
}

impl TableMeta {
    pub fn filter_offset(&self) -> u64 {
        self.block_bytes + self.index_bytes
    }

    pub fn file_bytes(&self) -> u64 {
        self.filter_offset() + self.filter_bytes + self.directory_bytes
    }

    pub(super) fn directory_place(&self) -> Range<u64> {
        self.file_bytes() - self.directory_bytes..self.file_bytes()
    }
}

/// A file that is deleted with its last reader, unless a manifest may list it.
pub(super) struct TableFile {
    pub(super) path: PathBuf,
    pub(super) file: File,
    pub(super) listed: AtomicBool,
}

impl Drop for TableFile {
    fn drop(&mut self) {
        if !*self.listed.get_mut() {
            // If this fails, the next start deletes the file.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
