//! A simulated machine: its threads, clocks, random numbers and disk.
//!
//! This program defines the C library's functions for those things itself, so the store, Tokio and
//! `std` run unchanged. A call from a thread of the machine is answered here, and any other goes on
//! to the real library. One thread of the machine runs at a time, and the seed decides which.
//!
//! The *director* is the thread that starts the machine. Threads that descend from
//! [`on_server`] are the *server*: only they meet faults, and a [`Stop`] ends them.

mod calls;
mod disk;
mod heap;
mod scheduler;

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, OnceLock, mpsc};
use std::time::Duration;

pub use disk::{Change, Disk};
pub use heap::{heap_peak, reset_heap_peak};
use scheduler::{Scheduler, ThreadId};

const LONGEST_CALL: Duration = Duration::from_secs(1800);

static MACHINE: OnceLock<Mutex<Machine>> = OnceLock::new();

thread_local! {
    /// Set on a thread of the machine, except while it is inside the machine's own code.
    static CURRENT: Cell<Option<ThreadId>> = const { Cell::new(None) };
}

pub struct Machine {
    scheduler: Scheduler,
    rng: fastrand::Rng,
    pub disk: Disk,
    pub cores: usize,
    /// How many seconds the wall clock is ahead.
    pub clock_offset: i64,
    /// Stops the server after a certain change to the disk.
    pub tripwire: Option<Tripwire>,
    /// How often the server has been stopped.
    pub stops: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Kill,
    /// A kill that also loses some of what was not synced.
    PowerCut,
}

#[derive(Debug, Clone, Copy)]
pub struct Tripwire {
    pub change: Change,
    /// How the changed file's path ends.
    pub suffix: &'static str,
    /// How many such changes pass first.
    pub skipped: u32,
    pub stop: Stop,
}

impl Machine {
    pub fn stop_server(&mut self, stop: Stop) {
        self.scheduler.doom_server();
        self.disk.close_servers_files();
        if stop == Stop::PowerCut {
            self.disk.lose_unsynced(&mut self.rng);
        }
        self.tripwire = None;
        self.stops += 1;
    }

    /// Sets how much longer than usual the server's threads may take, as on a busy machine.
    pub fn set_load(&mut self, factor: u64) {
        self.scheduler.set_load(factor, &mut self.rng);
    }

    fn note_change(&mut self, change: Change, path: &str) {
        if let Some(wire) = &mut self.tripwire
            && wire.change == change
            && path.ends_with(wire.suffix)
        {
            let stop = wire.stop;
            match wire.skipped.checked_sub(1) {
                Some(left) => wire.skipped = left,
                None => self.stop_server(stop),
            }
        }
    }
}

/// A thread's visit to the machine's own code, whose calls go to the real C library.
struct Visit {
    thread: ThreadId,
    machine: Option<MutexGuard<'static, Machine>>,
}

impl Visit {
    /// `None` unless this is a thread of the machine that is not already visiting.
    fn begin() -> Option<Self> {
        let thread = CURRENT.take()?;
        let machine = Some(lock());
        Some(Self { thread, machine })
    }

    fn machine(&mut self) -> &mut Machine {
        self.machine.as_mut().unwrap()
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.machine = None;
        CURRENT.set(Some(self.thread));
    }
}

fn lock() -> MutexGuard<'static, Machine> {
    MACHINE.get().unwrap().lock().unwrap()
}

/// Runs `director` on a new machine, and then ends the process.
pub fn run(seed: u64, cores: usize, disk: Disk, director: impl FnOnce() + Send + 'static) -> ! {
    let thread = std::thread::spawn(move || {
        let (scheduler, thread) = Scheduler::new();
        let machine = Machine {
            scheduler,
            rng: fastrand::Rng::with_seed(seed),
            disk,
            cores,
            clock_offset: 0,
            tripwire: None,
            stops: 0,
        };
        assert!(MACHINE.set(Mutex::new(machine)).is_ok());
        fastrand::seed(seed);
        CURRENT.set(Some(thread));
        director();
        exit(0)
    });
    thread.join().unwrap()
}

/// Ends the process without any clean-up, which could need a lock that a waiting thread holds.
pub fn exit(status: i32) -> ! {
    // SAFETY: this call has no conditions.
    unsafe { libc::_exit(status) }
}

/// Makes this an ordinary thread. It keeps its turn, so the machine stands still from then on.
pub fn leave() {
    CURRENT.set(None);
}

/// Looks at the machine or changes it. No other thread runs meanwhile, and the schedule is the same
/// whatever `look` does.
pub fn with<T>(look: impl FnOnce(&mut Machine) -> T) -> T {
    look(Visit::begin().expect("a thread of the machine").machine())
}

/// The time since the machine started, which no jump of the wall clock changes.
pub fn uptime() -> Duration {
    Duration::from_nanos(with(|machine| machine.scheduler.uptime()))
}

/// Runs `work` on a new thread of the server, and waits for it. Gives `None` if the server stops, or
/// has been stopped more than `stops` times already.
pub fn on_server<T: Send + 'static>(
    stops: u64,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (reply, answer) = mpsc::channel();
    // What belongs to a stopped server must never be dropped.
    let work = ManuallyDrop::new(work);
    std::thread::spawn(move || {
        let mut visit = Visit::begin().unwrap();
        let thread = visit.thread;
        if visit.machine().stops == stops {
            visit.machine().scheduler.join_server(thread);
            drop(visit);
            let _ = reply.send(ManuallyDrop::new(ManuallyDrop::into_inner(work)()));
        }
    });

    let began = uptime();
    loop {
        let answer = answer.recv_timeout(Duration::from_millis(100));
        if with(|machine| machine.stops) != stops {
            return None;
        }
        if let Ok(answer) = answer {
            return Some(ManuallyDrop::into_inner(answer));
        }
        assert!(uptime() < began + LONGEST_CALL, "the server hangs");
    }
}
