//! What the committing thread and the background workers share.
//!
//! Lock order: `flushed`, then `background`, then `version`.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use super::memtable::Memtable;
use super::reserve::{Footprint, Reserve};
use super::run::extents::{self, Run, Runs};
use super::run::manifest;
use super::run::writer::TableLimit;
use super::table::{SsTable, TableContext};
use super::version::Version;
use super::{Garbage, LsmOptions};
use crate::{Error, Result};

/// With less room than this, the disk counts as full.
const MIN_FREE_DISK: i64 = 64 << 10;

pub struct State {
    pub context: Arc<TableContext>,
    pub options: LsmOptions,
    pub reserve: Reserve,
    /// The last commit that the runs hold. Locked while they change.
    flushed: Mutex<u64>,
    footprint: Mutex<Footprint>,
    retired: Mutex<Vec<Weak<SsTable>>>,
    pub background: Mutex<Background>,
    /// Signals a change of `background`, `version` or `closing`.
    pub changed: Condvar,
    version: RwLock<Arc<Version>>,
    pub closing: AtomicBool,
}

pub struct Background {
    pub garbage: Arc<dyn Garbage>,
    /// Whether the runs may have gained dead data since they were last surveyed.
    pub wants_survey: bool,
    /// Whether the compactor has work that shortens the list of runs, and that succeeds.
    pub is_merging: bool,
    /// Whether it has work that frees space, and that succeeds.
    pub is_freeing: bool,
    pub last_flush: Option<Instant>,
    /// Why its last step failed.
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

impl State {
    pub fn new(
        context: Arc<TableContext>,
        version: Version,
        flushed: u64,
        options: LsmOptions,
    ) -> Self {
        (context.mappable_bytes).store(options.mapped_bytes, Ordering::Relaxed);
        let state = Self {
            reserve: Reserve::new(&context.folder),
            context,
            options,
            flushed: flushed.into(),
            footprint: Footprint::of(&version.runs).into(),
            retired: Mutex::default(),
            background: Mutex::new(Background {
                garbage: Arc::new(NoGarbage),
                wants_survey: true,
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
        state.load_indexes();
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

    /// Changes the runs durably. If `flushed` is given, they now hold the oldest sealed memtable.
    pub fn install(
        &self,
        flushed: Option<&Memtable>,
        change: impl FnOnce(&mut Vec<Run>),
    ) -> Result<()> {
        let mut last_flushed = self.flushed.lock();
        let old = self.runs();
        let mut runs = old.to_vec();
        change(&mut runs);
        runs.retain(|run| !run.extents.is_empty());
        let commit = flushed.map_or(*last_flushed, |memtable| memtable.next_commit() - 1);
        for extent in runs.iter_mut().flat_map(|run| &mut run.extents) {
            extent.last_commit = extent.last_commit.min(commit);
        }
        manifest::write(&self.context, commit, &runs, &old)?;
        *last_flushed = commit;
        *self.footprint.lock() = Footprint::of(&runs);
        self.choose_indexes(&mut runs);
        let runs = Runs::new(runs);
        self.change_version(|version| {
            version.runs = runs;
            if flushed.is_some() {
                version.sealed.pop();
            }
        });
        drop(last_flushed);
        let unlisted = extents::extents(&old).filter(|extent| !extent.table.is_listed());
        let mut retired = self.retired.lock();
        retired.retain(|table| table.strong_count() > 0);
        retired.extend(unlisted.map(|extent| Arc::downgrade(&extent.table)));
        drop(retired);
        // A table's last holder deletes its file, which can be slow. Waiting spares a request that.
        for _ in (0..50).take_while(|_| flushed.is_none() && Arc::strong_count(&old) > 1) {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Loads the summaries that there was no memory for while older snapshots held it.
    pub fn load_indexes(&self) {
        let _unchanging = self.flushed.lock();
        let mut runs = self.runs().to_vec();
        if self.choose_indexes(&mut runs) {
            self.change_version(|version| version.runs = Runs::new(runs));
        }
    }

    /// Gives the memory for indexes to the newest runs, which most reads pass through. Returns
    /// whether it loaded any.
    fn choose_indexes(&self, runs: &mut [Run]) -> bool {
        let limit = self.options.index_memory;
        let (mut left, mut has_loaded, mut chosen) = (limit, false, HashMap::new());
        for extent in runs.iter_mut().flat_map(|run| &mut run.extents) {
            let (table, present) = (&extent.table, extent.cached_index.take());
            let summary = chosen.entry(table.meta.id).or_insert_with(|| {
                left = left.checked_sub(table.summary_bytes())?;
                present.or_else(|| {
                    let in_use = self.context.summary_bytes.load(Ordering::Relaxed);
                    let fits = in_use + table.summary_bytes() <= limit && !table.has_flaws();
                    let summary = fits.then(|| table.load_summary())??;
                    has_loaded = true;
                    Some(Arc::new(summary))
                })
            });
            extent.cached_index = summary.clone();
        }
        has_loaded
    }

    /// Whether readers keep tables on the disk that merges have replaced.
    pub fn has_retired_tables(&self) -> bool {
        self.retired
            .lock()
            .iter()
            .any(|table| table.strong_count() > 0)
    }

    pub fn footprint(&self) -> Footprint {
        *self.footprint.lock()
    }

    pub fn balance_reserve(&self) {
        let log_bytes = self.version().log_bytes();
        self.reserve.balance(self.footprint(), log_bytes);
    }

    /// Runs work that writes up to `bytes`, on the reserve if the disk has no room without it.
    pub fn borrow_reserve<T>(&self, bytes: u64, work: impl FnOnce() -> T) -> T {
        let outcome = self.reserve.lend(bytes, self.footprint(), || {
            self.balance_reserve();
            work()
        });
        self.balance_reserve();
        outcome
    }

    /// The bytes that new data may take.
    pub fn free_disk(&self) -> u64 {
        (self.reserve.surplus() - MIN_FREE_DISK).max(0) as u64
    }

    /// Whether the disk has room for several merges at once, and for runs that wait to be merged.
    pub fn has_ample_disk(&self) -> bool {
        self.free_disk() > 16 * (self.options.write_buffer).max(self.table_limit().bytes)
    }

    pub fn table_limit(&self) -> TableLimit {
        TableLimit::new(self.footprint().table_bytes, self.free_disk(), self.options)
    }

    /// Waits before a retry. Only closing cuts it short, or two failing workers would wake each
    /// other without end.
    pub fn pause(&self, work: &mut MutexGuard<'_, Background>, length: Duration) {
        (self.changed).wait_while_for(work, |_| self.check_open().is_ok(), length);
    }

    pub fn check_open(&self) -> Result<()> {
        if self.closing.load(Ordering::Relaxed) {
            return Err(closed());
        }
        Ok(())
    }
}

pub fn closed() -> Error {
    Error::Unavailable("the store is closed: retry once the server is back".into())
}
