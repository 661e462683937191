//! A durable, ordered map from bytes to bytes. It knows nothing of sets or leases, though `Folder`
//! also names the engine's other files.
//!
//! On disk it is a log-structured merge tree. A commit is one synced append to a log, mirrored in a
//! memtable. A full memtable is flushed to a sorted *run*, and runs are merged in the background.
//! A run is cut into tables of bounded size, so a merge frees its inputs as it goes.
//!
//! Each part imports only from those above it, and from the traits and types in this file.
//!
//! | Part | Contents |
//! |---|---|
//! | `encoding/` | Blocks, indexes, key ranges, write batches and the merging of cursors, without I/O |
//! | `files/` | The data folder, its errors, and what is known of damage |
//! | `log/` | The write-ahead log, its replay, and the mark of the last commit |
//! | `memtable/` | One log's commits in memory |
//! | `table/` | One sorted, immutable file |
//! | `run/` | Runs of tables: writing them, searching them, and the manifest that lists them |
//! | `version` | The memtables and runs at one instant, and snapshots of them |
//! | `reserve` | The disk space that is kept for flushes, merges and commits that free data |
//! | `state` | What the committing thread and the background threads share, and its locks |
//! | `compaction/` | The two background threads, which flush memtables and merge runs |
//! | `recovery/` | Opening, upgrading, verifying and repairing a folder |
//! | `tree` | [`LsmTree`], which commits and owns the threads |

mod compaction;
mod encoding;
mod files;
mod log;
mod memtable;
mod recovery;
mod reserve;
mod run;
mod state;
pub mod table;
mod tree;
mod version;

pub use encoding::write_batch::{Op, OpKind, WriteBatch};
pub use encoding::{block, index, keys};
pub use files::damage::{Damage, Loss};
pub use files::folder::Folder;
pub use files::sync_pacer::SyncPacer;
pub use log::wal;
pub use recovery::repair::{Progress, Repair, Verified, repair, verify};
pub use tree::{LsmTree, WRITE_BUFFER};

use std::path::PathBuf;
use std::sync::Arc;

use crate::Result;

pub type Slice = Box<[u8]>;

/// Keys with their values, in ascending order of key. Its first error ends it.
pub type Scan = Box<dyn Iterator<Item = Result<(Slice, Slice)>> + Send>;

/// The store, as the engine sees it. No key is empty or starts with the byte 255.
pub trait OrderedMap: Send + Sync {
    /// Everything committed so far, and nothing later. Cheap.
    fn snapshot(&self) -> Box<dyn Snapshot>;

    /// Makes a batch durable and only then visible, all of it or none.
    ///
    /// A batch that fails is not visible. It may still turn up, whole, after a crash, but never
    /// once a later commit has succeeded.
    fn commit(&self, batch: &WriteBatch) -> Result<()>;

    /// The number of the last commit. Commits are numbered in order, over the store's whole life.
    fn last_commit(&self) -> u64;

    /// About how much [`Snapshot::scan_in_parts`] would read for what came after a commit.
    fn bytes_after(&self, commit: u64) -> u64;

    /// The length of the largest batch that the disk has room for. Cheap.
    ///
    /// `commit` does not check this, so that a few tiny commits can go ahead on any disk.
    fn room(&self, purpose: Purpose) -> u64;

    /// Whether background work may yet add to the room.
    fn freeing(&self) -> Freeing;

    /// Replaces the rule for what merges may drop, and has the store look for such data. Until that
    /// data is dropped, reads still find it.
    fn set_garbage(&self, garbage: Arc<dyn Garbage>);

    /// The damage that reads, merges and the scrub have found, and that is still there.
    fn damage(&self) -> Vec<Damage>;

    /// How many reads of a block have failed so far.
    fn failed_reads(&self) -> u64;

    /// Called between commits a few times per second, for work that no commit would start.
    fn maintain(&self);

    /// Fails while a failed flush keeps the store from committing.
    fn health(&self) -> Result<()>;

    fn disk_use(&self) -> DiskUse;

    /// The store's data folder.
    fn dir(&self) -> PathBuf;

    /// Stops background work and lets another process in. Later commits fail.
    fn close(&self);
}

/// What a commit does to the size of the store, once merges have dropped what it replaces. Each
/// purpose has more room than the one before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Add,
    /// It stores data under another key, and so takes little more.
    Move,
    Free,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Freeing {
    UnderWay,
    /// The disk is full, and merges wait for readers to let go of the tables that they replaced.
    HeldByReaders,
    /// Flushes or merges fail, and are being retried.
    Failing,
    Done,
}

/// How far a read may go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// The read never waits for the disk.
    Memory,
    Disk,
}

/// Takes a key's index and its value.
pub type Found<'a> = &'a mut dyn FnMut(usize, &[u8]) -> Result<()>;

pub trait Snapshot: Send + Sync {
    /// Calls `found` for each key that has a value, in any order, and returns the indexes of those
    /// that are out of `reach`. Some hundreds of keys at a time are quickest.
    fn get_each(&self, keys: &[&[u8]], reach: Reach, found: Found<'_>) -> Result<Vec<usize>>;

    fn get(&self, key: &[u8]) -> Result<Option<Slice>> {
        let mut value = None;
        self.get_each(&[key], Reach::Disk, &mut |_, found| {
            value = Some(found.into());
            Ok(())
        })?;
        Ok(value)
    }

    /// The keys that start with `prefix`, from `from` on. The prefix is not empty, and `from`
    /// starts with it.
    fn scan_from(&self, prefix: &[u8], from: &[u8]) -> Scan;

    /// Like `scan_from`, but leaves out what damaged blocks hold or may hide, for work that must
    /// go on. It has left nothing out if [`OrderedMap::failed_reads`] is the same afterwards.
    fn scan_readable(&self, prefix: &[u8], from: &[u8]) -> Scan {
        self.scan_from(prefix, from)
    }

    /// Up to `parts` scans that together give the keys with `prefix` that were put after a commit.
    /// Unless that commit is 0, they may give other keys too.
    fn scan_in_parts(&self, prefix: &[u8], _after_commit: u64, _parts: usize) -> Vec<Scan> {
        vec![self.scan(prefix)]
    }

    fn scan(&self, prefix: &[u8]) -> Scan {
        self.scan_from(prefix, prefix)
    }
}

/// Entries that nobody will read again, although they were never deleted.
pub trait Garbage: Send + Sync {
    /// Whether every key from `first` to `last`, both included, is garbage, whatever its value.
    fn covers(&self, first: &[u8], last: &[u8]) -> bool;

    /// Whether this value is as good as a deletion of its key.
    fn has_expired(&self, key: &[u8], value: &[u8]) -> bool;
}

#[derive(Debug, Clone, Copy)]
pub struct LsmOptions {
    /// The size of a memtable, of which there are two at most.
    pub write_buffer: u64,
    /// The memory for tables' indexes and filters. Those that do not fit are read as needed.
    pub index_memory: u64,
    /// How much of the tables may be mapped. The rest is read with system calls.
    pub mapped_bytes: u64,
    /// How many threads a flush may use. The merges may use as many again.
    pub threads: usize,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct DiskUse {
    pub used_bytes: u64,
    /// What new data may still take.
    pub free_bytes: u64,
}
