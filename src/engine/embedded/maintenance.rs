//! Background work, on two threads so that a long scan never delays a deadline. One
//! refills queues and counts expired rows. The other builds filters, sweeps and clears deleted sets.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;

use super::handle::EmbeddedSet;
use super::removal::{Which, remove_scanned};
use super::saved_filters::Loading;
use super::schema::{self, PREFIX_LEN, SetId, Space};
use super::state::Core;
use super::writer::{Grouping, Writer, stopped};
use super::{expiry, refill};
use crate::filter::Rebuild;
use crate::lsm::Slice;
use crate::util::{Millis, spawn};
use crate::{Error, Result};

const PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);
const STEP_KEYS: usize = 4096;
/// The most steps of a refill that one set gets in a round.
const REFILL_STEPS: usize = 50;

/// With few expired rows, the wait between a set's sweeps is its number of rows at this rate. That
/// keeps sweeping near 1% of a core.
const SWEPT_ROWS_PER_MILLISECOND: u64 = 20;

pub struct Maintenance {
    stopping: Arc<AtomicBool>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Maintenance {
    pub fn start(core: &Arc<Core>, writer: &Arc<Writer>, loading: Vec<Loading>) -> Result<Self> {
        let maintenance = Self {
            stopping: Arc::default(),
            threads: Mutex::default(),
        };
        let worker = || Maintainer {
            core: core.clone(),
            writer: writer.clone(),
            stopping: maintenance.stopping.clone(),
            last_sweeps: HashMap::new(),
        };
        let (deadlines, scans) = (worker(), worker());
        let deadlines = spawn("deadlines", || deadlines.repeat(Maintainer::deadlines))?;
        let scans = spawn("scans", || {
            loading.into_iter().for_each(|loading| scans.load(loading));
            scans.repeat(Maintainer::scans);
        })?;
        *maintenance.threads.lock() = vec![deadlines, scans];
        Ok(maintenance)
    }

    pub fn wake(&self) {
        for thread in &*self.threads.lock() {
            thread.thread().unpark();
        }
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
        self.wake();
        let threads = std::mem::take(&mut *self.threads.lock());
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

struct Maintainer {
    core: Arc<Core>,
    writer: Arc<Writer>,
    stopping: Arc<AtomicBool>,
    last_sweeps: HashMap<SetId, Millis>,
}

impl Maintainer {
    fn repeat(mut self, round: fn(&mut Self) -> Result<()>) {
        let mut last_error = None;
        while self.check_running().is_ok() {
            let error = round(&mut self)
                .err()
                .filter(|error| !matches!(error, Error::UnknownSet(_)));
            let is_news = error != last_error && self.check_running().is_ok();
            if let Some(error) = error.as_ref().filter(|_| is_news) {
                tracing::warn!("background work failed and will be retried: {error}");
            }
            thread::park_timeout(error.as_ref().map_or(PAUSE, |_| PAUSE_AFTER_ERROR));
            last_error = error;
        }
    }

    fn deadlines(&mut self) -> Result<()> {
        for handle in self.handles() {
            for _ in (0..REFILL_STEPS).take_while(|_| refill::is_due(&handle)) {
                self.check_running()?;
                refill::step(&handle, &mut handle.set.reclaims.blocking_lock())?;
            }
            if expiry::has_due(&*self.core.store.snapshot(), &handle.set, self.core.now()) {
                handle.write_blocking(Grouping::Alone, expiry::fold)?;
            }
        }
        Ok(())
    }

    fn scans(&mut self) -> Result<()> {
        // Small sets first, so that they do not wait for a large one's filter.
        let mut handles = self.handles();
        handles.sort_by_cached_key(|handle| handle.set.counts().rows);
        handles
            .iter()
            .try_for_each(|set| self.rebuild_if_wanted(set))?;
        handles.iter().try_for_each(|set| self.sweep_if_due(set))?;
        self.last_sweeps
            .retain(|id, _| handles.iter().any(|handle| handle.set.id == *id));
        drop(handles);
        let mut dropped = self.core.store.snapshot().scan(&[Space::Dropped as u8]);
        dropped.try_for_each(|pair| self.clear_deleted_set(schema::set_of(&pair?.0)?))
    }

    fn load(&self, mut saved: Loading) {
        let handle = EmbeddedSet::new(&self.core, &self.writer, saved.set);
        let loaded = self
            .check_running()
            .and_then(|()| saved.rebuild.load(&mut saved.body));
        if let Err(error) = loaded.and_then(|()| swap_in(&handle, saved.rebuild)) {
            tracing::warn!("a saved filter was not used, so it will be rebuilt: {error}");
        }
    }

    fn rebuild_if_wanted(&self, handle: &EmbeddedSet) -> Result<()> {
        if !handle.set.filter.wants_rebuild(handle.set.counts().rows) {
            return Ok(());
        }
        // Between commits, so that each row is either in the snapshot or inserted afterwards.
        let (rebuild, snapshot) = handle.write_blocking(Grouping::Alone, |txn, set| {
            let rebuild = set.filter.begin_rebuild(set.counts().rows);
            Ok((rebuild, txn.core.store.snapshot()))
        })?;
        let Some(rebuild) = rebuild else {
            return Ok(());
        };
        let mut rows = snapshot.scan(&Space::Row.prefix(handle.set.id));
        drop(snapshot);
        loop {
            self.check_running().and(handle.set.check_exists())?;
            let hash = |pair: Result<(Slice, _)>| Ok(handle.set.rules.hash(&pair?.0[PREFIX_LEN..]));
            let step = rows.by_ref().take(STEP_KEYS);
            let hashes: Vec<_> = step.map(hash).collect::<Result<_>>()?;
            if hashes.is_empty() || rebuild.is_futile() {
                return swap_in(handle, rebuild);
            }
            rebuild.feed(&hashes);
        }
    }

    fn sweep_if_due(&mut self, handle: &EmbeddedSet) -> Result<()> {
        let (counts, now) = (handle.set.counts(), self.core.now());
        let last = *self.last_sweeps.entry(handle.set.id).or_insert(now);
        let waited_enough = now - last >= counts.rows / SWEPT_ROWS_PER_MILLISECOND;
        if counts.expired > 0 && (counts.expired >= counts.rows / 4 || waited_enough) {
            remove_scanned(handle, &[], Which::Expired, || self.check_running())?;
            self.last_sweeps.insert(handle.set.id, self.core.now());
        }
        Ok(())
    }

    fn clear_deleted_set(&self, id: SetId) -> Result<()> {
        let delete = |keys: Vec<Slice>| {
            self.check_running()?;
            self.writer.run_blocking(Grouping::Grouped, move |txn| {
                keys.iter().for_each(|key| txn.batch.delete(key));
                Ok(())
            })
        };
        for space in Space::CONTENTS {
            let pairs = self.core.store.snapshot().scan(&space.prefix(id));
            let mut keys = pairs.map(|pair| Ok(pair?.0)).peekable();
            while keys.peek().is_some() {
                delete(keys.by_ref().take(STEP_KEYS / 4).collect::<Result<_>>()?)?;
            }
        }
        delete(vec![Space::Dropped.prefix(id).into()])
    }

    fn check_running(&self) -> Result<()> {
        let is_stopping = self.stopping.load(Ordering::Relaxed);
        if is_stopping { Err(stopped()) } else { Ok(()) }
    }

    fn handles(&self) -> Vec<EmbeddedSet> {
        let handle = |set| EmbeddedSet::new(&self.core, &self.writer, set);
        self.core.all_sets().into_iter().map(handle).collect()
    }
}

/// On the writer, so that no removal falls between its commit and its filter.
fn swap_in(handle: &EmbeddedSet, rebuild: Rebuild) -> Result<()> {
    handle.write_blocking(Grouping::Alone, |_, set| {
        if set.filter.finish_rebuild(rebuild) {
            set.counters.filter_replaced();
        }
        Ok(())
    })
}
