//! The real binary on Redis, Valkey and Kvrocks: what only a shared store has.

#[path = "../support/mod.rs"]
pub mod support;

mod backup;
mod failover;
mod replicas;
mod safety;
mod upgrade;
