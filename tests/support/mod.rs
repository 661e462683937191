//! What the two test programs share.

pub mod client;
pub mod fake_store;
pub mod format_1;
pub mod format_2;
pub mod model;
pub mod model_run;
pub mod proxy;
pub mod rig;
pub mod sample;
pub mod script;
pub mod server;
pub mod set;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub mod shim;
pub mod site;
pub mod stores;

use std::thread;
use std::time::{Duration, Instant};

pub use client::{Client, Reply};
pub use server::{Builder, Server, firstseen};

/// Long enough for a loaded machine; only a failing test waits for it.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `probe` gives a value, and panics with `what` if it never does.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A number from the environment, for longer or other runs than the default.
pub fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| {
        (text.parse()).unwrap_or_else(|_| panic!("{name} must be a whole number"))
    })
}
