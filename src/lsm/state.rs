//! What the committing thread and the background workers share.
//!
//! Lock order: `LsmTree`'s `tail` or `TreeState`'s `installed` (no thread holds both), then
//! `background`, then `version`. No other lock is taken under `footprint`, `retired` or the
//! reserve's lock.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use super::memtable::Memtable;
use super::reserve::{Footprint, Reserve};
use super::run::extents::{self, Run, Runs};
use super::run::writer::TableLimit;
use super::run::{cached_indexes, manifest};
use super::table::{SsTable, TableContext};
use super::version::Version;
use super::{Garbage, LsmOptions};
use crate::{Error, Result};

/// How many times a merge waits a millisecond for readers to let go of the runs that it replaced.
const READER_WAITS: u32 = 50;

pub struct TreeState {
    pub context: Arc<TableContext>,
    pub options: LsmOptions,
    pub reserve: Reserve,
    /// Locked while the runs change.
    installed: Mutex<Installed>,
    footprint: Mutex<Footprint>,
    /// The tables that merges have replaced. Each stays on the disk until its last reader ends.
    retired: Mutex<Vec<Weak<SsTable>>>,
    pub background: Mutex<Background>,
    /// Signals a change of `background`, `version` or `closing`.
    pub changed: Condvar,
    version: RwLock<Arc<Version>>,
    pub closing: AtomicBool,
}

/// What is known of the present runs.
struct Installed {
    /// The last commit that the runs hold.
    last_commit: u64,
    /// Whether a table's index may be waiting to be loaded.
    has_missing_indexes: bool,
}

/// What the flusher, the compactor and the committing thread tell each other.
pub struct Background {
    pub garbage: Arc<dyn Garbage>,
    /// Whether the runs may have gained dead data since they were last surveyed.
    pub wants_survey: bool,
    /// The last survey purged the ranges in which one byte in this many was dead.
    pub surveyed_one_in: u64,
    /// Whether the compactor has work that shortens the list of runs, and that succeeds.
    pub is_merging: bool,
    /// Whether the compactor has work that frees space, and that succeeds.
    pub is_freeing: bool,
    pub last_flush: Option<Instant>,
    /// Why the compactor's last round failed.
    pub merge_failure: Option<Error>,
    /// Why the oldest sealed memtable could not be written, until it is.
    pub flush_failure: Option<Error>,
}

struct NoGarbage;

impl Garbage for NoGarbage {
    fn covers(&self, _: &[u8], _: &[u8]) -> bool {
        false
    }

    fn has_expired(&self, _: &[u8], _: &[u8]) -> bool {
        false
    }
}

impl TreeState {
    pub fn new(
        context: Arc<TableContext>,
        version: Version,
        flushed: u64,
        options: LsmOptions,
    ) -> Self {
        context
            .mappable_bytes
            .store(options.mapped_bytes, Ordering::Relaxed);
        let state = Self {
            reserve: Reserve::new(&context.folder),
            context,
            options,
            installed: Mutex::new(Installed {
                last_commit: flushed,
                has_missing_indexes: true,
            }),
            footprint: Footprint::of(&version.runs).into(),
            retired: Mutex::default(),
            background: Mutex::new(Background {
                garbage: Arc::new(NoGarbage),
                wants_survey: true,
                surveyed_one_in: 0,
                is_merging: false,
                is_freeing: false,
                last_flush: None,
                merge_failure: None,
                flush_failure: None,
            }),
            changed: Condvar::new(),
            version: Arc::new(version).into(),
            closing: false.into(),
        };
        state.load_missing_indexes();
        state.balance_reserve();
        state
    }

    pub fn version(&self) -> Arc<Version> {
        self.version.read().clone()
    }

    pub fn runs(&self) -> Arc<Runs> {
        self.version.read().runs.clone()
    }

    pub fn garbage(&self) -> Arc<dyn Garbage> {
        self.background.lock().garbage.clone()
    }

    /// Publishes a changed copy of the version, and wakes all who wait for `changed`.
    pub fn change_version(&self, change: impl FnOnce(&mut Version)) {
        let background = self.background.lock();
        let old = self.version();
        let mut version = Version::clone(&old);
        change(&mut version);
        *self.version.write() = Arc::new(version);
        self.changed.notify_all();
        // The old version is dropped after the lock, as that may unmap a memtable or delete tables.
        drop(background);
    }

