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

use super::saved_filters::{Checkpoints, Loading, SavedFilters};
use super::{expiry, filters, garbage, rewind, sweep};
use crate::engine::STEP_BYTES;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::state::damage;
use crate::engine::embedded::state::{EngineState, SetState};
use crate::engine::embedded::work::refill;
use crate::engine::embedded::write::room::{self, Demand};
use crate::engine::embedded::write::txn::Txn;
use crate::engine::embedded::write::writer::{Grouping, Writer, stopped};
use crate::lsm::Purpose;
use crate::util::spawn;
use crate::{Error, Result};

/// The wait between two rounds of a thread.
const PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILED_SCAN: Duration = Duration::from_secs(2);
/// The wait between two looks for deleted sets of which nothing is left.
const FORGETTING_PAUSE: Duration = Duration::from_secs(60);
/// The wait before reads that have failed are tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// The most steps of a refill or a tally that one set gets in a round.
const ROUND_STEPS: usize = 50;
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
        saved: SavedFilters,
        filter_dir: PathBuf,
    ) -> Result<Self> {
        let maintenance = Self {
            stopping: Arc::default(),
            threads: Mutex::default(),
        };
        let context = Context {
            engine: engine.clone(),
            writer: writer.clone(),
            stopping: maintenance.stopping.clone(),
        };
        let deadlines = DeadlineThread {
            context: context.clone(),
            retried_reads: 0,
            next_retry: Instant::now(),
        };
        let scans = ScanThread {
            context,
            checkpoints: Checkpoints::new(filter_dir),
            next_forgetting: Instant::now() + FORGETTING_PAUSE,
        };
        let deadlines = spawn("deadlines", || deadlines.run())?;
        let scans = spawn("scans", || scans.run(saved))?;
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
        for thread in threads {
            let _ = thread.join();
        }
    }
}

/// What both threads need.
#[derive(Clone)]
struct Context {
    engine: Arc<EngineState>,
    writer: Arc<Writer>,
    stopping: Arc<AtomicBool>,
}

/// The outcome of each task of a round. A round runs them all, since one set's fault must not stop
/// the work on others.
type Outcomes = Vec<Result<()>>;

impl Context {
    /// Runs rounds until the engine stops, and logs an error unless the round before had the same.
    fn repeat(&self, pause_after_error: Duration, mut round: impl FnMut() -> Outcomes) {
        let mut last_error = None;
        while self.is_running() {
            let mut errors = round().into_iter().filter_map(Result::err);
            // A set may be deleted while it is being worked on.
            let error = errors.find(|error| !matches!(error, Error::UnknownSet(_)));
            let mut pause = PAUSE;
            if let Some(error) = &error {
                if last_error.as_ref() != Some(error) && self.is_running() {
                    tracing::warn!("background work failed and will be retried: {error}");
                }
                pause = pause_after_error;
            }
            thread::park_timeout(pause);
            last_error = error;
        }
    }

    fn is_running(&self) -> bool {
        !self.stopping.load(Ordering::Relaxed)
    }

    fn check_running(&self) -> Result<()> {
        if self.is_running() {
            Ok(())
        } else {
            Err(stopped())
        }
    }

    fn handles(&self, wanted: impl Fn(&SetState) -> bool) -> Vec<EmbeddedSet> {
        let mut handles = Vec::new();
        for set in self.engine.sets.read().values() {
            if wanted(set) {
                handles.push(EmbeddedSet::new(&self.engine, &self.writer, set.clone()));
            }
        }
        handles
    }
}

/// Does the short jobs that should be on time.
struct DeadlineThread {
    context: Context,
    /// The store's count of failed reads at the last retry.
    retried_reads: u64,
    next_retry: Instant,
}

impl DeadlineThread {
    fn run(mut self) {
        let context = self.context.clone();
        context.repeat(PAUSE, || self.round());
    }

    fn round(&mut self) -> Outcomes {
        self.retry_failed_reads();
        let Context { engine, writer, .. } = &self.context;
        let now = engine.now();
        let mut outcomes = vec![self.follow_clock()];

        damage::refresh(engine);
        if engine.has_new_garbage.swap(false, Ordering::SeqCst) {
            garbage::publish(engine);
        }

        for handle in self.context.handles(|set| refill::is_due(set, now)) {
            outcomes.push(self.refill(&handle));
        }

        let trusted = engine.time.trusted();
        let expiring = self
            .context
            .handles(|set| set.counts().may_have_due(trusted));
        for handles in expiring.chunks(STEP_SETS) {
            let sets = Vec::from_iter(handles.iter().map(|handle| handle.set.clone()));
            let bytes = room::step_bytes(engine, Purpose::Free, STEP_BYTES);
            let demand = Demand::Room(Purpose::Free, bytes);
            let fold = move |txn: &mut Txn<'_>| expiry::fold(txn, &sets, bytes);
            outcomes.push(writer.submit_and_block(Grouping::Alone, demand, fold));
        }

        for handle in self
            .context
            .handles(|set| expiry::is_tally_due(set.counts(), now))
        {
            outcomes.push(self.tally(&handle));
        }
        outcomes
    }

