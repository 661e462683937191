//! The real binary on a bad day: kills, power cuts, a failing disk, damaged files, a jumping clock.

#[path = "../support/server.rs"]
pub mod server;

pub mod history;

mod folder;
mod load;

mod archives;
mod damage;
mod kills;
mod opening;

// These preload a library into the server.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod clock;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod crashes;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod shim;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod syncs;

/// A number from the environment, for longer runs than the default.
fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| {
        (text.parse()).unwrap_or_else(|_| panic!("{name} must be a whole number"))
    })
}
