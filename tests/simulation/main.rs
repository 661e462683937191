//! The embedded engine on a simulated machine, under faults that a seed decides.
//!
//! | Part | Job |
//! |---|---|
//! | `machine/` | Threads, clocks and a disk that repeat exactly |
//! | `plan` | The sizes, work and faults of a run |
//! | `model` | What each key may be, given what its client has heard |
//! | `set`, `client`, `race`, `stream` | Requests, whose answers are checked against the model |
//! | `server` | Starts, stops, verifies and repairs the store |
//! | `world` | All of the above, and the bounds that always hold |
//! | `storm`, `damage` | The first part of a round: work under faults |
//! | `calm` | The second part: what must hold once the faults have ended |
//!
//! Each seed runs in a process of its own, as a stopped server's threads and memory are never freed.

#![cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]

/// Prints a line of the run's story.
macro_rules! tell {
    ($($message:tt)*) => {{
        let seconds = $crate::machine::uptime().as_secs_f64();
        eprintln!("{seconds:10.4} {}", format_args!($($message)*));
    }};
}

mod calm;
mod client;
mod damage;
mod machine;
mod model;
mod plan;
mod race;
mod server;
mod set;
mod storm;
mod stream;
mod world;

use std::os::unix::process::CommandExt;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use plan::Plan;
use server::Server;
use world::World;

/// How many seeds run unless `SIMULATION_SECONDS` is set.
const USUAL_SEEDS: u64 = 6;

/// How many lines of a failed run's story are shown.
const SHOWN_LINES: usize = 40;

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().expect("a setting is a whole number"))
}

#[test]
fn seeds() {
    if let Some(seed) = setting("SIMULATION_SEED") {
        fix_addresses();
        simulate(seed);
    }
    let first = setting("SIMULATION_FROM").unwrap_or(0);
    let length = setting("SIMULATION_SECONDS").map(Duration::from_secs);
    let began = Instant::now();
    let (started, failed) = (AtomicU64::new(0), AtomicU64::new(0));
    let run_seeds = || {
        while failed.load(Relaxed) == 0 && length.is_none_or(|length| began.elapsed() < length) {
            let nth = started.fetch_add(1, Relaxed);
            if length.is_none() && nth >= USUAL_SEEDS {
                return;
            }
            let output = run_process(first + nth);
            if !output.status.success() {
                failed.fetch_add(1, Relaxed);
                show_failure(first + nth, &output);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(run_seeds);
        }
    });
    println!("started {} seeds from {first}", started.into_inner());
    assert_eq!(failed.into_inner(), 0, "seeds failed");
}

#[test]
fn a_seed_repeats_exactly() {
    let (first, second) = (run_process(5), run_process(5));
    assert!(first.status.success() && first.stderr.len() > 1000);
    assert!(first.stderr == second.stderr, "the two stories differ");
}

fn run_process(seed: u64) -> Output {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["seeds", "--exact", "--nocapture"]);
    command.env("SIMULATION_SEED", seed.to_string());
    command.output().unwrap()
}

fn show_failure(seed: u64, output: &Output) {
    let story = String::from_utf8_lossy(&output.stderr);
    let lines = Vec::from_iter(story.lines());
    let end = lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n");
    println!(
        "{end}\nseed {seed} ended with {}. To repeat it:\n    \
         SIMULATION_SEED={seed} cargo test --test simulation seeds -- --nocapture\n",
        output.status
    );
}

/// Starts this program again without random addresses, as `parking_lot` draws on a lock's address
/// to decide who gets the lock next.
fn fix_addresses() {
    const QUERY: libc::c_ulong = 0xffff_ffff;
    // SAFETY: this call only reads the process's flags.
    let flags = unsafe { libc::personality(QUERY) };
    if flags & libc::ADDR_NO_RANDOMIZE != 0 {
        return;
    }
    // SAFETY: this call only sets flags for the next program.
    if unsafe { libc::personality((flags | libc::ADDR_NO_RANDOMIZE) as libc::c_ulong) } == -1 {
        eprintln!("this system keeps addresses random, so the seed may not repeat exactly");
        return;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    panic!("{}", command.args(std::env::args().skip(1)).exec());
}

fn simulate(seed: u64) -> ! {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        machine::leave();
        report(panic);
        machine::exit(1);
    }));
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr);
    log.with_ansi(false).without_time().init();

    let mut rng = fastrand::Rng::with_seed(seed);
    let plan = Plan::draw(&mut rng);
    let server = Server::new(plan);
    machine::run(rng.u64(..), plan.cores, plan.disk(), move || {
        tell!("{plan:?}");
        let mut world = World::new(plan, server, rng);
        for round in 1..=plan.rounds {
            let hurt = storm::rage(&mut world, round == 1);
            calm::check(&mut world, hurt, round == plan.rounds);
        }
    });
}
