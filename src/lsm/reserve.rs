//! Disk space that only flushes, merges and commits that move or free data may use.
//!
//! It is held as a file, so that it is still there when something else fills the disk. Work borrows
//! what it needs by shortening the file, which is filled again afterwards.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use super::Purpose;
use super::files::folder::Folder;
use super::run::extents::{self, Run};
use super::run::manifest;

/// The part of the last resort that is for a small commit and a few blocks of the file system.
const LAST_RESORT_BASE: u64 = 32 << 10;
/// Commits may use as much of the reserve as the store's size, up to this...
const COMMITS_BASE: u64 = 1 << 20;
/// ...and a 32nd of its size on top, up to this.
const COMMITS_EXTRA: u64 = 16 << 20;
/// With no more than this beyond the reserve, the disk counts as full. It covers an ordinary
/// claim, so that such claims fail together with the readiness check.
const MIN_SURPLUS: i64 = 640 << 10;
/// The file grows in steps of this size, because btrfs frees only whole steps when it shrinks.
const FILE_STEP: u64 = 256 << 10;
/// A flush writes about this many tables at most.
pub const TABLES_PER_FLUSH: u64 = 64;
/// The rest of a table's last block of the file system, and its lines in the manifests.
const TABLE_OVERHEAD: u64 = 6 << 10;
/// Stands in for the free space of a disk that does not tell, and keeps sums within an `i64`.
const UNLIMITED: u64 = 1 << 60;

/// What a store's runs take on the disk, and what a merge of them needs on top.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    pub table_bytes: u64,
    merge_bytes: u64,
    /// Enough for a small commit and a new manifest, and so to delete a set.
    pub last_resort: u64,
}

impl Footprint {
    /// A merge may have copied all but the last key of one table of each run before it can delete
    /// any, while it writes one more table.
    pub fn of(runs: &[Run]) -> Self {
        let largest_table = |run: &Run| {
            let tables = run.extents.iter().map(|extent| &extent.table);
            tables.map(|table| table.meta.file_bytes()).max()
        };
        let largest: Vec<u64> = runs.iter().filter_map(largest_table).collect();
        let copied_inputs: u64 = largest.iter().sum();
        let next_output = largest.iter().copied().max().unwrap_or(0);
        Self {
            table_bytes: extents::extents(runs).map(extents::Extent::bytes).sum(),
            merge_bytes: copied_inputs + next_output,
            last_resort: LAST_RESORT_BASE + 3 * manifest::length(runs),
        }
    }

    /// The part of the reserve that commits may use.
    fn for_commits(&self, log_bytes: u64) -> u64 {
        let used = self.table_bytes + log_bytes;
        used.min(COMMITS_BASE) + (used / 32).min(COMMITS_EXTRA)
    }

    /// The whole reserve: the part for commits, and enough to flush the logs and to merge.
    fn reserve(&self, log_bytes: u64) -> u64 {
        self.for_commits(log_bytes) + flushed_bytes(log_bytes) + self.merge_bytes + self.last_resort
    }
}

/// What a flush takes: the entries; their index, filter and fingerprints; and each table's overhead.
pub fn flushed_bytes(log_bytes: u64) -> u64 {
    let overhead = (log_bytes / 2).min(TABLES_PER_FLUSH * TABLE_OVERHEAD);
    log_bytes + log_bytes / 8 + overhead
}

/// One measurement of the disk.
#[derive(Clone, Copy, Default)]
pub struct Room {
    /// The space beyond a whole reserve. It is negative if the reserve is short.
    surplus: i64,
    for_commits: i64,
    merge_bytes: i64,
}

impl Room {
    /// The bytes that new data may take. 0 means a full disk.
    pub fn free_bytes(self) -> u64 {
        (self.surplus - MIN_SURPLUS).max(0) as u64
    }

    /// The length of the largest batch that leaves flushes and merges their room.
    pub fn for_batch(self, purpose: Purpose) -> u64 {
        let bytes = match purpose {
            Purpose::Add if self.free_bytes() == 0 => 0,
            Purpose::Add => self.surplus,
            // Whatever has been moved, there is room to free it.
            Purpose::Move => self.surplus + self.for_commits / 4 * 3,
            Purpose::Free => self.surplus + self.for_commits,
        };
        // A batch takes its length in the log, and its `flushed_bytes`.
        bytes.max(0) as u64 / 8 * 3
    }

    /// What a merge may write without taking the room of a flush.
    pub fn for_merges(self) -> u64 {
        (self.surplus + self.for_commits + self.merge_bytes).max(0) as u64
    }

