//! The store in a data folder: commits, and the rotation from one write-ahead log to the next.

use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::compaction;
use super::compaction::flush;
use super::files::folder::{Folder, cannot};
use super::log::mark::Mark;
use super::log::wal::{MAX_PADDING, Wal};
use super::memtable::Memtable;
use super::recovery::open::recover;
use super::run::extents;
use super::state::{State, closed};
use super::version::TreeSnapshot;
use super::{Damage, DiskUse, Garbage, LsmOptions, OrderedMap, Snapshot, WriteBatch};
use crate::util::{Size, spawn_background};
use crate::{Error, Result};

/// The sizes that a memtable may have.
pub const WRITE_BUFFER: RangeInclusive<u64> = 4 << 10..=1 << 30;

/// A log's frames and a memtable's offsets have 32 bits.
const MAX_COMMIT_BYTES: usize = 2 << 30;

/// A log ends at this age, so that what it makes dead leaves the disk even on an idle server.
const LOG_LIFE: Duration = Duration::from_secs(1800);
const LOG_LIFE_WITH_DEAD_DATA: Duration = Duration::from_secs(5);
const LOG_LIFE_ON_A_FULL_DISK: Duration = Duration::from_millis(500);

/// A commit of this size, such as a set's deletion, may take the last of the reserve.
const SMALL_COMMIT: u64 = 4 << 10;
/// How long a larger one waits on a full disk for merges to free some.
const FREED_DISK_WAIT: Duration = Duration::from_secs(20);
const RECHECK: Duration = Duration::from_millis(100);

pub struct LsmTree {
    state: Arc<State>,
    /// `None` once closed. Taken before any lock of `state`.
    tail: Mutex<Option<Tail>>,
    /// Whether the rule for garbage has changed since the log began.
    has_new_garbage: AtomicBool,
    workers: Mutex<Vec<JoinHandle<()>>>,
}

struct Tail {
    wal: Wal,
    mark: Mark,
    begun: Instant,
    /// The last memtable, whose memory the next one takes unless it still has readers.
    spare: Option<Arc<Memtable>>,
    /// The next log's file may exist, and recovery would then ignore further frames in this one.
    ended: bool,
}

impl LsmTree {
    pub fn open(folder: impl Into<Arc<Folder>>, mut options: LsmOptions) -> Result<Self> {
        options.write_buffer =
            (options.write_buffer).clamp(*WRITE_BUFFER.start(), *WRITE_BUFFER.end());
        let (state, wal, mark) = recover(folder.into(), options)?;
        let tree = Self {
            state: Arc::new(state),
            tail: Mutex::new(Some(Tail {
                wal,
                mark,
                begun: Instant::now(),
                spare: None,
                ended: false,
            })),
            has_new_garbage: false.into(),
            workers: Mutex::default(),
        };
        let flush: fn(&State) = flush::flush_until_closed;
        for (name, work) in [
            ("flush", flush),
            ("compact", compaction::compact_until_closed),
        ] {
            let state = tree.state.clone();
            let worker = spawn_background(name, move || work(&state))?;
            tree.workers.lock().push(worker);
        }
        Ok(tree)
    }

    /// On a small disk, logs and the reserve to flush them must leave room for the tables.
    fn log_limit(&self) -> u64 {
        let capacity = self.state.footprint().table_bytes + self.state.free_disk();
        (capacity / 48)
            .max(256 << 10)
            .min(self.state.options.write_buffer)
    }

    /// Starts a log and a memtable with room for `batch`, once the last sealed one is on disk.
    fn rotate_wal(&self, tail: &mut Tail, batch: &WriteBatch) -> Result<()> {
        let state = &self.state;
        let mut work = state.background.lock();
        while !state.version().sealed.is_empty() {
            state.check_open()?;
            work.flush_failure.clone().map_or(Ok(()), Err)?;
            state.changed.wait_for(&mut work, RECHECK);
        }
        drop(work);
        let (full, salt) = (state.version().active.clone(), state.context.salt);
        let (first, capacity) = (full.next_commit(), state.options.write_buffer as usize);
        let mut next = Memtable::new(first, capacity, std::slice::from_ref(batch), salt)?;
        if let Some(old) = tail.spare.take().and_then(Arc::into_inner) {
            next.reuse(old);
        }
        tail.ended = true;
        tail.wal = state.borrow_reserve(0, || Wal::open(&state.context.folder, first, 0, salt))?;
        tail.ended = false;
        self.has_new_garbage.store(false, Ordering::Relaxed);
        tail.spare = (full.capacity() == capacity).then(|| full.clone());
        state.change_version(|version| {
            version.active = Arc::new(next);
            // An empty memtable that is too small gives way to one under the same log's name.
            version.sealed.extend((!full.is_empty()).then_some(full));
        });
        Ok(())
    }

    /// Keeps commits that free data from using up the room that flushing and merging them takes:
    /// they wait until what they have freed so far is back.
    fn wait_for_freed_disk(&self, tail: &mut Tail, bytes: u64) -> Result<()> {
        let (state, deadline) = (&self.state, Instant::now() + FREED_DISK_WAIT);
        // Once in the log, and once in the table that it is flushed to.
        let fits = || {
            let allowance = state.footprint().for_commits(state.version().log_bytes());
            state.reserve.surplus() + allowance as i64 >= 2 * bytes as i64
        };
        while bytes > SMALL_COMMIT && !fits() {
            state.check_open()?;
            if Instant::now() > deadline {
                return Err(self.disk_full());
            }
            if self.may_end_log() {
                self.rotate_wal(tail, &WriteBatch::default())?;
            }
            let mut work = state.background.lock();
            let is_busy = work.wants_survey || work.is_freeing || work.merge_failure.is_some();
            if !is_busy && state.version().sealed.is_empty() {
                break;
            }
            state.changed.wait_for(&mut work, RECHECK);
        }
        Ok(())
    }

