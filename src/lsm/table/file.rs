//! A table's file: the lengths of its parts, whether it stays open, and when it is deleted.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use crate::util::open_files;

/// How many tables of all stores keep their file open.
static KEPT_FILES: AtomicU64 = AtomicU64::new(0);

/// The size of the checksum that ends each block.
pub const CHECKSUM_BYTES: usize = size_of::<u64>();

/// What the manifest says of a table. The fields with a default are 0 for a table of format 2.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableMeta {
    pub id: u64,
    // The lengths of the file's five parts, in order.
    pub block_bytes: u64,
    pub index_bytes: u64,
    pub filter_bytes: u64,
    #[serde(default)]
    pub fingerprint_bytes: u64,
    pub directory_bytes: u64,
    /// The checksum of the directory.
    pub checksum: u64,
    #[serde(default)]
    pub fingerprint_checksum: u64,
    #[serde(default)]
    pub longest_block: u64,
}

impl TableMeta {
    pub fn filter_offset(&self) -> u64 {
        self.block_bytes + self.index_bytes
    }

    pub(super) fn fingerprint_place(&self) -> Range<u64> {
        let start = self.filter_offset() + self.filter_bytes;
        start..start + self.fingerprint_bytes
    }

    pub fn file_bytes(&self) -> u64 {
        self.fingerprint_place().end + self.directory_bytes
    }

    /// Whether the table is of format 2, and would get fingerprints if it were written again.
    pub fn lacks_fingerprints(&self) -> bool {
        self.filter_bytes > 0 && self.fingerprint_bytes == 0
    }

    pub(super) fn directory_place(&self) -> Range<u64> {
        self.file_bytes() - self.directory_bytes..self.file_bytes()
    }
}

/// A file that is deleted with its last reader, unless a manifest may list it.
pub(super) struct TableFile {
    pub(super) path: PathBuf,
    pub(super) listed: AtomicBool,
    kept: OnceLock<KeptFile>,
}

/// An open file that is counted in `KEPT_FILES`.
struct KeptFile(File);

impl TableFile {
    pub(super) fn new(path: PathBuf, is_listed: bool) -> Self {
        Self {
            path,
            listed: is_listed.into(),
            kept: OnceLock::new(),
        }
    }

    /// Runs `work` on the open file. The file stays open if the tables' share of files allows.
    #[inline]
    pub(super) fn with_open<T>(&self, work: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
        if let Some(KeptFile(file)) = self.kept.get() {
            return work(file);
        }
        let file = File::open(&self.path)?;
        let outcome = work(&file);
        self.keep_open(file);
        outcome
    }

    pub(super) fn keep_open(&self, file: File) {
        let others = KEPT_FILES.fetch_add(1, Relaxed);
        let kept = KeptFile(file);
        if others < open_files::for_tables() {
            // Another thread may have been first, and then this file is closed.
            let _ = self.kept.set(kept);
        }
    }

    #[inline]
    pub(super) fn read_exact_at(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        self.with_open(|file| file.read_exact_at(into, offset))
    }

    pub(super) fn length(&self) -> io::Result<u64> {
        self.with_open(|file| Ok(file.metadata()?.len()))
    }
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        KEPT_FILES.fetch_sub(1, Relaxed);
    }
}

impl Drop for TableFile {
    fn drop(&mut self) {
        if !*self.listed.get_mut() {
            // If this fails, the next start deletes the file.
            let _ = fs::remove_file(&self.path);
        }
    }
}
