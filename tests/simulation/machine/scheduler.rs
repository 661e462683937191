//! Gives the machine's threads their turns.
//!
//! Each waiting thread has a time at which it goes on, and the earliest is next. Time passes only
//! by jumping there. So random delays are all that it takes to vary the order.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar};

use fastrand::Rng;

use super::{CURRENT, Visit, lock};

pub type ThreadId = u64;
pub type Nanos = u64;

pub const NEVER: Nanos = Nanos::MAX;

/// The monotonic clock at the start. It is far from zero, as programs subtract from it.
const BOOT: Nanos = 1_000_000_000_000_000;

/// About how many frees of memory pass between two preemptions.
const FREES_PER_PREEMPTION: u32 = 400;

pub struct Scheduler {
    pub now: Nanos,
    threads: BTreeMap<ThreadId, Thread>,
    running: ThreadId,
    last_id: ThreadId,
    load: u64,
    frees_left: u32,
    /// A thread that has had its last turn, but may still be running its destructors.
    exiting: Option<libc::pthread_t>,
}

#[derive(Default)]
struct Thread {
    turn: Arc<Condvar>,
    wakes_at: Nanos,
    waits_for: Option<Event>,
    /// Multiplies its delays.
    slowness: u64,
    is_server: bool,
    /// Whether it waits outside any system call, and so may hold a lock of the whole process.
    is_preempted: bool,
    /// Whether its server has stopped. It ends at its next system call that waits.
    is_doomed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Futex(usize),
    Exit(ThreadId),
}

impl Scheduler {
    /// Also returns the first thread, which is running.
    pub fn new() -> (Self, ThreadId) {
        let scheduler = Self {
            now: BOOT,
            threads: BTreeMap::from([(1, Thread::default())]),
            running: 1,
            last_id: 1,
            load: 1,
            frees_left: 0,
            exiting: None,
        };
        (scheduler, 1)
    }

    pub fn uptime(&self) -> Nanos {
        self.now - BOOT
    }

    pub fn add_thread(&mut self, rng: &mut Rng) -> ThreadId {
        let parent = &self.threads[&self.running];
        let thread = Thread {
            wakes_at: self.now,
            slowness: rng.u64(1..=self.load),
            is_server: parent.is_server,
            is_doomed: parent.is_doomed,
            ..Thread::default()
        };
        self.last_id += 1;
        self.threads.insert(self.last_id, thread);
        self.last_id
    }

    pub fn has_thread(&self, id: ThreadId) -> bool {
        self.threads.contains_key(&id)
    }

    pub fn join_server(&mut self, id: ThreadId) {
        self.thread(id).is_server = true;
    }

    pub fn is_server(&self, id: ThreadId) -> bool {
        self.threads[&id].is_server
    }

    pub fn is_doomed(&self, id: ThreadId) -> bool {
        self.threads[&id].is_doomed
    }

    pub fn set_load(&mut self, load: u64, rng: &mut Rng) {
        self.load = load;
        for thread in self.threads.values_mut() {
            thread.slowness = rng.u64(1..=load);
        }
    }

    /// The server's threads never get another turn, except to let go of the process's locks.
    pub fn doom_server(&mut self) {
        for thread in self.threads.values_mut().filter(|thread| thread.is_server) {
            thread.is_doomed = true;
            thread.waits_for = None;
            thread.wakes_at = if thread.is_preempted { self.now } else { NEVER };
        }
        let running = self.running;
        self.threads
            .retain(|&id, thread| id == running || !thread.is_doomed || thread.is_preempted);
    }

    /// Wakes up to `most` of the threads that wait for `event`, and returns how many.
    pub fn wake(&mut self, event: Event, most: usize, rng: &mut Rng) -> usize {
        let threads = self.threads.values_mut();
        let mut waiting = Vec::from_iter(threads.filter(|it| it.waits_for == Some(event)));
        rng.shuffle(&mut waiting);
        waiting.truncate(most);
        for thread in &mut waiting {
            thread.waits_for = None;
            thread.wakes_at = self.now + thread.delay(rng);
        }
        waiting.len()
    }