    /// Whether the log has a commit, and a rotation would not have to wait.
    fn may_end_log(&self) -> bool {
        let version = self.state.version();
        !version.active.is_empty() && version.sealed.is_empty()
    }

    fn append(&self, wal: &mut Wal, commit: u64, batch: &WriteBatch) -> Result<()> {
        let padding = MAX_PADDING
            .min(self.log_limit() / 16)
            .min(self.state.free_disk() / 2);
        let is_full = |error: &io::Error| {
            matches!(
                error.kind(),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded
            )
        };
        let appended = match wal.append(commit, batch, padding) {
            Err(error) if is_full(&error) => self
                .state
                .borrow_reserve(batch.as_bytes().len() as u64, || {
                    wal.append(commit, batch, 0)
                }),
            outcome => outcome,
        };
        appended.map_err(cannot("commit to", &wal.path))
    }

    fn disk_full(&self) -> Error {
        Error::Unavailable(format!(
            "No space left on device for new data in {}: remove keys, delete a set, or free some \
             space on its disk",
            self.state.context.folder.path().display()
        ))
    }
}

impl OrderedMap for LsmTree {
    fn snapshot(&self) -> Box<dyn Snapshot> {
        Box::new(TreeSnapshot::new(self.state.version()))
    }

    fn commit(&self, batch: &WriteBatch) -> Result<()> {
        let bytes = batch.as_bytes().len();
        if bytes > MAX_COMMIT_BYTES {
            let most = Size(MAX_COMMIT_BYTES as u64);
            return Err(Error::TooLarge(format!(
                "a commit may not exceed {most}: send less at once"
            )));
        }
        let mut tail = self.tail.lock();
        let tail = tail.as_mut().ok_or_else(closed)?;
        self.state.check_open()?;
        self.wait_for_freed_disk(tail, bytes as u64)?;
        let mut active = self.state.version().active.clone();
        let is_long = active.committed() as u64 > self.log_limit() && self.may_end_log();
        if tail.ended || !active.has_room(batch) || is_long {
            self.rotate_wal(tail, batch)?;
            active = self.state.version().active.clone();
        }
        let commit = active.next_commit();
        if commit == active.first_commit {
            tail.begun = Instant::now();
        }
        self.append(&mut tail.wal, commit, batch)?;
        tail.mark.advance(commit);
        active.apply(batch);
        self.state.balance_reserve();
        Ok(())
    }

    fn last_commit(&self) -> u64 {
        self.state.version().active.next_commit() - 1
    }

    fn bytes_after(&self, commit: u64) -> u64 {
        let runs = self.state.runs();
        let later = extents::extents(&runs).filter(|extent| extent.last_commit > commit);
        later.map(extents::Extent::bytes).sum()
    }

    fn check_free_disk(&self, bytes: usize) -> Result<()> {
        if self.state.free_disk() <= bytes as u64 {
            return Err(self.disk_full());
        }
        Ok(())
    }

    fn set_garbage(&self, garbage: Arc<dyn Garbage>) {
        self.has_new_garbage.store(true, Ordering::Relaxed);
        let mut work = self.state.background.lock();
        (work.garbage, work.wants_survey) = (garbage, true);
        self.state.changed.notify_all();
    }

    fn damage(&self) -> Vec<Damage> {
        let runs = self.state.runs();
        let mut all = Vec::from_iter(
            extents::extents(&runs)
                .flat_map(|it| it.damage())
                .map(|it| it.1),
        );
        all.dedup();
        all
    }

    fn maintain(&self) {
        let Some(tail) = &mut *self.tail.lock() else {
            return;
        };
        tail.mark.sync();
        self.state.balance_reserve();
        let active = self.state.version().active.clone();
        let life = if self.state.free_disk() == 0 {
            LOG_LIFE_ON_A_FULL_DISK
        } else if active.frees_data() || self.has_new_garbage.load(Ordering::Relaxed) {
            LOG_LIFE_WITH_DEAD_DATA
        } else {
            LOG_LIFE
        };
        if tail.begun.elapsed() >= life && self.may_end_log() {
            // After a failure, the next commit tries again and reports it.
            let _ = self.rotate_wal(tail, &WriteBatch::default());
        }
    }

    fn health(&self) -> Result<()> {
        self.state.check_open()?;
        self.check_free_disk(0)?;
        let failure = self.state.background.lock().flush_failure.clone();
        failure.map_or(Ok(()), Err)
    }

    fn dir(&self) -> PathBuf {
        self.state.context.folder.path().into()
    }

    fn disk_use(&self) -> DiskUse {
        DiskUse {
            used_bytes: self.state.context.folder.used_bytes(),
            free_bytes: self.state.free_disk(),
        }
    }

    fn close(&self) {
        self.state.closing.store(true, Ordering::Relaxed);
        self.state.change_version(|_| {});
        let mut workers = self.workers.lock();
        workers.drain(..).for_each(|worker| drop(worker.join()));
        if let Some(mut tail) = self.tail.lock().take() {
            tail.mark.sync();
            tail.wal.trim();
            self.state.context.folder.unlock();
        }
    }
}

impl Drop for LsmTree {
    fn drop(&mut self) {
        self.close();
    }
}
