//! The real binary on a bad day: kills, power cuts, a failing disk, damaged files, a jumping clock.

mod folder;
mod load;

mod archives;
mod damage;
mod kills;
mod opening;
mod repair;

// These preload a library into the server.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod clock;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod crashes;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod syncs;
