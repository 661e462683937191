//! The store in a data folder: commits, and the rotation from one write-ahead log to the next.

use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::compaction::{self, Crowding, describe, planner};
use super::files::folder::{Folder, cannot};
use super::log::mark::Mark;
use super::log::wal::{MAX_PADDING, Wal};
use super::memtable::Memtable;
use super::recovery::open::{Recovered, recover};
use super::run::extents::{self, Extent};
use super::state::{TreeState, closed};
use super::version::TreeSnapshot;
use super::{
    Damage, DiskUse, Freeing, Garbage, LsmOptions, OrderedMap, Purpose, Snapshot, WriteBatch,
};
use crate::util::{Size, spawn_background};
use crate::{Error, Result};

/// The sizes that a memtable may have.
pub const WRITE_BUFFER: RangeInclusive<u64> = 4 << 10..=1 << 30;

/// The length of a log's frame and the offsets in a memtable have 32 bits.
const MAX_COMMIT_BYTES: usize = 2 << 30;

/// A log ends at this age, so that what it makes dead leaves the disk even on an idle server.
const LOG_LIFE: Duration = Duration::from_secs(1800);
const LOG_LIFE_WITH_DEAD_DATA: Duration = Duration::from_secs(5);
const LOG_LIFE_ON_A_FULL_DISK: Duration = Duration::from_millis(500);

/// A log ends at the size that this many of them would fill the store's disk, within
/// `MIN_LOG_LIMIT` and the size of a memtable.
const LOGS_PER_DISK: u64 = 48;
const MIN_LOG_LIMIT: u64 = 256 << 10;

/// How often a commit that waits for a flush looks again without being woken.
const RECHECK: Duration = Duration::from_millis(100);

pub struct LsmTree {
    state: Arc<TreeState>,
    /// `None` once closed. Taken before any lock of `state`.
    tail: Mutex<Option<Tail>>,
    /// Whether the rule for garbage has changed since the log began.
    has_new_garbage: AtomicBool,
    workers: Mutex<Vec<JoinHandle<()>>>,
}

/// The end of the log, where commits are appended.
struct Tail {
    wal: Wal,
    mark: Mark,
    /// When the log got its first commit.
    begun: Instant,
    /// The previous memtable, whose memory the next one takes unless it still has readers.
    spare: Option<Arc<Memtable>>,
    /// Whether a rotation has failed. The next log's file may then exist, and recovery would ignore
    /// further frames in this one.
    must_rotate: bool,
}

/// Lends the reserve to those who write other files into an open store's folder.
pub struct Lender(Arc<TreeState>);

impl Lender {
    pub fn lend<T>(&self, bytes: u64, work: impl FnOnce() -> T) -> T {
        self.0.borrow_reserve(bytes, work)
    }
}

impl LsmTree {
    pub fn open(folder: impl Into<Arc<Folder>>, mut options: LsmOptions) -> Result<Self> {
        options.write_buffer = options
            .write_buffer
            .clamp(*WRITE_BUFFER.start(), *WRITE_BUFFER.end());
        let Recovered { state, wal, mark } = recover(folder.into(), options)?;
        let tree = Self {
            state: Arc::new(state),
            tail: Mutex::new(Some(Tail {
                wal,
                mark,
                begun: Instant::now(),
                spare: None,
                must_rotate: false,
            })),
            has_new_garbage: false.into(),
            workers: Mutex::default(),
        };
        tree.start_worker("flush", compaction::flush_until_closed)?;
        tree.start_worker("compact", compaction::compact_until_closed)?;
        Ok(tree)
    }

    pub fn lender(&self) -> Lender {
        Lender(self.state.clone())
    }

    fn start_worker(&self, name: &str, work: fn(&TreeState)) -> Result<()> {
        let state = self.state.clone();
        let worker = spawn_background(name, move || work(&state))?;
        self.workers.lock().push(worker);
        Ok(())
    }

    /// The size at which a log ends. On a small disk, the logs and the reserve to flush them must
    /// leave space for the tables.
    fn log_limit(&self) -> u64 {
        let capacity = self.state.footprint().table_bytes + self.state.free_disk();
        (capacity / LOGS_PER_DISK)
            .max(MIN_LOG_LIMIT)
            .min(self.state.options.write_buffer)
    }

    /// Seals the active memtable, and starts a log and a memtable that can take `batch`.
    fn rotate_wal(&self, tail: &mut Tail, batch: &WriteBatch) -> Result<()> {
        self.wait_for_flush()?;

        let state = &self.state;
        let salt = state.context.salt;
        let capacity = state.options.write_buffer as usize;
        let full = state.version().active.clone();
        let first_commit = full.next_commit();
        let mut next = Memtable::new(first_commit, capacity, std::slice::from_ref(batch), salt)?;
        if let Some(old) = tail.spare.take().and_then(Arc::into_inner) {
            next.reuse(old);
        }

        tail.must_rotate = true;
        let open_log = || Wal::open(&state.context.folder, first_commit, 0, salt);
        tail.wal = state.borrow_reserve(0, open_log)?;
        tail.must_rotate = false;

        self.has_new_garbage.store(false, Ordering::Relaxed);
        if full.capacity() == capacity {
            tail.spare = Some(full.clone());
        }
        state.change_version(|version| {
            version.active = Arc::new(next);
            // An empty memtable that is too small gives way to one under the same log's name.
            if !full.is_empty() {
                version.sealed.push(full);
            }
        });
        Ok(())
    }

