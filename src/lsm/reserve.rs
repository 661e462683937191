//! Disk space that only flushes, merges and commits that free data may use.
//!
//! It is held as a file, so that it is still there when something else fills the disk. Work borrows
//! what it needs by shortening the file, which is filled again afterwards.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use super::files::folder::Folder;
use super::run::extents::{self, Run};
use super::run::manifest;

/// The part of the last resort that is for a small commit and a few blocks of the file system.
const LAST_RESORT_BASE: u64 = 32 << 10;
/// Commits may use as much of the reserve as the store's size, up to this...
const COMMITS_BASE: u64 = 1 << 20;
/// ...and a 32nd of its size on top, up to this.
const COMMITS_EXTRA: u64 = 16 << 20;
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
    pub fn for_commits(&self, log_bytes: u64) -> u64 {
        let used = self.table_bytes + log_bytes;
        used.min(COMMITS_BASE) + (used / 32).min(COMMITS_EXTRA)
    }

    /// The whole reserve: the part for commits, and enough to flush the logs and to merge.
    pub fn reserve(&self, log_bytes: u64) -> u64 {
        self.for_commits(log_bytes) + log_bytes + self.merge_bytes + self.last_resort
    }
}

pub struct Reserve {
    folder: Arc<Folder>,
    held: Mutex<Held>,
    surplus: AtomicI64,
}

#[derive(Default)]
struct Held {
    /// `None` while the disk has no space even for an empty file.
    file: Option<File>,
    /// The length of the file.
    bytes: u64,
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
            surplus: 0.into(),
        }
    }

    /// The disk space beyond a whole reserve, as of the last `balance`. It is negative if the
    /// reserve is short.
    pub fn surplus(&self) -> i64 {
        self.surplus.load(Relaxed)
    }

    /// Measures the disk, and brings the file to about the size that the store needs, as far as the
    /// disk and the loans allow.
    pub fn balance(&self, footprint: Footprint, log_bytes: u64) {
        let needed = footprint.reserve(log_bytes);
        let held = &mut *self.held.lock();
        if held.file.is_none() {
            let path = self.folder.reserve();
            held.file = File::options().append(true).create(true).open(path).ok();
            held.bytes = held.file.as_ref().map_or(0, len);
        }

        let free = self.folder.free_bytes().unwrap_or(UNLIMITED).min(UNLIMITED);
        let available = free + held.bytes;
        let surplus = available as i64 - needed as i64;
        self.surplus.store(surplus, Relaxed);

        let Some(file) = &held.file else {
            return;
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
        if held.bytes < most.min(needed) {
            // Where the file system cannot do this, the reserve is only a margin of free space.
            let _ = fallocate(file, FallocateFlags::empty(), 0, target);
        } else if held.bytes > most.min(needed + 2 * slack) {
            let _ = file.set_len(target);
        } else {
            return;
        }
        held.bytes = len(file);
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

fn len(file: &File) -> u64 {
    file.metadata().map_or(0, |about| about.len())
}