    fn thread(&mut self, id: ThreadId) -> &mut Thread {
        self.threads.get_mut(&id).unwrap()
    }

    fn give_turn_to_next(&mut self) {
        let next = self.threads.iter().min_by_key(|(_, it)| it.wakes_at);
        let (&id, thread) = next.unwrap();
        assert!(thread.wakes_at != NEVER, "all threads wait for each other");
        self.now = self.now.max(thread.wakes_at);
        if id != self.running {
            self.running = id;
            thread.turn.notify_one();
        }
    }
}

impl Thread {
    /// Mostly some microseconds, and now and then long enough for others to do several commits.
    fn delay(&self, rng: &mut Rng) -> Nanos {
        let longest = match rng.u16(..2000) {
            0 => 50_000_000,
            1..100 => 2_000_000,
            _ => 50_000,
        };
        rng.u64(..longest) * self.slowness
    }
}

impl Visit {
    /// Lets other threads run until `until` or `event`. Returns whether the event came first.
    pub(super) fn wait(&mut self, until: Nanos, event: Option<Event>) -> bool {
        let id = self.thread;
        let scheduler = &mut self.machine().scheduler;
        let thread = scheduler.thread(id);
        thread.wakes_at = until;
        thread.waits_for = event;
        let turn = thread.turn.clone();
        if thread.is_doomed {
            scheduler.threads.remove(&id);
        }
        scheduler.give_turn_to_next();
        self.await_turn(&turn);
        self.machine()
            .scheduler
            .thread(id)
            .waits_for
            .take()
            .is_none()
    }

    /// Takes as long as a system call does.
    pub(super) fn delay(&mut self) {
        let id = self.thread;
        let machine = self.machine();
        let delay = machine.scheduler.thread(id).delay(&mut machine.rng);
        let until = machine.scheduler.now + delay;
        self.wait(until, None);
    }

    /// Now and then interrupts a thread of the server, so that races need no system call.
    pub(super) fn count_free(&mut self) {
        let id = self.thread;
        let machine = self.machine();
        let scheduler = &mut machine.scheduler;
        let thread = scheduler.thread(id);
        if !thread.is_server || thread.is_doomed {
            return;
        }
        if scheduler.frees_left > 0 {
            scheduler.frees_left -= 1;
            return;
        }
        scheduler.frees_left = machine.rng.u32(..2 * FREES_PER_PREEMPTION);
        scheduler.thread(id).is_preempted = true;
        self.delay();
        self.machine().scheduler.thread(id).is_preempted = false;
    }

    fn await_turn(&mut self, turn: &Condvar) {
        let machine = self.machine.take().unwrap();
        let waited = turn.wait_while(machine, |it| it.scheduler.running != self.thread);
        let mut machine = waited.unwrap();
        if let Some(exiting) = machine.scheduler.exiting.take() {
            // SAFETY: the thread is real, and nobody else joins or detaches it.
            unsafe { libc::pthread_join(exiting, std::ptr::null_mut()) };
        }
        self.machine = Some(machine);
    }
}

/// The life of a thread that `add_thread` has added.
pub fn run_thread(id: ThreadId, work: impl FnOnce()) {
    let mut visit = Visit {
        thread: id,
        machine: Some(lock()),
    };
    // The server may have stopped already, and then no turn comes.
    let turn = match visit.machine().scheduler.threads.get(&id) {
        Some(thread) => thread.turn.clone(),
        None => Arc::default(),
    };
    visit.await_turn(&turn);
    drop(turn);
    drop(visit);

    work();

    CURRENT.set(None);
    let machine = &mut *lock();
    let scheduler = &mut machine.scheduler;
    scheduler.threads.remove(&id);
    scheduler.wake(Event::Exit(id), 1, &mut machine.rng);
    // SAFETY: this call has no conditions.
    scheduler.exiting = Some(unsafe { libc::pthread_self() });
    scheduler.give_turn_to_next();
}
