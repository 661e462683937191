//! Background work, on two threads so that a long scan never delays a deadline. One refills queues,
//! counts expired rows and watches the clock. The other builds and saves filters, and sweeps.
//!
//! Finding out that a set needs nothing takes no read of the store, so idle sets cost little.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::saved_filters::{Checkpoints, Loading};
use super::{expiry, filters, garbage, rewind, sweep};
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::state::damage;
use crate::engine::embedded::state::{EngineState, SetState};
use crate::engine::embedded::work::refill;
use crate::engine::embedded::write::writer::{Grouping, Writer, stopped};
use crate::util::spawn;
use crate::{Error, Result};

const PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILED_SCAN: Duration = Duration::from_secs(2);
const FORGETTING_PAUSE: Duration = Duration::from_secs(60);
/// The most steps of a refill that one set gets in a round.
const REFILL_STEPS: usize = 50;
/// The most sets that one commit folds or sweeps.
const STEP_SETS: usize = 256;

pub struct Maintenance {
    stopping: Arc<AtomicBool>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Maintenance {
    pub fn start(
        engine: &Arc<EngineState>,
        writer: &Arc<Writer>,
        loading: (Vec<Loading>, u64),
        filter_dir: PathBuf,
    ) -> Result<Self> {
        let maintenance = Self {
            stopping: Arc::default(),
            threads: Mutex::default(),
        };
        let worker = || Maintainer {
            engine: engine.clone(),
            writer: writer.clone(),
            stopping: maintenance.stopping.clone(),
            next_forgetting: Instant::now() + FORGETTING_PAUSE,
            checkpoints: Checkpoints::new(filter_dir.clone()),
        };
        let (deadlines, mut scans) = (worker(), worker());
        let deadlines = spawn("deadlines", || {
            deadlines.repeat(Maintainer::deadlines, PAUSE)
        })?;
        let scans = spawn("scans", move || {
            scans.load_all(loading);
            scans.repeat(Maintainer::scans, PAUSE_AFTER_FAILED_SCAN);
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
    engine: Arc<EngineState>,
    writer: Arc<Writer>,
    stopping: Arc<AtomicBool>,
    next_forgetting: Instant,
    checkpoints: Checkpoints,
}

impl Maintainer {
    /// A round gives the outcome of each of its tasks, since one set's fault must not stop others.
    fn repeat(mut self, round: fn(&mut Self) -> Vec<Result<()>>, after_error: Duration) {
        let mut last_error = None;
        while self.check_running().is_ok() {
            let error = round(&mut self).into_iter().find_map(|outcome| {
                outcome
                    .err()
                    .filter(|error| !matches!(error, Error::UnknownSet(_)))
            });
            let is_news = error != last_error && self.check_running().is_ok();
            if let Some(error) = error.as_ref().filter(|_| is_news) {
                tracing::warn!("background work failed and will be retried: {error}");
            }
            thread::park_timeout(error.as_ref().map_or(PAUSE, |_| after_error));
            last_error = error;
        }
    }

    fn deadlines(&mut self) -> Vec<Result<()>> {
        let (engine, now) = (&self.engine, self.engine.now());
        let mut outcomes = vec![self.follow_clock()];
        damage::refresh(engine);
        if engine.has_new_garbage.swap(false, Ordering::SeqCst) {
            garbage::publish(engine);
        }
        for handle in self.handles(|set| refill::is_due(set, now)) {
            let steps = (0..REFILL_STEPS).take_while(|_| refill::is_due(&handle.set, engine.now()));
            outcomes.push(steps.into_iter().try_for_each(|_| {
                self.check_running()?;
                refill::step(&handle, &mut handle.set.queue.blocking_lock())
            }));
        }
        let trusted = engine.time.trusted();
        for due in self
            .handles(|set| expiry::may_have_due(&set.counts(), trusted))
            .chunks(STEP_SETS)
        {
            let sets = Vec::from_iter(due.iter().map(|handle| handle.set.clone()));
            outcomes.push(
                self.writer
                    .submit_and_block(Grouping::Alone, move |txn| expiry::fold(txn, &sets)),
            );
        }
        outcomes
    }

    fn scans(&mut self) -> Vec<Result<()>> {
        let (engine, check_running) = (&self.engine, || self.check_running());
        let mut outcomes = Vec::new();
        if engine.time.is_in_doubt() {
            let ahead = self.handles(|set| rewind::is_due(set, engine.now()));
            outcomes.extend(
                ahead
                    .iter()
                    .map(|handle| rewind::rewind(handle, check_running)),
            );
            if ahead.is_empty() {
                engine.time.believe_if_lasted();
            }
        }
        let now = engine.now();
        let expired = self.handles(|set| sweep::is_due(&set.counts(), now));
        outcomes.extend(
            expired
                .chunks(STEP_SETS)
                .map(|sets| sweep::sweep(sets, check_running)),
        );

        // Small sets first, so that they do not wait for a large one's filter.
        let mut stale = self.handles(|set| set.filter.wants_rebuild(set.counts().rows));
        stale.sort_by_cached_key(|handle| handle.set.counts().rows);
        let running = stale.iter().take_while(|_| check_running().is_ok());
        outcomes.extend(running.map(|handle| filters::rebuild(handle, check_running)));

        let check_running = || check_not(&self.stopping);
        outcomes.push((self.checkpoints).save_if_due(engine, &self.writer, &check_running));
        if Instant::now() >= self.next_forgetting {
            outcomes.push(garbage::forget_cleared_sets(engine, &self.writer));
            self.next_forgetting = Instant::now() + FORGETTING_PAUSE;
        }
        outcomes
    }

    /// Between commits, so that none has two times.
    fn follow_clock(&self) -> Result<()> {
        if !self.engine.time.has_clock_been_corrected() {
            return Ok(());
        }
        self.writer.submit_and_block(Grouping::Alone, |txn| {
            txn.engine.time.reread_clock();
            for set in txn.engine.all_sets() {
                set.holders.lock().restart_all(txn.engine.now());
            }
            Ok(())
        })
    }

    fn load_all(&mut self, (loading, commit): (Vec<Loading>, u64)) {
        let mut loaded = Vec::new();
        for saved in loading {
            let set = saved.set.clone();
            match self.load(saved, commit) {
                Ok(()) => loaded.push(set),
                // The files are still good for the next start.
                Err(_) if self.check_running().is_err() => return,
                Err(error) => {
                    tracing::warn!("a saved filter was not used, so it will be rebuilt: {error}");
                }
            }
        }
        self.checkpoints.adopt(&self.engine, loaded, commit);
    }

    fn load(&self, mut saved: Loading, commit: u64) -> Result<()> {
        let handle = EmbeddedSet::new(&self.engine, &self.writer, saved.set);
        self.check_running()?;
        saved.rebuild.load(&mut saved.body)?;
        if saved.is_bloom {
            filters::catch_up(&handle, &saved.rebuild, commit, || self.check_running())?;
        }
        filters::swap_in(&handle, saved.rebuild)
    }

    fn check_running(&self) -> Result<()> {
        check_not(&self.stopping)
    }

    fn handles(&self, wanted: impl Fn(&SetState) -> bool) -> Vec<EmbeddedSet> {
        let sets = self.engine.sets.read();
        let handle =
            |set: &Arc<SetState>| EmbeddedSet::new(&self.engine, &self.writer, set.clone());
        sets.values()
            .filter(|set| wanted(set))
            .map(handle)
            .collect()
    }
}

fn check_not(stopping: &AtomicBool) -> Result<()> {
    let is_stopping = stopping.load(Ordering::Relaxed);
    if is_stopping { Err(stopped()) } else { Ok(()) }
}