    /// Waits until no memtable is sealed. Fails if flushing one fails.
    fn wait_for_flush(&self) -> Result<()> {
        let state = &self.state;
        let mut background = state.background.lock();
        while !state.version().sealed.is_empty() {
            state.check_open()?;
            if let Some(failure) = &background.flush_failure {
                return Err(failure.clone());
            }
            state.changed.wait_for(&mut background, RECHECK);
        }
        Ok(())
    }

    /// How long the active log may take commits, unless it fills up first.
    fn log_life(&self, active: &Memtable) -> Duration {
        if self.state.free_disk() == 0 {
            LOG_LIFE_ON_A_FULL_DISK
        } else if active.frees_data() || self.has_new_garbage.load(Ordering::Relaxed) {
            LOG_LIFE_WITH_DEAD_DATA
        } else {
            LOG_LIFE
        }
    }

    /// Whether the log has a commit, and a rotation would not have to wait.
    fn may_end_log(&self) -> bool {
        let version = self.state.version();
        !version.active.is_empty() && version.sealed.is_empty()
    }

    /// Appends to the log on a loan, so that it takes no space that is lent to a flush or a merge.
    fn append(&self, wal: &mut Wal, commit: u64, batch: &WriteBatch) -> Result<()> {
        let state = &self.state;
        let padding = MAX_PADDING
            .min(self.log_limit() / 16)
            .min(state.free_disk() / 2);
        let bytes = batch.as_bytes().len() as u64 + padding;
        let appended = state.reserve.lend(bytes, state.footprint(), || {
            if !state.reserve.covers_loans() {
                state.balance_reserve();
            }
            let appended = wal.append(commit, batch, padding);
            if !appended.as_ref().is_err_and(is_out_of_space) {
                return appended;
            }
            // Another program has filled the disk since it was measured.
            state.balance_reserve();
            wal.append(commit, batch, 0)
        });
        appended.map_err(cannot("commit to", &wal.path))
    }
}

fn is_out_of_space(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    )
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

        let mut active = self.state.version().active.clone();
        let is_long = active.committed() as u64 > self.log_limit() && self.may_end_log();
        if tail.must_rotate || !active.has_capacity_for(batch) || is_long {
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

        // This costs an `fstatvfs` for each commit, which a count of our own writes cannot replace:
        // another program may have filled the disk. A commit into the log's padding still succeeds
        // then, so only measuring shows that there is no room for the next one.
        self.state.balance_reserve();
        Ok(())
    }

    fn last_commit(&self) -> u64 {
        self.state.version().active.next_commit() - 1
    }

    fn bytes_after(&self, commit: u64) -> u64 {
        let runs = self.state.runs();
        let later = extents::extents(&runs).filter(|extent| extent.last_commit > commit);
        later.map(Extent::bytes).sum()
    }

    fn room(&self, purpose: Purpose) -> u64 {
        let state = &self.state;
        let room = state.reserve.room();
        // A commit would wait for a flush, and so for merges, which may be waiting for readers.
        if room.free_bytes() == 0 && Crowding::of(&state.runs(), state.options).is_at_limit() {
            return 0;
        }
        room.for_batch(purpose)
    }

    fn freeing(&self) -> Freeing {
        let disk = describe::disk(&self.state);
        // Before `background`, in which a flush notes its work before its memtable goes.
        let version = self.state.version();
        let is_log_due = !version.active.is_empty() && self.log_life(&version.active) < LOG_LIFE;
        let is_flush_due = is_log_due || !version.sealed.is_empty();
        drop(version);

        let background = self.state.background.lock();
        if planner::must_wait_for_readers(&disk) {
            Freeing::HeldByReaders
        } else if background.flush_failure.is_some() || background.merge_failure.is_some() {
            Freeing::Failing
        } else if is_flush_due
            || background.is_freeing
            || describe::wants_survey(&background, &disk)
        {
            Freeing::UnderWay
        } else {
            Freeing::Done
        }
    }

    fn set_garbage(&self, garbage: Arc<dyn Garbage>) {
        self.has_new_garbage.store(true, Ordering::Relaxed);
        let mut background = self.state.background.lock();
        background.garbage = garbage;
        background.wants_survey = true;
        self.state.changed.notify_all();
    }

    fn damage(&self) -> Vec<Damage> {
        let runs = self.state.runs();
        let found = extents::extents(&runs).flat_map(Extent::damage);
        let mut all: Vec<Damage> = found.map(|found| found.damage).collect();
        all.dedup();
        all
    }

    fn failed_reads(&self) -> u64 {
        self.state.context.failed_reads()
    }

    fn maintain(&self) {
        let Some(tail) = &mut *self.tail.lock() else {
            return;
        };
        tail.mark.sync();
        self.state.balance_reserve();
        let life = self.log_life(&self.state.version().active);
        if tail.begun.elapsed() >= life && self.may_end_log() {
            // After a failure, the next commit tries again and reports it.
            let _ = self.rotate_wal(tail, &WriteBatch::default());
        }
    }

    fn health(&self) -> Result<()> {
        self.state.check_open()?;
        match &self.state.background.lock().flush_failure {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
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
        // This wakes the workers under the lock that they wait with, so that none misses it.
        self.state.change_version(|_| {});

        // The guard lives to the end, so that a second `close` waits for this one.
        let mut workers = self.workers.lock();
        for worker in workers.drain(..) {
            let _ = worker.join();
        }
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
