//! The data commands of the real binary, against real servers.

mod access;
mod backup;
mod dedup;
mod fleet;
mod operate;
mod remember;
mod run;
mod transfer;
mod usage;
