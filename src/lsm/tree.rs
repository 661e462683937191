//! The store in a data folder: commits, and the rotation from one write-ahead log to the next.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::folder::Folder;
use super::mark::Mark;
use super::memtable::Memtable;
use super::recovery::recover;
use super::runs::TreeSnapshot;
use super::sstable::TableContext;
use super::state::{State, closed};
use super::wal::Wal;
use super::{DiskUse, OrderedMap, Snapshot, WriteBatch, compaction, policy};
use crate::Result;
use crate::util::spawn;

/// The sizes that a memtable may have.
pub const WRITE_BUFFER: RangeInclusive<u64> = 4 << 10..=1 << 30;

/// A log ends early only if it has this many deletions and is this old.
const EARLY_FLUSH_DELETES: u64 = 500;
const EARLY_FLUSH_GAP: Duration = Duration::from_secs(2);

pub struct LsmTree {
    state: Arc<State>,
    /// `None` once closed. Taken before any lock of `state`.
    tail: Mutex<Option<Tail>>,
    write_buffer: usize,
    workers: Mutex<Vec<JoinHandle<()>>>,
}

struct Tail {
    wal: Wal,
    mark: Mark,
    begun: Instant,
    /// The next log's file may exist, and recovery would then ignore further frames in this one.
    ended: bool,
}

impl LsmTree {
    pub fn open(folder: Folder, options: super::LsmOptions) -> Result<Self> {
        let write_buffer = options.write_buffer;
        let write_buffer = write_buffer.clamp(*WRITE_BUFFER.start(), *WRITE_BUFFER.end()) as usize;
        let (state, wal, mark) = recover(folder, write_buffer)?;
        let tree = Self {
            state: Arc::new(state),
            tail: Mutex::new(Some(Tail {
                wal,
                mark,
                begun: Instant::now(),
                ended: false,
            })),
            write_buffer,
            workers: Mutex::default(),
        };
        let flush: fn(&State) = compaction::flush_until_closed;
        let compact = compaction::compact_until_closed;
        for (name, work) in [("flush", flush), ("compact", compact), ("compact", compact)] {
            let state = tree.state.clone();
            let worker = spawn(name, move || work(&state))?;
            tree.workers.lock().push(worker);
        }
        Ok(tree)
    }

    /// Starts a log and a memtable with room for `batch`, once the last sealed one is on disk.
    fn rotate_wal(&self, tail: &mut Tail, batch: &WriteBatch) -> Result<()> {
        while !self.state.runs().sealed.is_empty() {
            self.health()?;
            let mut background = self.state.background.lock();
            if !self.state.runs().sealed.is_empty() {
                let recheck = Duration::from_millis(100);
                self.state.changed.wait_for(&mut background, recheck);
            }
        }
        let full = self.state.runs().active.clone();
        let first = full.next_commit();
        let TableContext { folder, salt, .. } = &*self.state.tables;
        let next = Memtable::new(first, self.write_buffer, std::slice::from_ref(batch), *salt)?;
        tail.ended = true;
        tail.wal = Wal::open(folder, first, 0, *salt, self.write_buffer)?;
        (tail.ended, tail.begun) = (false, Instant::now());
        self.state.change_runs(|runs| {
            runs.active = Arc::new(next);
            // An empty memtable that is too small gives way to one under the same log's name.
            runs.sealed
                .extend((first > full.first_commit).then_some(full));
        });
        Ok(())
    }
}

impl OrderedMap for LsmTree {
    fn snapshot(&self) -> Box<dyn Snapshot> {
        Box::new(TreeSnapshot::new(self.state.runs()))
    }

    fn commit(&self, batch: &WriteBatch) -> Result<()> {
        let mut tail = self.tail.lock();
        let tail = tail.as_mut().ok_or_else(closed)?;
        self.health()?;
        if tail.ended || !self.state.runs().active.has_room(batch) {
            self.rotate_wal(tail, batch)?;
        }
        let active = self.state.runs().active.clone();
        let commit = active.next_commit();
        tail.wal.append(commit, batch)?;
        tail.mark.advance(commit);
        active.apply(batch);
        Ok(())
    }

    /// Ends the log early if it holds enough deletions, so that their space comes back when idle.
    fn maintain(&self) {
        let Some(tail) = &mut *self.tail.lock() else {
            return;
        };
        tail.mark.sync();
        let runs = self.state.runs();
        let recent = runs.active.records_and_deletes();
        let older = policy::entries_and_deletions(&runs.tables);
        if recent.1 >= EARLY_FLUSH_DELETES
            && policy::is_wasteful((recent.0 + older.0, recent.1 + older.1))
            && runs.sealed.is_empty()
            && tail.begun.elapsed() >= EARLY_FLUSH_GAP
        {
            // After a failure, the next commit tries again and reports it.
            let _ = self.rotate_wal(tail, &WriteBatch::default());
        }
    }

    fn health(&self) -> Result<()> {
        self.state.check_open()?;
        let damage = self.state.tables.damage.get().cloned();
        damage
            .or_else(|| self.state.background.lock().flush_failure.clone())
            .map_or(Ok(()), Err)
    }

    fn check_room(&self, _: usize) -> Result<()> {
        Ok(())
    }

    fn set_garbage(&self, _: Arc<dyn super::Garbage>) {}

    fn damage(&self) -> Vec<super::Damage> {
        Vec::new()
    }

    fn disk_use(&self) -> DiskUse {
        self.state.tables.folder.disk_use()
    }

    fn close(&self) {
        self.state.closing.store(true, Ordering::Relaxed);
        self.state.change_runs(|_| {});
        let mut workers = self.workers.lock();
        workers.drain(..).for_each(|worker| drop(worker.join()));
        if let Some(mut tail) = self.tail.lock().take() {
            tail.mark.sync();
            self.state.tables.folder.unlock();
        }
    }
}

impl Drop for LsmTree {
    fn drop(&mut self) {
        self.close();
    }
}
