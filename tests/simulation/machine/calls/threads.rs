//! Threads, clocks and random numbers.

use std::ffi::{c_int, c_long, c_uint, c_void};

use libc::{clockid_t, pthread_t, timespec};

use crate::machine::scheduler::{Event, NEVER, Nanos, ThreadId, run_thread};

const SECOND: Nanos = 1_000_000_000;

/// The wall clock at the start, in seconds.
const EPOCH: i64 = 1_800_000_000;

type Routine = extern "C" fn(*mut c_void) -> *mut c_void;

struct Start {
    id: ThreadId,
    routine: Routine,
    argument: *mut c_void,
}

extern "C" fn start_thread(start: *mut c_void) -> *mut c_void {
    // SAFETY: `pthread_create` has boxed this for the new thread alone.
    let start = unsafe { Box::from_raw(start.cast::<Start>()) };
    run_thread(start.id, || _ = (start.routine)(start.argument));
    std::ptr::null_mut()
}

fn nanos(time: timespec) -> Nanos {
    (time.tv_sec as Nanos)
        .saturating_mul(SECOND)
        .saturating_add(time.tv_nsec as Nanos)
}

replace! {
    // The caller gets the machine's id for the thread. The scheduler joins the real one.
    fn pthread_create(
        visit,
        handle: *mut pthread_t,
        attributes: *const libc::pthread_attr_t,
        routine: Routine,
        argument: *mut c_void,
    ) -> c_int {
        let machine = visit.machine();
        let id = machine.scheduler.add_thread(&mut machine.rng);
        let start = Box::into_raw(Box::new(Start { id, routine, argument }));
        assert_eq!(pthread_create(handle, attributes, start_thread, start.cast()), 0);
        *handle = id;
        Ok(0)
    }

    fn pthread_join(visit, id: pthread_t, result: *mut *mut c_void) -> c_int {
        let joiner = visit.thread;
        let scheduler = &visit.machine().scheduler;
        // A stopped server's threads are gone without having ended.
        if scheduler.has_thread(id) || scheduler.is_doomed(joiner) {
            visit.wait(NEVER, Some(Event::Exit(id)));
        }
        Ok(0)
    }

    fn pthread_detach(visit, id: pthread_t) -> c_int {
        Ok(0)
    }

    fn syscall(
        visit,
        number: c_long,
        address: usize,
        operation: usize,
        value: usize,
        timeout: *const timespec,
        fifth: usize,
        sixth: usize,
    ) -> c_long where (number == libc::SYS_futex) {
        let event = Event::Futex(address);
        let machine = visit.machine();
        let since = match operation as c_int & libc::FUTEX_CMD_MASK {
            libc::FUTEX_WAKE => {
                let most = value as u32 as usize;
                return Ok(machine.scheduler.wake(event, most, &mut machine.rng) as c_long);
            }
            libc::FUTEX_WAIT => machine.scheduler.now,
            libc::FUTEX_WAIT_BITSET => 0,
            other => panic!("the machine lacks the futex operation {other}"),
        };
        if *(address as *const u32) != value as u32 {
            return Err(libc::EAGAIN);
        }
        let until = timeout.as_ref().map_or(NEVER, |&time| since.saturating_add(nanos(time)));
        if visit.wait(until, Some(event)) { Ok(0) } else { Err(libc::ETIMEDOUT) }
    }

    fn sched_yield(visit) -> c_int {
        let until = visit.machine().scheduler.now + 10_000;
        visit.wait(until, None);
        Ok(0)
    }

    fn clock_nanosleep(
        visit,
        clock: clockid_t,
        flags: c_int,
        time: *const timespec,
        left: *mut timespec,
    ) -> c_int {
        let is_absolute = flags & libc::TIMER_ABSTIME != 0;
        let since = if is_absolute { 0 } else { visit.machine().scheduler.now };
        visit.wait(since + nanos(*time), None);
        Ok(0)
    }

    fn clock_gettime(visit, clock: clockid_t, time: *mut timespec) -> c_int {
        let machine = visit.machine();
        // So that a loop that only watches the clock ends.
        machine.scheduler.now += 100;
        let (seconds, elapsed) = match clock {
            libc::CLOCK_REALTIME => (EPOCH + machine.clock_offset, machine.scheduler.uptime()),
            _ => (0, machine.scheduler.now),
        };
        (*time).tv_sec = seconds + (elapsed / SECOND) as i64;
        (*time).tv_nsec = (elapsed % SECOND) as i64;
        Ok(0)
    }

    fn getrandom(visit, into: *mut u8, len: usize, flags: c_uint) -> isize {
        if len > 0 {
            visit.machine().rng.fill(std::slice::from_raw_parts_mut(into, len));
        }
        Ok(len as isize)
    }

    fn sched_getaffinity(visit, process: c_int, size: usize, set: *mut libc::cpu_set_t) -> c_int {
        libc::CPU_ZERO(&mut *set);
        for core in 0..visit.machine().cores {
            libc::CPU_SET(core, &mut *set);
        }
        Ok(0)
    }

    fn nice(visit, change: c_int) -> c_int {
        Ok(0)
    }
}
