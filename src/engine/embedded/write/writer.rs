//! The one thread that writes. It takes whatever is queued, with no timer, so that small requests
//! share a sync, and replies after the commit. A queued job runs whether or not anybody still
//! waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::room::{Demand, Waiting};
use super::txn::Txn;
use crate::engine::embedded::schema::NOTHING;
use crate::engine::embedded::state::EngineState;
use crate::lsm::{Freeing, WriteBatch};
use crate::{Error, Result};

/// The most that the queue holds, where requests have the memory for it.
const QUEUE_BYTES: usize = 32 << 20;
/// What a queued job is taken to hold beside the bytes that it declares.
const JOB_OVERHEAD_BYTES: usize = 512;
/// How long a request waits for its queue permits before it is refused.
const QUEUE_WAIT: Duration = Duration::from_secs(10);
/// A commit takes no more jobs once it is this large.
const GROUP_BYTES: usize = 2 << 20;
/// A commit that has taken this long fails the readiness check.
const STALL: Duration = Duration::from_secs(5);
/// How often the writer lets the store do its upkeep, and retries a disk that has failed.
const TICK: Duration = Duration::from_millis(200);
/// How often the writer looks whether there is room for the jobs that wait.
const ROOM_POLL: Duration = Duration::from_millis(10);

/// Runs once the job's commit has succeeded or failed.
type Respond = Box<dyn FnOnce(&Result<()>) + Send>;

/// Stages a job's writes in a transaction, or takes the reason why the job is refused.
type Stage = Box<dyn FnOnce(Result<&mut Txn<'_>>) -> Staged + Send>;

struct Job {
    grouping: Grouping,
    demand: Demand,
    stage: Stage,
}

struct Staged {
    respond: Respond,
    /// The job's error, if it failed after it had written. That aborts the whole transaction.
    abort: Option<Error>,
}

/// Whether a job may share its transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    /// The job may share, because it reads rows only through [`Txn::row`] or [`Txn::unfinished`].
    Grouped,
    /// The job has a transaction of its own, so the snapshot and the state in memory are current.
    Alone,
}

enum Message {
    Job(Job),
    Stop,
}

#[derive(Default)]
struct WriterStatus {
    queued: AtomicU64,
    failed_commits: AtomicU64,
    committing_since: Mutex<Option<Instant>>,
    /// The last commit's error, until one succeeds.
    failure: Mutex<Option<Error>>,
}