    /// Reclaims, refills and the rule for garbage go on past what they cannot read. This takes them
    /// back to it, again and again until no read fails.
    fn retry_failed_reads(&mut self) {
        let engine = &self.context.engine;
        let failed_reads = engine.store.failed_reads();
        if failed_reads == self.retried_reads || Instant::now() < self.next_retry {
            return;
        }
        self.retried_reads = failed_reads;
        self.next_retry = Instant::now() + RETRY_PAUSE;
        engine.has_new_garbage.store(true, Ordering::SeqCst);
        for set in engine.all_sets() {
            let mut queue = set.queue.blocking_lock();
            queue.reset_heads();
            set.holders.lock().resume_postponed();
        }
    }

    fn tally(&self, handle: &EmbeddedSet) -> Result<()> {
        for _ in 0..ROUND_STEPS {
            if !expiry::is_tally_due(handle.set.counts(), handle.engine.now()) {
                break;
            }
            self.context.check_running()?;
            handle.write_blocking(
                Grouping::Alone,
                Demand::Room(Purpose::Free, 0),
                expiry::tally,
            )?;
        }
        Ok(())
    }

    /// The queue is locked for one step at a time, so that reclaims get in between.
    fn refill(&self, handle: &EmbeddedSet) -> Result<()> {
        for _ in 0..ROUND_STEPS {
            if !refill::is_due(&handle.set, handle.engine.now()) {
                break;
            }
            self.context.check_running()?;
            if !refill::step_ahead(handle, &mut handle.set.queue.blocking_lock())? {
                break;
            }
        }
        Ok(())
    }

    /// Follows a correction of the system's clock. That happens on the writer, so that no commit
    /// has times from both before and after.
    fn follow_clock(&self) -> Result<()> {
        let Context { engine, writer, .. } = &self.context;
        if !engine.time.has_clock_been_corrected() {
            return Ok(());
        }
        writer.submit_and_block(Grouping::Alone, Demand::Nothing, |txn| {
            txn.engine.time.reread_clock();
            for set in txn.engine.all_sets() {
                set.holders.lock().restart_all(txn.engine.now());
            }
            Ok(())
        })
    }
}

/// Does the jobs that may read a whole set. One thread has them all, because neither a sweep nor a
/// checkpoint may run beside a rebuild.
struct ScanThread {
    context: Context,
    checkpoints: Checkpoints,
    next_forgetting: Instant,
}

impl ScanThread {
    fn run(mut self, saved: SavedFilters) {
        self.load_all(saved);
        let context = self.context.clone();
        context.repeat(PAUSE_AFTER_FAILED_SCAN, || self.round());
    }

    fn round(&mut self) -> Outcomes {
        let context = &self.context;
        let Context { engine, writer, .. } = context;
        let check_running = || context.check_running();
        let mut outcomes = Vec::new();

        if engine.time.is_in_doubt() {
            let ahead = context.handles(|set| rewind::is_due(set, engine.now()));
            for handle in &ahead {
                outcomes.push(rewind::rewind(handle, check_running));
            }
            if ahead.is_empty() {
                engine.time.believe_if_lasted();
            }
        }

        let now = engine.now();
        let is_disk_full = room::check_room(engine, 0).is_err();
        let expired = context.handles(|set| sweep::is_due(&set.counts(), now, is_disk_full));
        for handles in expired.chunks(STEP_SETS) {
            outcomes.push(sweep::sweep(handles, check_running));
        }

        // Small sets first, so that they do not wait for a large one's filter.
        let mut stale = context.handles(|set| set.filter.wants_rebuild(set.counts().rows));
        stale.sort_by_cached_key(|handle| handle.set.counts().rows);
        for handle in &stale {
            if !context.is_running() {
                break;
            }
            outcomes.push(filters::rebuild(handle, check_running));
        }

        outcomes.push(self.checkpoints.save_if_due(engine, writer, &check_running));

        if Instant::now() >= self.next_forgetting {
            outcomes.push(garbage::forget_cleared_sets(engine, writer));
            self.next_forgetting = Instant::now() + FORGETTING_PAUSE;
        }
        outcomes
    }

    fn load_all(&mut self, saved: SavedFilters) {
        let mut loaded = Vec::new();
        for filter in saved.filters {
            let set = filter.set.clone();
            match self.load(filter, saved.commit) {
                Ok(()) => loaded.push(set),
                // The files are still good for the next start.
                Err(_) if !self.context.is_running() => return,
                Err(error) => {
                    tracing::warn!("a saved filter was not used, so it will be rebuilt: {error}");
                }
            }
        }
        self.checkpoints
            .adopt(&self.context.engine, loaded, saved.commit);
    }

    fn load(&self, mut filter: Loading, commit: u64) -> Result<()> {
        let context = &self.context;
        let handle = EmbeddedSet::new(&context.engine, &context.writer, filter.set);
        context.check_running()?;
        filter.rebuild.load(&mut filter.body)?;
        if filter.is_bloom {
            filters::catch_up(&handle, &filter.rebuild, commit, || context.check_running())?;
        }
        filters::swap_in(&handle, filter.rebuild)
    }
}
