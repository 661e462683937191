//! What the committing thread and the background workers share.
//!
//! Lock order: `manifest`, then `background`, then `runs`.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex, RwLock};

use super::manifest::Manifest;
use super::runs::Runs;
use super::sstable::TableContext;
use crate::{Error, Result};

pub struct State {
    pub tables: Arc<TableContext>,
    /// Held while the list of tables changes.
    pub manifest: Mutex<Manifest>,
    pub background: Mutex<Background>,
    /// Signals a change of `background`, `runs` or `closing`.
    pub changed: Condvar,
    pub runs: RwLock<Arc<Runs>>,
    pub next_table: AtomicU64,
    pub closing: AtomicBool,
}

#[derive(Default)]
pub struct Background {
    /// The ids of the tables that are being merged.
    pub compacting: HashSet<u64>,
    /// Whether a merge has failed since the last one that took in the oldest table.
    pub compaction_failed: bool,
    /// Why the oldest sealed memtable could not be written, until it is.
    pub flush_failure: Option<Error>,
}

impl State {
    pub fn runs(&self) -> Arc<Runs> {
        self.runs.read().clone()
    }

    pub fn change_runs(&self, change: impl FnOnce(&mut Runs)) {
        let background = self.background.lock();
        let old = self.runs();
        let mut runs = Runs::clone(&old);
        change(&mut runs);
        *self.runs.write() = Arc::new(runs);
        self.changed.notify_all();
        // The old runs are dropped after the lock, as that may unmap a memtable or delete tables.
        drop(background);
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
