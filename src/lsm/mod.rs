//! A durable, ordered map from bytes to bytes. It knows nothing of sets or leases, though `Folder`
//! also names the engine's other files.
//!
//! On disk it is a log-structured merge tree. A commit is one synced append to a log, mirrored in a
//! memtable; a full memtable is sorted into a table file, and tables are merged in the background.

pub mod block;
mod compaction;
mod folder;
mod foreign_files;
pub mod index;
mod manifest;
mod mark;
mod memtable;
mod merge;
mod policy;
mod recovery;
mod runs;
mod sstable;
mod sstable_writer;
mod state;
mod tree;
pub mod wal;
mod write_batch;

pub use folder::Folder;
pub use tree::{LsmTree, WRITE_BUFFER};
pub use write_batch::{Op, OpKind, WriteBatch};

use crate::Result;

pub type Slice = Box<[u8]>;

/// Keys with their values, in ascending order of key. Its first error ends it.
pub type Scan = Box<dyn Iterator<Item = Result<(Slice, Slice)>> + Send>;

pub trait OrderedMap: Send + Sync {
    /// Everything committed so far, and nothing later. Cheap.
    fn snapshot(&self) -> Box<dyn Snapshot>;

    /// Makes a batch durable and only then visible, all of it or none.
    ///
    /// A batch that fails is not visible. It may still turn up, whole, after a crash, but never
    /// once a later commit has succeeded.
    fn commit(&self, batch: &WriteBatch) -> Result<()>;

    /// Called between commits a few times per second, for work that no commit would start.
    fn maintain(&self);

    /// Fails while damage or a failed flush keeps the store from committing.
    fn health(&self) -> Result<()>;

    fn disk_use(&self) -> DiskUse;

    /// Stops background work and lets another process in. Later commits fail.
    fn close(&self);
}

pub trait Snapshot: Send + Sync {
    fn get(&self, key: &[u8]) -> Result<Option<Slice>>;

    /// The keys that start with `prefix`, from `from` on. The prefix is not empty, and `from`
    /// starts with it.
    fn scan_from(&self, prefix: &[u8], from: &[u8]) -> Scan;

    fn scan(&self, prefix: &[u8]) -> Scan {
        self.scan_from(prefix, prefix)
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct DiskUse {
    pub used_bytes: u64,
    pub free_bytes: u64,
}
