//! The data commands of the real binary, against real servers.

#[path = "../support/mod.rs"]
pub mod support;

mod access;
mod backup;
mod dedup;
mod fleet;
mod operate;
mod remember;
mod run;
mod transfer;
mod usage;
