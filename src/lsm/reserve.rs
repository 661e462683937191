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
        let largest = |run: &Run| {
            run.extents
                .iter()
                .map(|it| it.table.meta.file_bytes())
                .max()
        };
        let largest = Vec::from_iter(runs.iter().filter_map(largest));
        Self {
            table_bytes: extents::extents(runs).map(extents::Extent::bytes).sum(),
            merge_bytes: largest.iter().chain(largest.iter().max()).sum(),
            last_resort: (32 << 10) + 3 * manifest::length(runs),
        }
    }

    /// The part of the reserve that commits may use.
    pub fn for_commits(&self, log_bytes: u64) -> u64 {
        let used = self.table_bytes + log_bytes;
        used.min(1 << 20) + (used / 32).min(16 << 20)
    }

    /// The whole reserve: also enough to flush the logs, and to merge.
    pub fn reserve(&self, log_bytes: u64) -> u64 {
        self.for_commits(log_bytes) + log_bytes + self.merge_bytes + self.last_resort
    }
}

pub struct Reserve {
    folder: Arc<Folder>,
    held: Mutex<Held>,
    room: AtomicI64,
}

#[derive(Default)]
struct Held {
    /// Missing while the disk has no room even for an empty file.
    file: Option<File>,
    bytes: u64,
    /// What is lent to work that may take the last resort, and to larger work.
    lent: [u64; 2],
}

impl Reserve {
    pub fn new(folder: &Arc<Folder>) -> Self {
        Self {
            folder: folder.clone(),
            held: Mutex::default(),
            room: 0.into(),
        }
    }

    /// The bytes that new data could take at the last `balance`; negative if the reserve is short.
    pub fn surplus(&self) -> i64 {
        self.room.load(Relaxed)
    }

    /// Brings the file to about the size that a store needs, as far as the disk and loans allow.
    pub fn balance(&self, footprint: Footprint, log_bytes: u64) {
        let needed = footprint.reserve(log_bytes);
        let held = &mut *self.held.lock();
        if held.file.is_none() {
            let mut options = File::options();
            held.file = options
                .append(true)
                .create(true)
                .open(self.folder.reserve())
                .ok();
            held.bytes = held.file.as_ref().map_or(0, len);
        }
        let free = self.folder.free_bytes().unwrap_or(1 << 60).min(1 << 60);
        let available = free + held.bytes;
        let room = available as i64 - needed as i64;
        self.room.store(room, Relaxed);
        let [small, large] = held.lent;
        let kept = footprint.last_resort.min(available);
        let most = available
            .saturating_sub(large)
            .max(kept)
            .saturating_sub(small);
        // With room to spare it is made larger, so that it need not grow with every commit.
        let spare = if room > needed as i64 { needed / 4 } else { 0 };
        let (Some(file), target) = (&held.file, most.min(needed + spare)) else {
            return;
        };
        if held.bytes < most.min(needed) {
            // Where the file system cannot do this, the reserve is only a margin of free space.
            let _ = fallocate(file, FallocateFlags::empty(), 0, target);
        } else if held.bytes > most.min(needed + 2 * spare) {
            let _ = file.set_len(target);
        } else {
            return;
        }
        held.bytes = len(file);
    }

    /// Has `balance` leave about `bytes` free while `work` runs.
    pub fn lend<T>(&self, bytes: u64, footprint: Footprint, work: impl FnOnce() -> T) -> T {
        let kind = usize::from(bytes > footprint.last_resort);
        // Any work may need a new manifest, and a few blocks of the file system.
        let bytes = bytes + footprint.last_resort;
        self.held.lock().lent[kind] += bytes;
        let outcome = work();
        self.held.lock().lent[kind] -= bytes;
        outcome
    }
}

fn len(file: &File) -> u64 {
    file.metadata().map_or(0, |about| about.len())
}