    /// Changes the runs durably. `flushed` is the oldest sealed memtable, if the change adds its
    /// contents to the runs.
    pub fn install(
        &self,
        flushed: Option<&Memtable>,
        change: impl FnOnce(&mut Vec<Run>),
    ) -> Result<()> {
        let mut installed = self.installed.lock();
        let mut last_commit = installed.last_commit;
        if let Some(memtable) = flushed {
            // A folder whose logs have a gap does not open, so no file can break this.
            assert_eq!(
                memtable.first_commit,
                last_commit + 1,
                "memtables must reach the runs in the order of their commits, with no gap"
            );
            last_commit = memtable.next_commit() - 1;
        }

        let old = self.runs();
        let mut runs = old.to_vec();
        change(&mut runs);
        runs.retain(|run| !run.extents.is_empty());
        for extent in runs.iter_mut().flat_map(|run| &mut run.extents) {
            extent.last_commit = extent.last_commit.min(last_commit);
        }
        manifest::write(&self.context, last_commit, &runs, &old)?;

        // The change is durable, so readers may now see it.
        installed.last_commit = last_commit;
        *self.footprint.lock() = Footprint::of(&runs);
        let indexes = cached_indexes::assign(&mut runs, &self.context, self.options.index_memory);
        installed.has_missing_indexes = indexes.has_missing;
        let runs = Runs::new(runs);
        self.change_version(|version| {
            version.runs = runs;
            if flushed.is_some() {
                version.sealed.pop();
            }
        });
        drop(installed);

        self.note_retired_tables(&old);
        if flushed.is_none() {
            wait_for_readers(&old);
        }
        Ok(())
    }

    fn note_retired_tables(&self, old: &[Run]) {
        let mut retired = self.retired.lock();
        retired.retain(|table| table.strong_count() > 0);
        let unlisted = extents::extents(old).filter(|extent| !extent.table.is_listed());
        retired.extend(unlisted.map(|extent| Arc::downgrade(&extent.table)));
    }

    /// Whether readers keep tables on the disk that merges have replaced.
    pub fn has_retired_tables(&self) -> bool {
        let retired = self.retired.lock();
        retired.iter().any(|table| table.strong_count() > 0)
    }

    /// Loads the indexes that could not be loaded when the runs were installed, for example because
    /// older snapshots held the memory. Cheap if there are none.
    pub fn load_missing_indexes(&self) {
        let mut installed = self.installed.lock();
        if !installed.has_missing_indexes {
            return;
        }
        let mut runs = self.runs().to_vec();
        let indexes = cached_indexes::assign(&mut runs, &self.context, self.options.index_memory);
        installed.has_missing_indexes = indexes.has_missing;
        if indexes.has_loaded {
            self.change_version(|version| version.runs = Runs::new(runs));
        }
    }

    pub fn footprint(&self) -> Footprint {
        *self.footprint.lock()
    }

    /// Measures the free disk space, and resizes the reserve to suit the store.
    pub fn balance_reserve(&self) {
        let log_bytes = self.version().log_bytes();
        self.reserve.balance(self.footprint(), log_bytes);
    }

    /// Runs work that writes up to `bytes`, on the reserve if the disk has no other space.
    pub fn borrow_reserve<T>(&self, bytes: u64, work: impl FnOnce() -> T) -> T {
        let outcome = self.reserve.lend(bytes, self.footprint(), || {
            self.balance_reserve();
            work()
        });
        self.balance_reserve();
        outcome
    }

    /// The bytes that new data may take, as of the last `balance_reserve`. 0 means a full disk.
    pub fn free_disk(&self) -> u64 {
        self.reserve.room().free_bytes()
    }

    pub fn table_limit(&self) -> TableLimit {
        TableLimit::new(self.footprint().table_bytes, self.free_disk(), self.options)
    }

    /// Waits before a retry. Only closing cuts it short, or two failing workers would wake each
    /// other without end.
    pub fn pause(&self, background: &mut MutexGuard<'_, Background>, length: Duration) {
        self.changed
            .wait_while_for(background, |_| self.is_open(), length);
    }

    pub fn is_open(&self) -> bool {
        !self.closing.load(Ordering::Relaxed)
    }

    pub fn check_open(&self) -> Result<()> {
        if !self.is_open() {
            return Err(closed());
        }
        Ok(())
    }
}

/// Gives readers a moment to let go of replaced runs. A table's last holder deletes its file, which
/// can be slow, and that should be the merge rather than a request.
fn wait_for_readers(old: &Arc<Runs>) {
    for _ in 0..READER_WAITS {
        if Arc::strong_count(old) == 1 {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn closed() -> Error {
    Error::Unavailable("the store is closed: retry once the server is back".into())
}
