//! What all of a store's tables share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::lsm::files::folder::Folder;

pub struct TableContext {
    pub folder: Arc<Folder>,
    pub salt: u64,
    /// The id of the next table to be written.
    pub next_id: AtomicU64,
    /// The memory of all cached indexes, including those that only an old snapshot still holds.
    pub cached_index_bytes: AtomicU64,
    /// How many more bytes of blocks may be mapped.
    pub mappable_bytes: AtomicU64,
    /// How many reads of a block have failed.
    pub(super) failed_reads: AtomicU64,
}

impl TableContext {
    pub fn new(folder: &Arc<Folder>, salt: u64, next_id: u64) -> Self {
        Self {
            folder: folder.clone(),
            salt,
            next_id: next_id.into(),
            cached_index_bytes: 0.into(),
            mappable_bytes: 0.into(),
            failed_reads: 0.into(),
        }
    }

    pub fn failed_reads(&self) -> u64 {
        self.failed_reads.load(Relaxed)
    }

    /// The hash of a key for every table's filter.
    #[inline]
    pub fn hash(&self, key: &[u8]) -> u64 {
        xxh3_64_with_seed(key, self.salt)
    }

    /// The checksum also covers where the bytes belong, so that a misplaced block fails it too.
    #[inline]
    pub fn checksum(&self, table: u64, offset: u64, bytes: &[u8]) -> u64 {
        xxh3_64_with_seed(bytes, self.seed(table, offset))
    }

    /// The seed of the checksum for the bytes at `offset` in a table.
    #[inline]
    pub fn seed(&self, table: u64, offset: u64) -> u64 {
        self.salt ^ table.rotate_right(24) ^ offset
    }
}
