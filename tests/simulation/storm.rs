//! The first part of a round: the clients work, while faults come and go.

use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use fastrand::Rng;
use firstseen::Error;

use crate::damage;
use crate::machine::{self, Change, Machine, Stop, Tripwire};
use crate::plan::{Habits, Plan, one_in, pick};
use crate::world::{World, check_bounds};

/// After this many starts in a row have failed, the faults end.
const FAILED_STARTS: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fault {
    Stop,
    Tripwire,
    CleanRestart,
    ReadErrors,
    WriteErrors,
    /// Another program fills the disk.
    Ballast,
    ClockJump,
    Load,
    Damage,
}

struct Storm {
    plan: Plan,
    rng: Rng,
    faults: Vec<Fault>,
    longest_gap: Duration,
    /// The store keys in the block that has been damaged.
    hurt: Option<Vec<Vec<u8>>>,
}

/// Returns the store keys of a block that it has damaged. The other faults have ended.
pub fn rage(world: &mut World, is_first_round: bool) -> Option<Vec<Vec<u8>>> {
    let mut storm = Storm::draw(world.plan, world.rng.fork());
    world.has_failed_reads |= storm.has(Fault::ReadErrors) || storm.has(Fault::Damage);
    world.is_robbed = storm.has(Fault::Ballast);
    let draw = |_| Habits::draw(&mut world.rng, world.plan, is_first_round);
    let mut habits = Vec::from_iter((0..world.plan.clients).map(draw));
    tell!("storm: {:?} every {:?}", storm.faults, storm.longest_gap);
    if world.plan.has_checkpoints {
        machine::with(|machine| machine.set_load(100));
    }

    let mut failed_starts = 0;
    while habits.iter().any(|habits| habits.steps > 0) {
        let is_wired = storm.plan.has_checkpoints || one_in(&mut storm.rng, 3);
        if storm.has(Fault::Tripwire) && failed_starts < FAILED_STARTS && is_wired {
            // This one may stop the start itself.
            storm.toggle_and_tell(Fault::Tripwire);
        }
        match world.start_unless_running() {
            Ok(()) => failed_starts = 0,
            Err(Error::Damaged { .. }) if storm.hurt.is_some() => break,
            Err(error) => {
                assert!(
                    failed_starts <= FAILED_STARTS,
                    "the store does not open: {error}"
                );
                failed_starts += 1;
                if failed_starts == FAILED_STARTS {
                    machine::with(end_faults);
                }
                continue;
            }
        }
        storm.one_life(world, &mut habits);
    }
    machine::with(end_faults);
    storm.hurt
}

impl Storm {
    fn draw(plan: Plan, mut rng: Rng) -> Self {
        use Fault::*;
        let all = [
            Stop,
            Tripwire,
            CleanRestart,
            ReadErrors,
            WriteErrors,
            Ballast,
            ClockJump,
            Load,
            Damage,
        ];
        let mut faults = Vec::from_iter(all.into_iter().filter(|_| one_in(&mut rng, 4)));
        if plan.has_checkpoints {
            faults.push(Tripwire);
        }
        Self {
            faults,
            longest_gap: Duration::from_millis(pick(&mut rng, &[100, 1000, 5000])),
            plan,
            rng,
            hurt: None,
        }
    }

    fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    /// Lets the clients work until they are done or the server stops.
    fn one_life(&mut self, world: &mut World, habits: &mut [Habits]) {
        let Some(server) = world.server.connection() else {
            return;
        };
        let race = &world.race;
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for (client, habits) in world.clients.iter_mut().zip(habits) {
                threads.push(scope.spawn(move || {
                    while habits.steps > 0 && server.is_alive() {
                        habits.steps -= 1;
                        client.step(server, habits, race);
                    }
                }));
            }
            while server.is_alive() && !threads.iter().all(ScopedJoinHandle::is_finished) {
                thread::sleep(self.longest_gap.mul_f32(self.rng.f32()));
                check_bounds(world.has_failed_reads, world.is_robbed);
                match self.rng.choice(&self.faults).copied() {
                    Some(Fault::CleanRestart) => server.close(),
                    Some(Fault::Damage) if self.hurt.is_none() => {
                        self.hurt = damage::strike(&mut self.rng);
                    }
                    Some(fault) => self.toggle_and_tell(fault),
                    None => {}
                }
            }
        });
    }

    fn toggle_and_tell(&mut self, fault: Fault) {
        let state = machine::with(|machine| self.toggle(fault, machine));
        tell!("{fault:?}: {state}");
    }

    /// Begins a fault or ends it, and returns its new state in words.
    fn toggle(&mut self, fault: Fault, machine: &mut Machine) -> String {
        let rng = &mut self.rng;
        let stop = pick(rng, &[Stop::Kill, Stop::PowerCut]);
        let disk = &mut machine.disk;
        let mut toggle_rate = |rate: &mut f32| {
            *rate = if *rate > 0.0 {
                0.0
            } else {
                pick(rng, &[0.02, 0.3, 1.0])
            };
            rate.to_string()
        };
        match fault {
            Fault::Stop => {
                machine.stop_server(stop);
                format!("{stop:?}")
            }
            Fault::Tripwire => {
                let (mut change, mut suffix) = pick(rng, &TRIPPING_CHANGES);
                let mut skipped = pick(rng, &[0, 0, 1, 3, 10]);
                if self.plan.has_checkpoints && !one_in(rng, 8) {
                    (change, suffix, skipped) = (Change::Rename, ".filter", 0);
                }
                let tripwire = Tripwire {
                    change,
                    suffix,
                    skipped,
                    stop,
                };
                machine.tripwire = Some(tripwire);
                format!("{tripwire:?}")
            }
            Fault::ReadErrors => toggle_rate(&mut disk.read_errors),
            Fault::WriteErrors => toggle_rate(&mut disk.write_errors),
            Fault::Ballast => {
                if one_in(rng, 3) {
                    disk.ballast = 0;
                } else {
                    disk.ballast += disk.free().saturating_sub(pick(rng, &[0, 30_000, 900_000]));
                }
                disk.ballast.to_string()
            }
            Fault::ClockJump => {
                machine.clock_offset = self.plan.clock_jump * rng.i64(-1..=1);
                machine.clock_offset.to_string()
            }
            Fault::Load => {
                let load = pick(rng, &[1, 10, 100]);
                machine.set_load(load);
                load.to_string()
            }
            Fault::CleanRestart | Fault::Damage => String::new(),
        }
    }
}

/// The changes to the disk, by the end of the file's name, after which a stop is most telling.
const TRIPPING_CHANGES: [(Change, &str); 10] = [
    (Change::Create, ".log"),
    (Change::Write, ".log"),
    (Change::Sync, ".log"),
    (Change::Delete, ".log"),
    (Change::Sync, ".table"),
    (Change::Delete, ".table"),
    (Change::Rename, "manifest"),
    (Change::Rename, ".filter"),
    (Change::Write, "mark"),
    (Change::Resize, "reserve"),
];

/// The clock stays as it is, since no time is more right than another.
fn end_faults(machine: &mut Machine) {
    machine.tripwire = None;
    machine.disk.read_errors = 0.0;
    machine.disk.write_errors = 0.0;
    machine.disk.ballast = 0;
    machine.set_load(1);
}
