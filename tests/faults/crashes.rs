//! A crash at each change that the server makes to its disk: while it creates the folder, commits,
//! rotates its log, turns logs into tables and stops.

use std::thread;

use crate::support::script::{History, server_on};
use crate::support::setting;
use crate::support::shim::Shim;

/// Opens what a power cut would leave. The step that was in flight is sent again first.
fn verify_after_power_cut(shim: &Shim, history: &History, in_flight: bool) {
    let left = shim.after_power_cut();
    let server = server_on(left.path()).start();
    let mut history = history.clone();
    if in_flight {
        history.step(&server).unwrap();
    }
    history.verify(&server);
}

/// Returns whether the server made as many changes as that.
fn crash_and_recover(change: i64) -> bool {
    let (shim, mut history) = (Shim::create(), History::default());
    shim.crash_at(change);
    let code = match shim.server().try_start() {
        Ok(mut server) => match history.run(&server) {
            Ok(()) => server.terminate().code(),
            Err(_) => server.wait().code(),
        },
        Err(refusal) => refusal.code,
    };
    assert!(matches!(code, None | Some(0)), "exit code {code:?}");
    verify_after_power_cut(&shim, &history, true);

    // A kill alone spares what was written and not synced. Recovery may answer from that, so it
    // must make it durable first.
    shim.crash_at(0);
    let mut server = shim.server().start();
    history.step(&server).unwrap();
    history.verify(&server);
    server.kill();
    verify_after_power_cut(&shim, &history, false);
    code.is_none()
}

/// Crashes at every ninth change, or with `CRASH_STRIDE=1` at each.
#[test]
fn a_kill_or_a_power_cut_at_any_step_loses_nothing() {
    const THREADS: i64 = 2;
    let stride = setting("CRASH_STRIDE", 9) as i64;
    thread::scope(|scope| {
        for thread in 0..THREADS {
            scope.spawn(move || {
                let mut change = 1 + thread * stride;
                while {
                    eprintln!("crashing at change {change}");
                    crash_and_recover(change)
                } {
                    change += THREADS * stride;
                }
                assert!(change > 50, "the shim saw only {change} changes");
            });
        }
    });
}
