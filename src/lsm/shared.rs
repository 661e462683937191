//! What the committing thread and the background workers share.
//!
//! Lock order: `manifest`, then `work`, then `layers`.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex, RwLock};

use super::layers::Layers;
use super::manifest::Manifest;
use super::table::Tables;
use crate::{Error, Result};

pub struct Shared {
    pub tables: Arc<Tables>,
    /// Held while the list of tables changes.
    pub manifest: Mutex<Manifest>,
    pub work: Mutex<Work>,
    /// Signals a change of `work`, `layers` or `closing`.
    pub changed: Condvar,
    pub layers: RwLock<Arc<Layers>>,
    pub next_table: AtomicU64,
    pub closing: AtomicBool,
}

#[derive(Default)]
pub struct Work {
    /// The ids of the tables that are being merged.
    pub merging: HashSet<u64>,
    /// Whether a merge has failed since the last one that took in the oldest table.
    pub merge_failed: bool,
    /// Why the oldest sealed memtable could not be written, until it is.
    pub flush_failure: Option<Error>,
}

impl Shared {
    pub fn layers(&self) -> Arc<Layers> {
        self.layers.read().clone()
    }

    pub fn change_layers(&self, change: impl FnOnce(&mut Layers)) {
        let work = self.work.lock();
        let old = self.layers();
        let mut layers = Layers::clone(&old);
        change(&mut layers);
        *self.layers.write() = Arc::new(layers);
        self.changed.notify_all();
        // The old layers go after the lock: that may unmap a memtable or delete tables.
        drop(work);
    }

    pub fn check_open(&self) -> Result<()> {
        match self.closing.load(Ordering::Relaxed) {
            true => Err(closed()),
            false => Ok(()),
        }
    }
}

pub fn closed() -> Error {
    Error::Unavailable("the store is closed: retry once the server is back".into())
}