pub struct Writer {
    queue: mpsc::Sender<Message>,
    /// One for each byte of `capacity` that no queued job holds.
    queue_permits: Arc<Semaphore>,
    capacity: usize,
    status: Arc<WriterStatus>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Writer {
    pub fn start(engine: Arc<EngineState>) -> Result<Self> {
        let (queue, jobs) = mpsc::channel();
        let status = Arc::<WriterStatus>::default();
        let capacity = engine.options.requests.in_flight.min(QUEUE_BYTES);
        let queue_permits = Arc::new(Semaphore::new(capacity));
        let thread = WriterThread {
            engine,
            jobs,
            queue_permits: queue_permits.clone(),
            waiting: Waiting::new(),
            status: status.clone(),
        };
        Ok(Self {
            queue,
            queue_permits,
            capacity,
            status,
            thread: Mutex::new(Some(crate::util::spawn("writer", || thread.run())?)),
        })
    }

    /// Queues a request's job, and waits for its commit. The job is taken to hold as much memory
    /// as it writes.
    pub async fn submit_and_wait<T: Send + 'static>(
        &self,
        grouping: Grouping,
        demand: Demand,
        job: impl FnOnce(&mut Txn<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let bytes = (demand.bytes() + JOB_OVERHEAD_BYTES).min(self.capacity) as u32;
        let permit = self.queue_permits.clone().acquire_many_owned(bytes);
        let Ok(Ok(permit)) = tokio::time::timeout(QUEUE_WAIT, permit).await else {
            return Err(Error::Unavailable(
                "writes are arriving faster than the disk takes them: retry shortly".into(),
            ));
        };
        self.submit(grouping, demand, Some(permit), job)
            .await
            .unwrap_or_else(|_| Err(stopped()))
    }

    /// Like `submit_and_wait`, for a thread outside the runtime, which has one small job at a time.
    pub fn submit_and_block<T: Send + 'static>(
        &self,
        grouping: Grouping,
        demand: Demand,
        job: impl FnOnce(&mut Txn<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.submit(grouping, demand, None, job)
            .blocking_recv()
            .unwrap_or_else(|_| Err(stopped()))
    }

    /// A job may refuse its request only before it writes; any other error fails the commit.
    fn submit<T: Send + 'static>(
        &self,
        grouping: Grouping,
        demand: Demand,
        permit: Option<OwnedSemaphorePermit>,
        job: impl FnOnce(&mut Txn<'_>) -> Result<T> + Send + 'static,
    ) -> oneshot::Receiver<Result<T>> {
        let (reply, receiver) = oneshot::channel();
        let stage: Stage = Box::new(move |txn| {
            let mut abort = None;
            let answer = txn.and_then(|txn| {
                let ops_before = txn.batch.op_count();
                let answer = job(txn);
                if txn.batch.op_count() > ops_before {
                    abort = answer.as_ref().err().cloned();
                }
                answer
            });
            let respond: Respond = Box::new(move |committed| {
                drop(permit);
                // The client may be gone; its retry finds the outcome in the store.
                let _ = reply.send(committed.clone().and(answer));
            });
            Staged { respond, abort }
        });
        self.status.queued.fetch_add(1, Relaxed);
        // After a stop the job is dropped, which the receiver sees.
        let _ = self.queue.send(Message::Job(Job {
            grouping,
            demand,
            stage,
        }));
        receiver
    }

    pub fn ready(&self) -> Result<()> {
        if self.thread.lock().is_none() {
            return Err(stopped());
        }
        let since = *self.status.committing_since.lock();
        let waited = since.map(|since| since.elapsed());
        if let Some(waited) = waited
            && waited > STALL
        {
            let seconds = waited.as_secs();
            return Err(Error::Unavailable(format!(
                "a commit has been stalled for {seconds} s: check the data folder's disk"
            )));
        }
        match &*self.status.failure.lock() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    pub fn queued_jobs(&self) -> u64 {
        self.status.queued.load(Relaxed)
    }

    pub fn queued_bytes(&self) -> u64 {
        (self.capacity - self.queue_permits.available_permits()) as u64
    }

    pub fn failed_commits(&self) -> u64 {
        self.status.failed_commits.load(Relaxed)
    }

    /// Finishes what is queued, but for the jobs that wait for room. Returns whether it was this call that stopped the writer.
    pub fn stop(&self) -> bool {
        let _ = self.queue.send(Message::Stop);
        let thread = self.thread.lock().take();
        thread.is_some_and(|thread| thread.join().is_ok())
    }
}

pub fn stopped() -> Error {
    Error::Unavailable("the server is stopping: retry once it is back".into())
}

struct WriterThread {
    engine: Arc<EngineState>,
    jobs: mpsc::Receiver<Message>,
    queue_permits: Arc<Semaphore>,
    waiting: Waiting<Job>,
    status: Arc<WriterStatus>,
}

impl WriterThread {
    fn run(mut self) {
        let mut held_back = None;
        let mut last_tick = Instant::now();
        loop {
            self.serve_waiting();
            let timeout = if self.waiting.is_empty() {
                TICK
            } else {
                ROOM_POLL
            };
            let message = match held_back.take() {
                Some(message) => Ok(message),
                None => self.jobs.recv_timeout(timeout),
            };
            match message {
                Ok(Message::Job(job)) if job.demand.fits(&self.engine, 0) => {
                    held_back = self.run_group(job);
                }
                Ok(Message::Job(job)) => {
                    let demand = job.demand;
                    self.waiting.push(job, demand);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            }
            if last_tick.elapsed() >= TICK {
                self.tick();
                last_tick = Instant::now();
            }
        }
    }

    /// Commits or refuses each job whose wait for room is over.
    fn serve_waiting(&mut self) {
        let is_queue_full = self.queue_permits.available_permits() == 0;
        while let Some((job, verdict)) = self.waiting.pop(&self.engine, is_queue_full) {
            if let Err(refusal) = verdict {
                self.status.queued.fetch_sub(1, Relaxed);
                ((job.stage)(Err(refusal)).respond)(&Ok(()));
                continue;
            }
            let grouping = Grouping::Alone;
            let held_back = self.run_group(Job { grouping, ..job });
            assert!(held_back.is_none(), "a job that is alone takes no other");
        }
    }

    /// Stages `first` and the queued jobs that may join it, commits them, and responds to each.
    /// Returns the message that it took from the queue but that could not join.
    fn run_group(&mut self, first: Job) -> Option<Message> {
        let engine = self.engine.clone();
        let mut txn = Txn::begin(&engine);
        let mut responses = Vec::new();
        let mut held_back = None;
        let mut job = first;
        let abort = loop {
            let queued = self.status.queued.fetch_sub(1, Relaxed);
            debug_assert!(queued > 0, "a job is counted before it is sent");
            // A job never acts at an earlier time than its request has already seen.
            txn.now = engine.now();
            let Staged { respond, abort } = (job.stage)(Ok(&mut txn));
            responses.push(respond);
            let staged = txn.batch.as_bytes().len();
            if job.grouping == Grouping::Alone || staged > GROUP_BYTES || abort.is_some() {
                break abort;
            }
            match self.jobs.try_recv().ok() {
                Some(Message::Job(next))
                    if next.grouping == Grouping::Grouped && next.demand.fits(&engine, staged) =>
                {
                    job = next;
                }
                other => {
                    held_back = other;
                    break None;
                }
            }
        };

        let outcome = match abort {
            Some(error) => {
                drop(txn);
                Err(error)
            }
            None => self.commit(txn),
        };
        for respond in responses {
            respond(&outcome);
        }
        held_back
    }

    fn commit(&mut self, txn: Txn<'_>) -> Result<()> {
        if txn.is_empty() {
            return txn.commit();
        }
        let started = Instant::now();
        *self.status.committing_since.lock() = Some(started);
        let outcome = self.probe_and_commit(txn);
        *self.status.committing_since.lock() = None;

        let seconds = started.elapsed().as_secs_f64();
        self.engine.options.commit_seconds.observe(seconds);
        if outcome.is_err() {
            self.status.failed_commits.fetch_add(1, Relaxed);
        }
        // A damaged block fails only the commits that read it.
        if !matches!(outcome, Err(Error::Damaged { .. })) {
            self.record_health(&outcome);
        }
        outcome
    }

    fn probe_and_commit(&self, txn: Txn<'_>) -> Result<()> {
        self.probe()?;
        txn.commit()
    }

    /// Keeps the outcome for `ready`, and logs it if the disk has begun or ceased to fail.
    fn record_health(&self, outcome: &Result<()>) {
        let before = std::mem::replace(&mut *self.status.failure.lock(), outcome.clone().err());
        match (outcome, before) {
            (Err(error), None) => tracing::error!("{error}"),
            (Ok(()), Some(_)) => tracing::info!("commits succeed again"),
            _ => {}
        }
    }

    /// After a failure, tries the disk with a write that changes nothing. Retried claims would
    /// otherwise fill the filters with keys that are never stored.
    fn probe(&self) -> Result<()> {
        if self.status.failure.lock().is_none() {
            return Ok(());
        }
        let mut batch = WriteBatch::default();
        batch.delete(NOTHING);
        self.engine.store.commit(&batch)
    }

    fn tick(&mut self) {
        // The store's maintenance syncs too, and commits wait behind it.
        *self.status.committing_since.lock() = Some(Instant::now());
        self.engine.store.maintain();
        // With no traffic, only a write of our own can show that the disk is back.
        let probed = self.probe();
        *self.status.committing_since.lock() = None;
        self.record_health(&probed);

        let is_held_up = !self.waiting.is_empty() || self.engine.store.health().is_err();
        if is_held_up && self.engine.store.freeing() == Freeing::HeldByReaders {
            self.engine.streams.cut_off_old();
        }
    }
}