    /// Whether commits have used more than half of their part of the reserve.
    pub fn is_running_out(self) -> bool {
        self.surplus + self.for_commits / 2 < 0
    }
}

pub struct Reserve {
    folder: Arc<Folder>,
    held: Mutex<Held>,
    /// Apart from `held`, so that reading it never waits for the disk.
    room: Mutex<Room>,
}

#[derive(Default)]
struct Held {
    /// `None` while the disk has no space even for an empty file.
    file: Option<File>,
    length: u64,
    /// What the file really takes. On ZFS, for one, `fallocate` succeeds and allocates nothing.
    allocated: u64,
    /// The space that the last `balance` left free.
    left_free: u64,
    /// What is lent to work that is small enough to take the last resort.
    small_loans: u64,
    /// What is lent to other work, which must leave the last resort in the file.
    large_loans: u64,
}

impl Reserve {
    pub fn new(folder: &Arc<Folder>) -> Self {
        Self {
            folder: folder.clone(),
            held: Mutex::default(),
            room: Mutex::default(),
        }
    }

    /// As of the last `balance`.
    pub fn room(&self) -> Room {
        *self.room.lock()
    }

    /// Measures the disk, and brings the file to about the size that the store needs, as far as the
    /// disk and the loans allow.
    pub fn balance(&self, footprint: Footprint, log_bytes: u64) {
        let needed = footprint.reserve(log_bytes);
        let held = &mut *self.held.lock();
        if held.file.is_none() {
            let path = self.folder.reserve();
            held.file = File::options().append(true).create(true).open(path).ok();
            held.measure();
        }

        let free = self.folder.free_bytes().unwrap_or(UNLIMITED).min(UNLIMITED);
        let available = free + held.allocated;
        let surplus = available as i64 - needed as i64;
        *self.room.lock() = Room {
            surplus,
            for_commits: footprint.for_commits(log_bytes) as i64,
            merge_bytes: footprint.merge_bytes as i64,
        };

        let most = held.most_to_hold(available, footprint.last_resort);
        // On a disk with space to spare the file is made larger, so that it need not grow with
        // every commit.
        let slack = if surplus > needed as i64 {
            needed / 4
        } else {
            0
        };
        let target = most.min(needed + slack);
        if held.length < most.min(needed) || held.length > most.min(needed + 2 * slack) {
            // Where the file system cannot do this, the reserve is only a margin of free space.
            let _ = held.resize(target);
            held.measure();
        }
        held.left_free = available.saturating_sub(held.allocated);
    }

    /// Whether the last `balance` left enough free for the present loans.
    pub fn covers_loans(&self) -> bool {
        let held = self.held.lock();
        held.left_free >= held.small_loans + held.large_loans
    }

    /// Has `balance` leave about `bytes` free while `work` runs.
    pub fn lend<T>(&self, bytes: u64, footprint: Footprint, work: impl FnOnce() -> T) -> T {
        let is_large = bytes > footprint.last_resort;
        // Any work may need a new manifest, and a few blocks of the file system.
        let loan = bytes + footprint.last_resort;
        *self.held.lock().loans(is_large) += loan;

        let outcome = work();

        let mut held = self.held.lock();
        let loans = held.loans(is_large);
        assert!(
            *loans >= loan,
            "the reserve must not get back more than it lent"
        );
        *loans -= loan;
        outcome
    }
}

impl Held {
    fn measure(&mut self) {
        if let Some(Ok(about)) = self.file.as_ref().map(File::metadata) {
            self.length = about.len();
            self.allocated = about.len().min(about.blocks() * 512);
        }
    }

    fn resize(&self, target: u64) -> io::Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let mut length = self.length;
        if length > target {
            length = target / FILE_STEP * FILE_STEP;
            file.set_len(length)?;
        }
        while length < target {
            let end = (length + 1).next_multiple_of(FILE_STEP).min(target);
            fallocate(file, FallocateFlags::empty(), length, end - length)?;
            length = end;
        }
        Ok(())
    }

    fn loans(&mut self, is_large: bool) -> &mut u64 {
        if is_large {
            &mut self.large_loans
        } else {
            &mut self.small_loans
        }
    }

    /// How much of the `available` space the loans leave for the file. Loans are granted whatever
    /// the disk has, and another program may have filled it, so they can exceed `available`.
    fn most_to_hold(&self, available: u64, last_resort: u64) -> u64 {
        let after_large_loans = available.saturating_sub(self.large_loans);
        let with_last_resort = after_large_loans.max(last_resort.min(available));
        with_last_resort.saturating_sub(self.small_loans)
    }
}
